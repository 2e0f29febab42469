"""Keeps the list of events bounded, however long the log."""

from __future__ import annotations

from rankwatch.diagnose.logs.events import Event, Kind, Mark, Origin, Strength, Symptom

MOST_EVENTS = 20_000
_OUTLIVED = 50  # lines of progress
_HEAD = 50


def thin_out(events: list[Event], progress: int) -> list[Event]:
    """Drop what the job has outlived; if that is not enough, the middle of the flood: its start names the fault."""
    kept = events[:_HEAD] + [event for event in events[_HEAD:] if not _outlived(event, progress)]
    if len(kept) <= MOST_EVENTS * 2 // 3:
        return kept
    burst = next((index for index, event in enumerate(kept) if progress - event.progress < _OUTLIVED), len(kept))
    quota = MOST_EVENTS // 6
    wanted = {*range(quota), *range(burst, burst + 2 * quota), *range(len(kept) - quota, len(kept))}
    kept = [event for index, event in enumerate(kept) if index in wanted]
    return [*kept, Mark(kept[-1].evidence, Origin(), progress, Kind.THINNED)]


def _outlived(event: Event, progress: int) -> bool:
    if progress - event.progress < _OUTLIVED:
        return False
    if isinstance(event, Mark):
        return event.kind in (Kind.CHECKPOINT, Kind.FINISH)
    return isinstance(event, Symptom) and event.strength < Strength.CERTAIN
