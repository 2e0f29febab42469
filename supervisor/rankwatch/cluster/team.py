"""One supervisor among several: end the attempt together, agree on why, and restart together."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from typing import Any

from rankwatch.causes import CAUSES, Remedy
from rankwatch.cluster import agreement, plans
from rankwatch.cluster.contact import NEWS_EVENT, Contact
from rankwatch.cluster.membership import membership_of
from rankwatch.cluster.secret import read_secret
from rankwatch.diagnose import failures
from rankwatch.errors import RankwatchError
from rankwatch.feature import Feature, Job
from rankwatch.model import Finding, Json, Verdict
from rankwatch.probe import tree
from rankwatch.recover.plan import Plan
from rankwatch.recover.resume import Resume
from rankwatch.watch.output_log import own_signatures
from rankwatch.watch.state import Event

_AT_WORK = ("training", "working", "saving", "loading data")
_SUSPENDED_AFTER = 3.0  # without a tick


class Team(Feature):
    """Does nothing where the job has only one supervisor."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._contact: Contact | None = None
        self._refusal: str | None = None
        self._in_use = self._running = self._independent = self._met = self._has_groups = False
        self._verdict = Verdict("none")
        self._plan = Plan()
        self._outlived: set[str] = set()  # silent members without which the job went on
        self._ticked_at = self._woke_at = -math.inf
        self._unknown_handover = ""
        self._has_seen_script = False
        membership = membership_of(job.command, job.settings)
        if membership is None:
            return
        try:
            secret = read_secret(job.command.env, job.settings.secret_file)
        except RankwatchError as error:
            self._refusal = str(error)
            return
        self._contact = Contact(job, membership, secret, self._is_on)
        self._note_role()

    @property
    def leads(self) -> bool:
        """Whether this member acts for the whole job."""
        return self._contact is None or self._independent or self._contact.leads

    def follow_lead(self, name: str, value: Any) -> Any:
        """Between attempts, on every member: the first member's JSON value, or one's own if it cannot be had."""
        agreed = self._ask(f"lead:{name}", [value])
        return agreed[0] if isinstance(agreed, list) and agreed else value

    def _ask(self, step: str, value: Any) -> Any:
        return None if self._contact is None or self._independent else self._contact.ask(step, value)

    def _is_on(self) -> bool:
        """Asked by the link's thread: if this feature has failed, the others must not wait for it for ever."""
        with contextlib.suppress(RuntimeError):  # features are being loaded
            return not self._in_use or self.job.feature(Team) is self
        return True

    def _note_role(self) -> None:
        if self._contact is not None:
            self.job.memory["cluster"] = {"follower": not self.leads, "leads_node": self._contact.membership.leads_node}

    # While the attempt runs.

    def before_first_start(self, plan: Plan) -> None:
        self._plan = plan
        if self._refusal is not None:
            self.job.end_attempt(Verdict("environment_error", summary=f"{self._refusal}."))
            plan.stop("the nodes could not sign their messages")

    def attempt_started(self) -> None:
        self._in_use = self._running = True
        self._ticked_at = time.monotonic()
        if self._contact is not None:
            self._contact.begin_round()

    def on_event(self, event: Event) -> None:
        contact, kind, attempt = self._contact, event["kind"], self.job.attempt
        if contact is None or self._independent:
            return
        self._regroup_once_learnt(event)
        if kind == NEWS_EVENT:
            contact.keep_up()
            self._follow_others(contact)
        elif kind == "views_sample":
            contact.share_views(event["views"], event["stalled"])
        elif kind == "rank":
            contact.update(ranks=sorted(attempt.ranks))
        elif kind == "group_sample":
            self._has_groups = True
        elif kind == "first_step" and not self._is_coupled(contact):
            self._go_own_way(contact)
        elif kind in ("fault", "gone", "child_exit") and attempt.fault_at is not None and self._is_time_to_end_all():
            contact.update(ending=True)

    def _is_time_to_end_all(self) -> bool:
        """Not before a failing rank's clean-up is over; and an echo waits until the verdict, for its culprit's."""
        faults = failures.faults(self.job.attempt)
        has_left = any(not fault.process.alive for fault in faults)
        return not faults or (has_left and failures.culprit_is_known(self.job.attempt))

    def tick(self, now: float) -> None:
        contact = self._contact
        if contact is None:
            return
        if self._independent:
            contact.close_if_unneeded()
            return
        self.saving(now)
        contact.keep_up()
        contact.share_digest(now)
        self._note_role()
        self._note_meeting(contact)
        self._follow_others(contact)
        self._regroup_if_rescaled(contact)
        self._mind_the_absent(contact)
        self._mind_the_silent(contact, now)

    def saving(self, now: float) -> bool:
        if self._contact is None or self._independent:
            return False
        resume = self.job.feature(Resume)
        self._contact.update(saving=resume is not None and resume.saving(now))
        return self._contact.another_is_saving

    def _is_coupled(self, contact: Contact) -> bool:
        """Tasks that srun starts need not be one job: a sweep's trials have nothing to do with each other."""
        ranks = self.job.attempt.ranks.values()
        return contact.membership.member_word == "node" or any((rank.world_size or 1) > 1 for rank in ranks)

    def _go_own_way(self, contact: Contact) -> None:
        self._independent = True
        contact.leave(Verdict("none"), "it trains alone", independent=True)
        self._note_role()

    def _follow_others(self, contact: Contact) -> None:
        if contact.others_are_ending and self._is_coupled(contact):
            self._end(agreement.ended_for_another())

    def _end(self, verdict: Verdict) -> None:
        attempt = self.job.attempt
        if self._running and attempt.fault_at is None and attempt.status is None and not failures.faults(attempt):
            self.job.end_attempt(verdict)

    def _regroup_if_rescaled(self, contact: Contact) -> None:
        """torchrun ends its ranks to let a node in. It would start them again without the latest checkpoint."""
        if contact.status.get("grew") == contact.state["round"] and self.job.stop_signal is None:
            ranks = (process for process in self.job.attempt.processes.values() if process.role == "rank")
            if any(rank.signals for rank in ranks):
                self._end(agreement.regrouped("A node joined the job."))

    def _regroup_once_learnt(self, event: Event) -> None:
        """A node takes no command line from another, so a new one must first see how its own ranks resume."""
        if not self._unknown_handover:
            return
        shown = {"options_sample": "arguments", "save_sample": "call" if event.get("op") == "training" else ""}
        if shown.get(event["kind"]) == self._unknown_handover or self.job.attempt.steps:
            self._has_seen_script = True
            self._end(agreement.regrouped(f"{self.job.host} is new to the job, and has now seen how it resumes."))

    def _note_meeting(self, contact: Contact) -> None:
        """Once the ranks have met, every node is there, whether or not its supervisor can be heard."""
        attempt = self.job.attempt
        if not self._met:
            self._met = self._has_groups or attempt.made_progress
        if not self._met and self.job.command.launcher in ("torchrun", "accelerate"):
            # torchrun starts nothing before its rendezvous. Ranks in a container are seen only as its children.
            is_unseen = bool(contact.overdue and attempt.root_pid and tree.descendants(attempt.root_pid))
            self._met = bool(attempt.ranks) or is_unseen
        if self._met:
            contact.update(met=True)
            contact.grow_impatient()

    def _mind_the_absent(self, contact: Contact) -> None:
        overdue = contact.overdue
        if overdue and self._met:
            contact.warn_of_absence(overdue)
        elif overdue and contact.gives_up_on_absent and self._is_coupled(contact) and self._is_waiting_to_meet():
            self._end(agreement.ended_for_another())

    def _is_waiting_to_meet(self) -> bool:
        views = (self.job.attempt.latest("views_sample") or {}).get("views", ())
        return self.job.command.launcher in ("torchrun", "accelerate") or any(view["joining"] for view in views)

    def _mind_the_silent(self, contact: Contact, now: float) -> None:
        """A supervisor's silence ends the attempt only if the ranks here have come to a halt too."""
        attempt, silent = self.job.attempt, contact.silent
        recent = self.job.settings.node_timeout / 4
        if now - self._ticked_at > _SUSPENDED_AFTER:
            self._woke_at = now
        self._ticked_at = now
        self._outlived &= set(silent)
        # Just after a suspension the silence is likely our own, and the ranks' latest pulses are still unread.
        if not set(silent) - self._outlived or not self._is_coupled(contact) or now - self._woke_at < recent:
            return
        activity = (attempt.latest("activity_sample") or {}).get("ranks", {})
        latest = max((rank.progress_at or 0 for rank in attempt.ranks.values()), default=0)
        if latest and now - latest < recent:
            self._outlived.update(silent)
            contact.say_once(
                f"warning: lost contact with the supervisor of {', '.join(silent)}. "
                "The job goes on, but cannot be restarted without it."
            )
        elif contact.one_is_dead and not any(rank["doing"] in _AT_WORK for rank in activity.values()):
            self._end(agreement.ended_for_another())

    # Once it has ended.

    def agree_on_verdict(self, verdict: Verdict) -> Verdict:
        contact, attempt, self._running = self._contact, self.job.attempt, False
        has_shown_itself = attempt.ranks or verdict.cause == "none"
        if contact is not None and not self._independent and has_shown_itself and not self._is_coupled(contact):
            self._go_own_way(contact)
        if contact is None or self._independent:
            return verdict
        if verdict.details.get("elsewhere") and failures.faults(attempt):  # its own came to light as it was ended
            verdict = failures.judge_attempt(attempt, None, own_signatures(self.job.settings))[0]
        if contact.membership.elastic and verdict.cause == "terminated" and not contact.is_chair:
            self._verdict = replace(verdict, details={**verdict.details, "left_elastic_job": True})
            contact.apart = "it was stopped from outside"
            contact.leave(self._verdict, contact.apart)
            return self._verdict
        self._note_meeting(contact)
        if CAUSES.get(verdict.cause) is Remedy.NONE:  # no restart will come of waiting
            contact.grow_impatient()
        contact.update(ending=verdict.cause != "none", stalled=False, saving=False)
        own = self._report(verdict)
        agreed = contact.ask("verdict", own)
        if agreed is None:
            answers = [agreement.Answer(self.job.host, own, sorted(attempt.ranks)), *contact.last_words()]
            agreed = agreement.combine("verdict", answers, contact.gaps())
        self._verdict = Verdict.from_json(agreed["verdict"])
        if self._verdict.cause == "none" and agreed["obstacle"] and not self._outlived and not contact.overdue:
            summary = f"The ranks that could be heard finished, but {agreed['obstacle']}."
            self.job.warn(Finding("node_failure", [], summary), "at the end")
        self._mind_the_absent(contact)
        self._note_role()
        return self._verdict

    def _report(self, verdict: Verdict) -> Json:
        attempt, now = self.job.attempt, time.monotonic()
        finished = [number for number, rank in attempt.ranks.items() if rank.finished and not rank.signals]
        operations = [event for event in attempt.events("operations_sample") if event["rank"] is not None]
        return {
            "verdict": verdict.to_json(),
            "age": now - (attempt.fault_at or now),
            "left_early": finished,
            "aborted": attempt.aborted_ranks,
            "operations": [{name: event[name] for name in ("rank", "members", "operations")} for event in operations],
            "met": self._met,
            "outlived": bool(self._outlived),
        }

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        """Before the policy, so that it has the same to go on everywhere."""
        self._plan = plan
        if self._contact is None or self._independent:
            return
        if verdict.cause == agreement.REGROUPED:
            plan.planned = True
        if not self._in_use:  # requeued, and the scheduler starts all nodes at once
            self._contact.grow_impatient()
        self._unknown_handover = plans.agree_on_checkpoint(self.job, plan, self._ask)
        if self._unknown_handover and self._has_seen_script:
            plan.stop("it is not known how to give the script its checkpoint: pass --resume-arg")
        plans.agree_on_tuning(self.job, plan, self._ask)
        self._stop_if_apart(plan)

    def agree_on_plan(self, verdict: Verdict, plan: Plan) -> None:
        plans.agree_on_decision(self.job, plan, self._ask)
        self._stop_if_apart(plan)

    def carry_out(self, plan: Plan) -> None:
        """No node starts while another is still putting checkpoints in order, or waiting for disk space."""
        if plan.action != "requeue":
            stop = self._ask("ready", plan.reason if plan.action == "stop" else None)
            if stop is not None:
                plan.stop(stop)
            self._stop_if_apart(plan)

    def _stop_if_apart(self, plan: Plan) -> None:
        """Nodes that restarted each on its own could resume from different checkpoints, and not notice."""
        contact = self._contact
        if contact is None or contact.apart is None or self._independent:
            return
        if self._in_use or not contact.overdue:
            plan.stop(contact.apart)
        else:  # a job whose supervisors can never reach each other must still get past its time limits
            contact.say_once(f"warning: {contact.apart}, so this node has chosen its checkpoint alone")

    def finished(self) -> None:
        if self._contact is None:
            return
        verdict, reason = self._verdict, self._plan.reason
        if self.job.stop_signal is not None and verdict.cause not in ("time_limit", "preempted", "terminated"):
            verdict, reason = failures.stopped_by(self.job.stop_signal), "it was stopped from outside"
        elif not self._in_use:
            verdict = Verdict("environment_error", summary=f"{self.job.host} did not start: {reason}.")
        self._contact.leave(verdict, reason or "its part of the job is over")
