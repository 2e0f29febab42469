"""Warm restart, the supervisor's side: when to keep a spare, when to drop it, and whether it may be used."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

from rankwatch.feature import Feature, Job
from rankwatch.launch.command import Command
from rankwatch.model import Json, Verdict
from rankwatch.probe import state, tree
from rankwatch.probe.warm.recipe import differences, differing_variable
from rankwatch.recover.plan import Plan
from rankwatch.text import size
from rankwatch.watch.cgroups import MemoryScope
from rankwatch.watch.memory_shares import resident_size
from rankwatch.watch.state import Event

if TYPE_CHECKING:
    from rankwatch.stage import Stage

_AUTO_AFTER = 5.0  # seconds of training: a job that is over by then has no use for a spare
_RETRY_AFTER = 60.0
_MOST_LOST = 3
_LARGEST_IMPORTS = 1 << 30  # bytes; what a process holds beyond this is data, which its spare does not have
_SHARE_KEPT_FREE = 0.25
_SHARE_UNDER_PRESSURE = 0.15


@dataclass
class _Spare:
    launch: str
    command: Command
    recipes: list[Json]
    pid: int | None = None
    ready: set[int] = field(default_factory=set)


def has_room(available: int, limit: int, needed: int) -> bool:
    return available - needed >= max(limit * _SHARE_KEPT_FREE, needed)


def is_under_pressure(available: int, limit: int) -> bool:
    return available < limit * _SHARE_UNDER_PRESSURE


class Spares(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._stage = cast("Stage", job)  # a spare is started and spared as only the stage itself can
        self._auto = job.settings.warm_restart == "auto"
        self._wanted = job.settings.warm_restart != "off" and job.settings.max_restarts > 0
        self._memory = MemoryScope()
        self._spare: _Spare | None = None
        self._recipes: dict[int, Json] | None = None  # by pid, while they are being collected
        self._why_cold = ""
        self._next_try = 0.0
        self._lost = 0
        self._said: set[str] = set()

    def attempt_started(self) -> None:
        self._recipes, self._next_try, self._lost = None, 0.0, 0
        self._why_cold = "the job had not been training long enough for a spare"

    def tick(self, now: float) -> None:
        if self._spare is not None:
            status = self._memory.status() if self._auto else None
            if status is not None and is_under_pressure(status.available, status.limit):
                self._drop(f"only {size(status.available)} of memory was left, so the spare was dropped", now)
                self.job.say(self._why_cold)
        elif self._wanted and now >= self._next_try and self._is_training(now):
            self._next_try = now + _RETRY_AFTER
            obstacle = self._obstacle()
            self._why_cold = obstacle or "the fault came before a spare was started"
            if obstacle is None:
                self._recipes = {}
                for rank in self._ranks():
                    self.job.ask(rank, "recipe")

    def on_event(self, event: Event) -> None:
        if event["kind"] == "recipe_sample" and self._recipes is not None and self.job.attempt.fault_at is None:
            self._recipes[event["pid"]] = event["recipe"]
            if len(self._recipes) == len(self._ranks()):
                self._start_spare(list(self._recipes.values()))
        elif event["kind"] == "started_cold":
            rank = event["rank"] if event["rank"] is not None else event.get("local_rank")
            self.job.say(f"{'a rank' if rank is None else f'local rank {rank}'} starts cold: {event['reason']}")

    def on_other_launch(self, event: Event) -> None:
        spare, kind = self._spare, event["kind"]
        if spare is None or event["launch"] != spare.launch:
            if kind == "started":  # dropped before we knew its pid
                tree.send(event["child"], signal.SIGKILL)
        elif kind == "started":
            spare.pid = event["child"]
            self._stage.spared.add(event["child"])
        elif kind == "spare_ready_sample":
            spare.ready.add(event["pid"])
            if len(spare.ready) == len(spare.recipes) + (self.job.command.kind == "launcher"):
                self.job.emit("spare_ready", pids=sorted(spare.ready))
        elif kind == "spare_cut_sample" and event["reason"] not in self._said:
            self._said.add(event["reason"])
            self.job.emit("spare_cut", reason=event["reason"])
            self.job.say(f"warm restart leaves some imports to the script: {event['reason']}")
        elif kind in ("exited", "spare_failed_sample") or (kind == "gone" and event["pid"] in spare.ready):
            self._lost += 1
            self._drop(f"the spare has died{': ' + event['reason'] if 'reason' in event else ''}", event["at"])

    def refine(self, verdict: Verdict) -> Verdict:
        if self._auto and verdict.cause == "host_oom":
            self.job.memory["short_of_memory"] = True
        return verdict

    def start_attempt(self, plan: Plan) -> str | None:
        spare = self._spare
        if spare is not None:
            command = self._stage.command_for(plan, spare.launch)
            objection = self._objection(spare, command)
            if objection is None and spare.pid is not None:
                self._spare = None
                self._stage.spared.discard(spare.pid)
                self.job.emit("started", child=spare.pid, warm=True)
                self._release(spare, command)
                return spare.launch
            self._drop(objection or "the spare had only just been started", 0.0)
        if self._wanted and self._why_cold:
            self.job.say(f"starting cold: {self._why_cold}")
        return None

    def finished(self) -> None:
        self._drop("", 0.0)

    def _release(self, spare: _Spare, command: Command) -> None:
        assert spare.pid is not None
        changes = differences(spare.command.env, command.env)
        self.job.ask(spare.pid, "release", argv=command.argv, changes=changes, old_length=len(spare.command.argv))

    def _ranks(self) -> list[int]:
        """The ranks that the command starts itself, or is."""
        attempt = self.job.attempt
        is_launcher = self.job.command.kind == "launcher"
        return [
            rank.pid for rank in attempt.live_ranks if (rank.parent if is_launcher else rank.pid) == attempt.root_pid
        ]

    def _is_training(self, now: float) -> bool:
        attempt = self.job.attempt
        began = attempt.first_step_at
        if began is None and any(rank.pulse.get("progress", {}).get("beats") for rank in attempt.live_ranks):
            began = attempt.started
        return began is not None and now - began >= (_AUTO_AFTER if self._auto else 0.0)

    def _obstacle(self) -> str | None:
        command, attempt = self.job.command, self.job.attempt
        if command.kind not in ("launcher", "python") or command.launcher == "deepspeed":
            return "only torchrun, accelerate and Python commands can be kept waiting"
        if not self._ranks() or command.option("run-path") or command.option("no-python"):
            return "the ranks are not Python commands that the launcher starts itself"
        if self._lost >= _MOST_LOST:
            return "its spares keep dying"
        if not self._auto:
            return None
        if self.job.memory.get("short_of_memory"):
            return "the job has run out of memory before"
        status = self._memory.status()
        sizes = (resident_size(pid) or 0 for pid in {*self._ranks(), attempt.root_pid or 0})
        needed = sum(min(own, _LARGEST_IMPORTS) for own in sizes)
        if not has_room(status.available, status.limit, needed):
            return f"a spare needs about {size(needed)}, too much of the {size(status.available)} of memory left"
        return None

    def _start_spare(self, recipes: list[Json]) -> None:
        self._recipes = None
        if not all(recipe["can_wait"] for recipe in recipes):
            self._why_cold = "the ranks ignore PYTHONPATH, through which a spare is kept waiting"
            return
        path = self.job.probe_dir / f"recipes-{self._stage.name}.json"
        try:
            path.write_text(json.dumps({"ranks": recipes}))
        except OSError as error:
            self._why_cold = f"the spare's imports could not be noted in {path.parent}: {error.strerror}"
            return
        launch = self._stage.new_launch()
        command = self._stage.command_for(self.job.attempt.plan.follow_up(), launch)
        self._spare = _Spare(launch, command, recipes)
        order = json.dumps({"recipes": str(path)})
        self._stage.order_start(replace(command, env={**command.env, state.SPARE: order}), launch)

    def _objection(self, spare: _Spare, command: Command) -> str | None:
        if spare.pid is not None and not all(map(tree.is_running, {spare.pid, *spare.ready})):
            return "the spare has died"
        if spare.pid is not None and not self._stage.run.hub.knows(spare.pid):
            return "the spare had only just been started"
        if variable := differing_variable(spare.command.env, command.env):
            return f"{variable} has changed"
        # An edit may have changed what is imported, or the variables that are set before it.
        started = min(recipe["started"] for recipe in spare.recipes)
        for source in sorted({source for recipe in spare.recipes for source in recipe["sources"]}):
            with contextlib.suppress(OSError):
                if os.stat(source).st_ctime <= started:
                    continue
            return f"{source} has been edited"
        return None

    def _drop(self, reason: str, now: float) -> None:
        spare, self._spare = self._spare, None
        self._why_cold, self._next_try = reason, now + _RETRY_AFTER
        if spare is not None and spare.pid is not None:
            self._stage.spared.discard(spare.pid)
            for pid in {spare.pid, *tree.descendants(spare.pid), *filter(tree.is_running, spare.ready)}:
                tree.send(pid, signal.SIGKILL)
            self.job.emit("spare_dropped", reason=reason)
