"""Restart with fewer DataLoader workers when they used something up, and ahead of the OOM killer where that is free."""

from __future__ import annotations

from rankwatch.cluster.placement import tasks_on_node
from rankwatch.diagnose.memory_growth import Growth, describe_growth
from rankwatch.feature import Feature, Job
from rankwatch.model import Frame, Verdict
from rankwatch.recover.plan import Plan
from rankwatch.recover.reruns import Reruns
from rankwatch.recover.worker_fit import Loaders, workers_that_fit
from rankwatch.text import duration
from rankwatch.watch.state import Event

_FORECAST_HOLDS_FOR = 30.0
_TIME_TO_STOP = 8.0
_RATE_BEFORE_TUNING = "growth_rate_before_fewer_workers"


class WorkerTuning(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checkpoint_at: float | None = None
        self._longest_gap = 0.0
        self._steps_at_checkpoint: int | None = None  # set while a restart waits for the next step

    def attempt_started(self) -> None:
        self._checkpoint_at, self._longest_gap, self._steps_at_checkpoint = None, 0.0, None

    def on_event(self, event: Event) -> None:
        if event["kind"] != "checkpoint" or not event.get("full"):
            return
        attempt, settings = self.job.attempt, self.job.settings
        gap = event["at"] - (self._checkpoint_at or attempt.first_step_at or attempt.started)
        # One save may write several checkpoints in a row, so the last gap alone says little.
        self._checkpoint_at, self._longest_gap = event["at"], max(gap, self._longest_gap)
        restartable = settings.max_restarts > 0 and (self.job.command.kind != "script" or settings.rerun_script)
        wanted = settings.restart_before_oom and restartable and self._doomed(event["at"]) is not None
        # The ranks' pulses, from which the attempt knows its steps, can be a second older than the save.
        self._steps_at_checkpoint = max(attempt.steps or 0, event.get("steps") or 0) if wanted else None

    def tick(self, now: float) -> None:
        attempt = self.job.attempt
        # A further step shows that this was not the job's last checkpoint.
        if self._steps_at_checkpoint is None or (attempt.steps or 0) <= self._steps_at_checkpoint:
            return
        self._steps_at_checkpoint = None
        growth = self._doomed(now)
        finishing = any(rank.exiting or not rank.alive for rank in attempt.ranks.values())
        if growth is not None and attempt.fault_at is None and not finishing and self._would_go_on():
            summary = (
                f"Host memory would have run out in {duration(growth.seconds_left)}: it grows "
                f"{describe_growth(growth)}. The job was stopped just after a checkpoint, so that no work is lost."
            )
            self.job.end_attempt(Verdict("host_oom", growth.ranks, summary, "medium", details={"planned": True}))

    def _would_go_on(self) -> bool:
        """The job might yet finish, so it is not ended for a restart that could fail."""
        reruns = self.job.feature(Reruns)
        return reruns is not None and reruns.would_go_on()

    def _doomed(self, now: float) -> Growth | None:
        """The growth, if it may use memory up before another checkpoint is complete."""
        forecast = self.job.attempt.latest("memory_growth_sample")
        if forecast is None or now - forecast["at"] > _FORECAST_HOLDS_FOR:
            return None
        growth = Growth(**{name: forecast[name] for name in Growth.__dataclass_fields__})
        # With most of the memory free, only a long record justifies a restart: it could be a cache filling.
        believable = forecast["share_left"] < 0.5 or growth.window > self._longest_gap / 2
        seconds_left = growth.seconds_left - (now - forecast["at"])
        return growth if believable and seconds_left < 1.5 * self._longest_gap + _TIME_TO_STOP else None

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        if verdict.cause == "host_oom" and verdict.details.get("planned"):
            plan.planned = True
            plan.notes.append("This does not count as a restart. To turn it off, set restart_before_oom: false.")
        loaders = [loader for loader in self.job.attempt.events("loader") if loader["workers"]]
        if not loaders or self._fewer_did_not_help(verdict):
            return
        # Of two that are equally large, the one that can be changed.
        loader = max(loaders, key=lambda loader: (loader["workers"], loader["tunable"]))
        ranks = self.job.attempt.ranks.values()
        batches = max((rank.pulse.get("progress", {}).get("batches", 0) for rank in ranks), default=0)
        current = loader["workers"]
        on_node = max(1, len(ranks)) * tasks_on_node(self.job.command)[0]
        fit = workers_that_fit(verdict, Loaders(current, loader["prefetch_factor"] or 2, on_node, batches))
        if fit is None:
            return
        workers = max(fit.workers, loader.get("fewest_workers", 0)) if loader["tunable"] else fit.workers
        if workers >= current:
            return
        edit = f"pass num_workers={workers} to the DataLoader{_place(loader)}{_also_drop(workers)}"
        if not (loader["tunable"] and self.job.settings.tune_workers):
            verdict.notes.append(f"{fit.why} The count stays at {current}: {_why_unchanged(loader)}.")
            verdict.advice.insert(0, f"Fewer workers would fit: {edit}.")
            return
        plan.changes["num_workers"] = workers
        plan.tuned.append(f"DataLoader workers {current} -> {workers}")
        plan.notes += [fit.why, f"To keep this, {edit}."]
        fixed = next((other for other in loaders if not other["tunable"]), None)
        if fixed is not None:
            plan.notes.append(f"Another DataLoader{_place(fixed)} keeps its workers: {_why_unchanged(fixed)}.")
        self.job.memory[_RATE_BEFORE_TUNING] = verdict.details.get("memory", {}).get("growth_rate")

    def _fewer_did_not_help(self, verdict: Verdict) -> bool:
        """A leak for each sample is as fast with any number of workers, and fewer would only slow the job."""
        before = self.job.memory.get(_RATE_BEFORE_TUNING)
        now = verdict.details.get("memory", {}).get("growth_rate")
        return bool(verdict.details.get("planned") and before and now and now > 0.8 * before)


def _place(loader: Event) -> str:
    if not loader.get("frame"):
        return ""
    frame = Frame(*loader["frame"])
    return f" ({frame.file}:{frame.line})"


def _also_drop(workers: int) -> str:
    return "" if workers else ", without prefetch_factor or persistent_workers"


def _why_unchanged(loader: Event) -> str:
    if loader["tunable"]:
        return "tune_workers is off"
    if loader["stateful"]:
        return "its saved state only fits the same number of workers, so another would break the resume"
    return "its dataset is split among the workers, so another count would change the data and its order"
