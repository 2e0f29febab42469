"""What the way an attempt ended says about its checkpoints, and about the one that it was given."""

from __future__ import annotations

from rankwatch.diagnose.recurrence import Failure, Stack, would_be_skipped
from rankwatch.model import Json, Verdict, frames_from_rows
from rankwatch.probe.loops import loops_around
from rankwatch.recover.checkpoints.catalog import UNFINISHED, Catalog
from rankwatch.recover.checkpoints.ledger import Burst, Ledger
from rankwatch.recover.checkpoints.record import Checkpoint
from rankwatch.recover.checkpoints.verification import Loads
from rankwatch.recover.plan import Plan

CLOCK_SLACK = 1.0  # between a file's time and ours

_ORDERLY = ("time_limit", "preempted", "terminated", "none")


def is_orderly(verdict: Verdict, plan: Plan) -> bool:
    """Nothing had gone wrong, so a save in answer to the signal is as good as any."""
    return verdict.cause in _ORDERLY or plan.planned or bool(verdict.details.get("planned"))


def mark_suspects(catalog: Catalog, ledger: Ledger, fault_at: float, fault_time: float) -> None:
    """A rank can run on with garbage after a collective has failed. The fault is given by both clocks."""
    bursts = {burst.name: burst for burst in ledger.bursts}
    for entry in catalog.checkpoints:
        if entry.problem is not None:
            continue
        burst = bursts.get(entry.burst or "")
        if burst.began_at > fault_at if burst else entry.time > fault_time + (0 if entry.burst else CLOCK_SLACK):
            entry.problem, entry.suspect = "was written after the fault began", True
        elif burst and entry.handling and not entry.closed:
            entry.problem, entry.suspect = f"was written while the script was failing with {entry.handling}", True


def mark_unfinished(
    catalog: Catalog, burst: Burst, verdict: Verdict, failure: Failure, step: Stack, died_there_before: bool
) -> bool:
    """Pass over the checkpoints of a last save if a resume from them would skip the code that failed.

    `burst` is that save, with no step after it. Without a stack, it takes a script that exits by itself, or a second
    death in the same gap.
    """
    if failure.stack:
        skipped = would_be_skipped(failure.stack, frames_from_rows(burst.stack), step)
    else:
        in_a_loop = any(loops_around(row[0], row[1]) for row in burst.stack)
        skipped = in_a_loop and (died_there_before or verdict.cause == "unknown")
    for entry in catalog.checkpoints if skipped else ():
        if entry.burst == burst.name and entry.problem is None:
            entry.problem, entry.suspect = UNFINISHED, True
    return skipped


def blame_corrupt(catalog: Catalog, verdict: Verdict, loads: Loads, given: Checkpoint | None) -> bool:
    """Mark what could not be loaded: what the probe saw fail, else the checkpoint that the attempt was `given`."""
    damaged = loads.damaged()
    if not damaged and given is not None:
        damaged = {next(iter(given.members), given.path): verdict.summary}
    for path, error in damaged.items():
        catalog.mark_unloadable(path, error)
    return bool(damaged)


def learn_from_failed_start(catalog: Catalog, loads: Loads, given: Checkpoint, script: Json) -> str | None:
    """The script raised before its first step. Returns what will be different next time, if anything."""
    wanted = loads.form_wanted(given.path)
    if wanted and not script.get("wants"):
        script["wants"] = wanted
        return f"given as a {wanted}"
    if not given.closed and given.burst and given.family not in catalog.shapes:
        # The first of its series: nothing has shown yet which files make it whole.
        given.problem = "may be incomplete: the script failed to resume from it"
        return "passing over that checkpoint"
    if not given.full and (loads.read or loads.failed):
        script["refuses_weights"] = True
    return None
