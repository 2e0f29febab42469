"""How the next attempt gets its checkpoint, and what its probe needs to confirm that it did."""

from __future__ import annotations

import os
from dataclasses import dataclass

from rankwatch.model import Json
from rankwatch.recover.checkpoints import arguments
from rankwatch.recover.checkpoints.contents import EPOCH_KEYS, STEP_KEYS
from rankwatch.recover.checkpoints.record import Checkpoint, Grade

_MOST_NAMED = 48  # the plan travels in an environment variable


@dataclass
class Handover:
    way: str  # "resume_arg", "framework", "option", "itself" or "unchanged"
    edit: Json | None = None
    call: list[str | int] | None = None
    exact: bool = False  # the script is told which one, and does not pick by itself


def find_handover(checkpoint: Checkpoint, resume_arg: str | None, known: Json) -> Handover | None:
    """`known` is what has been seen of the script. None if it has no way to take this checkpoint."""
    parsers = known.get("parsers", [])
    if checkpoint.inherited:
        return Handover("unchanged")
    if not checkpoint.full and known.get("refuses_weights"):
        return None
    if resume_arg:
        passing = arguments.by_template(resume_arg, checkpoint, parsers)
        return Handover("resume_arg", passing.edit, exact=passing.exact)
    call = checkpoint.call or known.get("call")
    # Lightning and mmengine refuse to resume without an optimizer. Trainer does not.
    if call and call[0] == checkpoint.layout and (checkpoint.full or call[0] == "trainer"):
        return Handover("framework", call=call, exact=True)
    own = arguments.by_own_option(checkpoint, parsers, known.get("wants"))
    # With weights alone the script would train every epoch again, on top of them.
    trains_twice = checkpoint.grade == Grade.WEIGHTS or checkpoint.family in known.get("starts_afresh", ())
    if own is not None and trains_twice and not own.counts_on:
        return Handover("itself") if known.get("reads_variable") else None
    if own is not None:
        return Handover("option", own.edit, exact=own.exact)
    is_state = checkpoint.grade >= Grade.PROGRESS and (checkpoint.full or not checkpoint.export)
    return Handover("itself") if is_state or known.get("reads_variable") else None


def probe_plan(chosen: Checkpoint, others: list[Checkpoint], handover: Handover) -> Json:
    """A script that picks by itself may rightly take one of the `others`: its own pointer can lag by one."""
    expected = {entry.path: _parts(entry) for entry in (chosen, *[e for e in others if e.grade >= chosen.grade])}
    position = (chosen.full and chosen.position) or []
    main = chosen.members.get(chosen.file or "")
    return {
        "expected": expected,
        "protect": [*sorted(chosen.members)[:_MOST_NAMED], *filter(None, [chosen.folder])],
        "likeness": [os.path.basename(chosen.file or ""), main[0]] if main else None,
        "counters": [entry for entry in zip((EPOCH_KEYS, STEP_KEYS), position) if entry[1] >= 0],
        "digests": {os.path.realpath(path): chosen.digests[path] for path in sorted(chosen.digests)[:_MOST_NAMED]},
        "call": handover.call,
        "token": os.urandom(6).hex(),
    }


def _parts(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.folder:
        notes = [path for path in sorted(checkpoint.members)[:8] if checkpoint.declared]
        return [os.path.realpath(path) for path in (checkpoint.folder, *notes)]
    return [os.path.realpath(path) for path in sorted(checkpoint.members, key=len)[:_MOST_NAMED]]


def is_further(checkpoint: Checkpoint, before: Json | None, job_counts_steps: bool) -> bool:
    """Whether resuming from it loses less than resuming from `before`, the furthest so far."""
    if checkpoint.inherited or (before is not None and checkpoint.time <= before["time"]):
        return False
    if checkpoint.position and before and before["position"] and checkpoint.family == before["family"]:
        if checkpoint.position == before["position"]:  # a setting of that name, or the same epoch done again
            return checkpoint.steps not in (0, before["steps"])
        return bool(checkpoint.position > before["position"])
    if checkpoint.step is None or not (job_counts_steps or checkpoint.step):
        return True
    return bool(checkpoint.step > (before["step"] or 0 if before else 0))


def what_resets(checkpoint: Checkpoint) -> str:
    if checkpoint.grade == Grade.WEIGHTS:
        return "holds only weights: the optimizer, the learning-rate schedule and the epoch count start afresh"
    return "holds no optimizer state: momentum and the like start afresh"
