"""Restart with a longer collective timeout, if the rank that was waited for was working."""

from __future__ import annotations

import math
import os

from rankwatch.diagnose.stall_stacks import own_frame
from rankwatch.feature import Feature, Job
from rankwatch.model import Evidence, Json, Verdict
from rankwatch.recover.plan import Plan
from rankwatch.text import duration, name_ranks
from rankwatch.watch.state import Event

_FACTOR = 4


def longer_timeout(details: Json, current: float, max_pause: float) -> float | None:
    """The next attempt's timeout in seconds, or None if a longer one would not help."""
    # Where the late rank was not seen, it gets the benefit of the doubt.
    if details.get("late_rank_working") is False or details.get("max_pause_reached"):
        return None
    fired = max(details.get("timeout_s") or 0, current)
    longer = min(math.ceil(fired * _FACTOR), math.ceil(max_pause))
    return longer if longer > fired > 0 else None


def how_to_keep(seconds: float, group: Json | None) -> str:
    """The edit that gives a group this timeout, in the terms of whatever made the group."""
    seconds = math.ceil(seconds)
    unit, length = next(pair for pair in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if seconds % pair[1] == 0)
    timeout = f"timeout=timedelta({unit}={seconds // length})"
    stack = (group or {}).get("set_at") or []
    files, functions = " ".join(row[0] for row in stack), [row[2] for row in stack]
    frame = own_frame(stack)
    where = f" ({os.path.basename(frame.file)}:{frame.line})" if frame else ""
    if "/transformers/" in files:
        return f"set ddp_timeout={seconds} in TrainingArguments{where}"
    if "/lightning" in files or "/pytorch_lightning/" in files:
        return f"pass {timeout} to the strategy, as in DDPStrategy(timeout=...)"
    if "/accelerate/" in files:
        return f"pass kwargs_handlers=[InitProcessGroupKwargs({timeout})] to Accelerator{where}"
    return f"pass {timeout} to {'new_group' if 'new_group' in functions else 'init_process_group'}{where}"


class TimeoutTuning(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._groups: dict[str, Event] = {}

    def attempt_started(self) -> None:
        self._groups = {}

    def on_event(self, event: Event) -> None:
        if event["kind"] == "group_sample":
            self._groups[event["key"]] = event

    def refine(self, verdict: Verdict) -> Verdict:
        """A probe whose lease ran out has aborted its rank, which only waited."""
        enforced = self.job.attempt.latest("timeout_enforced")
        if enforced is None or verdict.cause not in ("aborted", "peer_lost"):
            return verdict
        who = name_ranks([enforced["rank"]], capital=True)
        return Verdict(
            "rendezvous_failed" if enforced["joining"] else "collective_timeout",
            summary=f"{who} waited for other ranks until the script's timeout of {duration(enforced['seconds'])}.",
            confidence="medium",
            evidence=[Evidence("stalls were not being watched, so the rank ended its own wait", "probe")],
            details={"timeout_s": enforced["seconds"]},
        )

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        if verdict.cause != "collective_timeout":
            return
        group = self._groups.get(verdict.details.get("group") or "") or next(iter(self._groups.values()), None)
        fired = verdict.details.get("timeout_s") or (group or {}).get("timeout") or 0
        details = {**verdict.details, "timeout_s": fired}
        longer = longer_timeout(details, plan.changes.get("timeout_s", 0), self.job.settings.max_pause)
        # Only the probe can change a timeout, and it was not in ranks that never announced a group.
        if longer is None or group is None:
            return
        if not self.job.settings.tune_timeout:
            verdict.advice.insert(0, f"To allow for this, {how_to_keep(longer, group)}.")
            return
        plan.changes["timeout_s"] = longer
        plan.tuned.append(f"timeout {fired:g} s -> {longer:g} s")
        seen = "was working" if details.get("late_rank_working") else "may have been working"
        plan.notes.append(f"The late rank {seen}. To keep this, {how_to_keep(longer, group)}.")
