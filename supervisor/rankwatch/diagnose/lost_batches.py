"""The verdict on a rank that waits for a batch that its worker failed to send.

A worker sends on a background thread, which is where a custom `collate_fn`'s tensors first need shared memory and
descriptors. That thread only prints an error, so the worker lives on and the rank waits for good.
"""

from __future__ import annotations

from rankwatch.model import Verdict
from rankwatch.text import name_ranks
from rankwatch.watch.state import AttemptState, Event

_WAITED_AT_LEAST = 3.0


def lost_batch_verdict(attempt: AttemptState) -> tuple[Verdict, Event] | None:
    """Only once the rank waits for that worker: a loop that is left early never misses the batch."""
    for lost in attempt.events("batch_lost"):
        for number, rank in attempt.ranks.items():
            data = rank.pulse.get("data", {})
            if rank.alive and data.get("waiting_for") == lost["pid"] and (data["waiting"] or 0) > _WAITED_AT_LEAST:
                return _verdict(lost, number), lost
    return None


def _verdict(lost: Event, rank: int) -> Verdict:
    from rankwatch.diagnose.logs import judge_exception  # large, and a healthy run never needs it

    verdict = judge_exception(lost["text"], rank)
    verdict.ranks = [rank]
    verdict.notes.append(f"A DataLoader worker could not send a batch, so {name_ranks([rank])} would wait for good.")
    return verdict
