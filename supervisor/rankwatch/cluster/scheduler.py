"""Live within a SLURM allocation: wind down before it ends, say why it ended, and requeue the job."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rankwatch.causes import CAUSES, Remedy
from rankwatch.cluster import slurm_policy as policy
from rankwatch.cluster.slurm import Slurm
from rankwatch.cluster.slurm_controller import Controller
from rankwatch.cluster.slurm_formats import JobStatus
from rankwatch.cluster.slurm_requeue import Requeue
from rankwatch.cluster.slurm_warning import Notice, listeners, send_first_handled
from rankwatch.feature import Feature, Job
from rankwatch.model import Json, Verdict
from rankwatch.probe import state, tree
from rankwatch.recover.plan import Plan
from rankwatch.text import duration
from rankwatch.watch.state import Event

_ANSWER_WAIT = 4.0
_LAST_LOOK = 20.0  # this long before winding down, ask whether the limit still stands
_OWN_REQUEUE_WAIT = 3.0  # between a framework's save and its own call of scontrol
_SAME_SIGNAL = 1.0  # one signal can reach us by two routes
_RECORD_TIME = 5.0  # kept free before SLURM's SIGKILL
# How a job looks when SLURM ends it, or when a handler leaves in its own way.
_MAY_COME_FROM_OUTSIDE = (
    "dataloader_worker_died",
    "killed",
    "nccl_error",
    "node_failure",
    "peer_lost",
    "rank_exited_early",
    "rendezvous_failed",
    "terminated",
    "unknown",
)
_SCRIPT_NOT_RERUN = "a requeue would run the script twice; set rerun_script if that is safe for this one"


class Scheduler(Feature):
    def __new__(cls, job: Job) -> Any:
        """Several nodes without SLURM load this too, and get a feature that does nothing."""
        return super().__new__(cls) if Slurm.detect(job.command.env) else Feature(job)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._slurm = Slurm(job.command.env)
        self._controller = Controller(self._slurm, lambda: job.emit("allocation_sample"))
        self._ledger = policy.Ledger(**job.memory.get("scheduler", {}))
        self._inside_script = state.INSIDE in job.command.env
        self._notice: Notice | None = None
        self._signalled_at: dict[int, float] = {}
        self._timers: set[str] = set()
        self._stopped_at = 0.0
        self._looked_at_end: float | None = None
        self._told_of_error = False
        self._resumed_from: str | None = None
        self._new_checkpoint = False
        # What an attempt needs to reach a checkpoint, as last seen.
        self._startup = self._save_interval = 0.0
        self._saves_when_warned = False
        self._objection: str | None = None
        self._requeue: Requeue | None = None
        self._action = ""

    def attempt_started(self) -> None:
        if self._action:
            self._notice = self._notice and Notice(self._notice.cause, self._notice.since)
            return
        self._action, self._resumed_from = "none", self.job.attempt.plan.checkpoint
        # Counted now, since an allocation can end without warning.
        self.job.memory["scheduler"] = asdict(policy.Ledger(self._ledger.requeues, self._ledger.barren + 1))

    def on_event(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "checkpoint":
            self._on_checkpoint(event)
        elif kind == "first_step":
            self._startup = (self.job.attempt.first_step_at or event["at"]) - self.job.attempt.started
        elif kind in ("fault", "stop_requested"):
            self._stopped_at = self._stopped_at or (event["at"] if kind == "stop_requested" else 0.0)
            self._controller.refresh()
        elif kind == "allocation_sample":
            self._on_answer()
        elif kind == "timer_sample":
            self._on_timer(event)
        elif kind == "exited" and event["status"] == 0:
            self._on_clean_exit()

    def _on_checkpoint(self, event: Event) -> None:
        attempt = self.job.attempt
        self._note_new_checkpoint()
        earlier = attempt.events("checkpoint")[-2:-1]
        self._save_interval = event["at"] - (earlier[0]["at"] if earlier else attempt.first_step_at or event["at"])
        self._saves_when_warned = any(listeners(self.job.command, attempt, number) for number in policy.USER_SIGNALS)
        if self._notice is not None and event.get("full", True):
            self._notice.saved(event["at"], attempt.steps or 0)

    def _note_new_checkpoint(self) -> None:
        self._new_checkpoint = True
        self.job.memory["scheduler"] = asdict(policy.Ledger(self._ledger.requeues))

    def _on_answer(self) -> None:
        status = self._controller.status
        if status is None and not self._told_of_error and not self._slurm.interactive:
            self._told_of_error = True
            if self._slurm.task_index == 0:
                self.job.say(f"no word from SLURM, so no requeue before the time limit: {self._controller.error}")
        if status is not None and not status.running and self.job.stop_signal is not None:
            if self._ended_by(status) == "preempted":  # those that outlive SIGTERM have until SIGKILL
                self._warn_script(self._notice or Notice("preempted", time.monotonic()))
            kill_wait = self._controller.kill_wait
            wait = max(kill_wait - _RECORD_TIME, kill_wait / 2)
            self._after((self._stopped_at or time.monotonic()) + wait - time.monotonic(), "kill")

    def _after(self, seconds: float, name: str, **fields: Any) -> None:
        if name not in self._timers:
            self._timers.add(name)
            timer = threading.Timer(max(seconds, 0), self.job.emit, ["timer_sample"], {"name": name, **fields})
            timer.daemon = True
            timer.start()

    def _on_timer(self, event: Event) -> None:
        self._timers.discard(event["name"])
        if event["name"] == "kill":
            self._end_before_sigkill()
        elif event["name"] == "wind down":
            self._wind_down()
        else:
            self._on_user_signal(event["signal"], delivered=False)

    def _end_before_sigkill(self) -> None:
        """Lightning and submitit ignore SIGTERM. Waiting for them until SLURM kills us all would cost the record."""
        attempt = self.job.attempt
        if any(rank.pulse.get("saving") for rank in attempt.live_ranks):
            self._after(0.5, "kill")
            return
        for rank in attempt.live_ranks:
            tree.send(rank.pid, signal.SIGKILL)
        if attempt.root_pid and attempt.status is None:
            tree.send(attempt.root_pid, signal.SIGKILL)

    # The warning.

    def takes_signal(self, signal: int) -> bool:
        delivered = bool((self.job.attempt.latest("signal") or {}).get("delivered"))
        if signal not in policy.USER_SIGNALS:
            return not delivered and self._is_early_sigterm(signal)
        if self._inside_script and not delivered:  # the same signal may be on its way to the whole job
            self._after(0.2, f"signal {signal}", signal=signal)
        else:
            self._on_user_signal(signal, delivered)
        return True

    def _on_user_signal(self, number: int, delivered: bool) -> None:
        now, command, attempt = time.monotonic(), self.job.command, self.job.attempt
        if now - self._signalled_at.get(number, -math.inf) < _SAME_SIGNAL:
            return
        self._signalled_at[number] = now
        # Pass it on before asking why it came: ranks that save together must get it together.
        heard = bool(
            listeners(command, attempt, number) if delivered else send_first_handled(command, attempt, [number])
        )
        status = self._controller.ask(_ANSWER_WAIT) or self._controller.status
        cause = policy.warned_of(number, status, self._controller.warning, time.time()) if status else "time_limit"
        if cause is not None:
            notice = self._give_notice(cause, now)
            if heard:
                notice.heard(now)

    def _is_early_sigterm(self, number: int) -> bool:
        """A preemption's grace time begins with SIGTERM, and a job script may ask for it as its warning."""
        status = self._controller.ask(_ANSWER_WAIT) if self.job.attempt.live_ranks else None
        cause = policy.warned_of(number, status, self._controller.warning, time.time()) if status else None
        if cause is None or self._inside_script or self.job.command.kind == "script":
            return False
        self._warn_script(self._give_notice(cause, time.monotonic()), number)
        return True

    def _give_notice(self, cause: str, now: float) -> Notice:
        if self._notice is None or (cause == "preempted" and self._notice.cause != cause):
            self._notice = self._notice or Notice(cause, now)
            self._notice.cause = cause
            left = self._time_left()
            self.job.emit("allocation_ending", cause=cause, seconds_left=None if left == math.inf else round(left))
            if self._slurm.task_index == 0 and left < math.inf:
                what = "the job is being preempted" if cause == "preempted" else "the time limit is near"
                self.job.say(f"{what}: {duration(max(left, 0))} left")
        return self._notice

    def _warn_script(self, notice: Notice, *preferred: int) -> None:
        self._notice = notice
        asked = self._controller.warning
        numbers = [*preferred, *([asked.signal] if asked and asked.signal in policy.USER_SIGNALS else [])]
        if notice.heard_at is None:
            sent = send_first_handled(self.job.command, self.job.attempt, [*numbers, *policy.USER_SIGNALS])
            if sent is not None:
                notice.heard(time.monotonic())
                self.job.emit("warning_passed", signal=int(sent))

    # The end of the allocation.

    def _time_left(self) -> float:
        status = self._controller.status
        return math.inf if status is None or status.end is None else status.end - time.time()

    def _margin(self) -> float:
        status = self._controller.status
        if status is None or status.end is None:
            return 0.0
        if status.preempt_time:
            return status.end - status.preempt_time
        return policy.margin(status.limit or 0, self.job.settings.requeue_margin, self._controller.warning)

    def tick(self, now: float) -> None:
        status, until = self._controller.status, self._time_left() - self._margin()
        if status is None or until > _LAST_LOOK or not status.batch:
            return
        if self._looked_at_end != status.end:
            self._looked_at_end = status.end
            self._controller.refresh()
        elif until > 0:
            if until < 1.5:  # on the dot, so that every node's ranks get the signal together
                self._after(until, "wind down")
        else:
            self._wind_down()

    def _wind_down(self) -> None:
        status, attempt, now = self._controller.status, self.job.attempt, time.monotonic()
        if status is None or self._time_left() > self._margin() + 0.1 or attempt.fault_at or self.job.stop_signal:
            return
        notice = self._give_notice("preempted" if status.preempt_time else "time_limit", now)
        self._warn_script(notice)
        if self._why_not_requeue(notice.cause, status) is not None:
            return  # then it may as well run to the end
        settled = notice.saved_at is not None and (notice.heard_at is None or now - notice.saved_at > _OWN_REQUEUE_WAIT)
        if settled or self._time_left() <= policy.reserve(self._margin()):
            self.job.end_attempt(self._verdict(notice.cause, status))

    def _on_clean_exit(self) -> None:
        notice, status = self._notice, self._controller.status
        if notice is None or not notice.made_script_leave(time.monotonic(), self.job.attempt.steps or 0):
            return
        # With no checkpoint in sight, the script's own word that it succeeded stands.
        if self._new_checkpoint:
            self.job.end_attempt(self._verdict(notice.cause, status or JobStatus("RUNNING")))

    def _ended_by(self, status: JobStatus) -> str | None:
        warned = self._notice.cause if self._notice else None
        return policy.ended_by(status, self._slurm.restart_count, warned, self._controller.failed_nodes)

    def _verdict(self, cause: str, status: JobStatus) -> Verdict:
        hosts = self._controller.failed_nodes if cause == "node_failure" else []
        return policy.verdict_for(cause, self._slurm.job_name, status, warned=self._notice is not None, hosts=hosts)

    def refine(self, verdict: Verdict) -> Verdict:
        notice = self._notice
        vague = verdict.cause in _MAY_COME_FROM_OUTSIDE
        if self.job.stop_signal is not None and not self._stopped_at:
            self._controller.refresh()
        if vague or notice is not None:
            self.job.wait_for(lambda: self._controller.answered, _ANSWER_WAIT)
        status = self._controller.status
        cause = self._ended_by(status) if status else None
        if cause is None and notice is not None and self.job.stop_signal is None:
            left_by_handler = notice.heard_at is not None and (vague or self._submitit_gave_up())
            cause = notice.cause if left_by_handler else None
        if cause is None:
            return verdict
        refined = self._verdict(cause, status or JobStatus("RUNNING"))
        refined.evidence += verdict.evidence[:1] if verdict.cause != cause or self.job.stop_signal else []
        return refined

    # What comes next.

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        self._objection = plan.reason if plan.action == "stop" else None  # the policy is about to replace it

    def agree_on_plan(self, verdict: Verdict, plan: Plan) -> None:
        if plan.advanced or plan.checkpoint not in (None, self._resumed_from):
            self._note_new_checkpoint()
        team = self._team()
        decision = self._decide(verdict, plan)
        decision = team.follow_lead("requeue", decision) if team else decision
        if decision.get("action") in ("stop", "requeue"):
            plan.action, plan.reason, plan.delay = decision["action"], str(decision.get("reason", "")), 0.0
            plan.notes += [str(note) for note in decision.get("notes", [])]
        if plan.action == "requeue" and decision.get("ours"):
            self._ledger.requeues += 1
            self.job.memory["scheduler"]["requeues"] = self._ledger.requeues
            avoid = verdict.hosts if verdict.cause == "gpu_hardware" else []
            self._requeue = Requeue(self._slurm, avoid, leads=team.leads if team else self._slurm.task_index == 0)

    def _team(self) -> Any:
        try:
            from rankwatch.cluster.team import Team
        except ImportError:  # TEMPORARY
            return None
        return self.job.feature(Team)

    def _decide(self, verdict: Verdict, plan: Plan) -> Json:
        """Empty to leave the plan as it is."""
        needs_requeue = CAUSES.get(verdict.cause) is Remedy.REQUEUE
        if needs_requeue and self.job.stop_signal is None:
            self._controller.ask(_ANSWER_WAIT)
        status = self._controller.status
        if status is not None and status.restarts > self._slurm.restart_count:
            return {"action": "requeue"}  # by SLURM, or by the script's framework
        if status is None:
            return (
                {"action": "stop", "reason": f"no word from SLURM: {self._controller.error}"} if needs_requeue else {}
            )
        if plan.action == "restart" and not status.running:
            return {"action": "stop", "reason": "SLURM is ending the job"}
        lack = self._lack_of_time() if plan.action == "restart" else None
        if not needs_requeue and lack is None:
            return {}
        why_not = self._objection or self._why_not_requeue(verdict.cause, status, verdict.hosts)
        if why_not is not None:
            return {"action": "stop", "reason": f"{lack}, and {why_not}" if lack else why_not}
        notes = [f"No restart in this allocation: {lack}."] if lack else []
        if verdict.cause == "gpu_hardware" and verdict.hosts:
            notes.append(f"The job will keep off {', '.join(verdict.hosts)}. Tell the cluster's administrators.")
        return {"action": "requeue", "ours": True, "notes": notes}

    def _lack_of_time(self) -> str | None:
        left, margin = self._time_left(), self._margin()
        needed = self._startup + (0 if self._saves_when_warned else self._save_interval)
        if left - (margin if self._saves_when_warned else policy.reserve(margin)) > needed and left > margin:
            return None
        return f"{duration(max(left, 0))} is too little time to start again and reach a checkpoint"

    def _why_not_requeue(self, cause: str, status: JobStatus, hosts: Sequence[str] = ()) -> str | None:
        if self._inside_script or (self.job.command.kind == "script" and not self.job.settings.rerun_script):
            return _SCRIPT_NOT_RERUN
        if self._submitit_gave_up():
            return "submitit has decided against a requeue"
        if cause == "gpu_hardware" and (required := set(hosts) & set(status.required_nodes)):
            return f"the job asks for {', '.join(sorted(required))} by name, and the same GPU would fail again"
        settings, new = self.job.settings, self._new_checkpoint
        return policy.objection(status) or policy.refusal(cause, self._ledger, settings, new_checkpoint=new)

    def _submitit_gave_up(self) -> bool:
        return any(event["error"] == "UncompletedJobError" for event in self.job.attempt.events("result_held"))

    def attempt_recorded(self) -> None:
        attempts = self.job.report().attempts
        self._action = attempts[-1].action if attempts else "none"
        for event in self.job.attempt.events("result_held"):
            with contextlib.suppress(OSError):
                if self._action in ("restart", "requeue"):
                    os.unlink(event["held"])
                else:
                    os.replace(event["held"], event["result"])

    def close(self) -> None:
        self._controller.close()
        if self._requeue is not None and self._action == "requeue":
            self._requeue.carry_out(self.job)
