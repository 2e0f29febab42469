"""Splits a file into attempts, where a job was restarted or requeued and appended to the same log."""

from __future__ import annotations

from datetime import datetime

from rankwatch.diagnose.logs.events import Event, Exit, Kind, Mark, Strength, Stretch, Symptom
from rankwatch.diagnose.logs.faults import OUTSIDE, cause_of_signal, fault_of
from rankwatch.diagnose.logs.signature import Depth

_RESUMED = 5  # lines of progress after an end that mean a new attempt, not a flushed buffer
_RESTARTED = 2  # the same, after torchrun reported a failure and did not give up
_NO_GRACE = 50  # the same, after a scheduler's warning, which a job may outlast by some steps
_RERUN = 20  # the same, after a launcher that runs its ranks unbuffered has given up
_SAME_FAILURE_S = 3600  # another node can notice a failure as late as its collective times out


def split(file: Stretch) -> list[Stretch]:
    attempts: list[Stretch] = []
    current = Stretch([], 0, file.progress_after, file.last_line)
    ending: Event | None = None  # the latest sign that the current attempt is over
    failed = False
    reruns = _reruns(file.events)
    for event, next_failure in zip(file.events, _next_failures(file)):
        progress_ahead = (next_failure.progress if next_failure else file.progress_after) - event.progress
        if failed and ((ending and event in reruns) or _begins_anew(event, ending, progress_ahead, next_failure)):
            boundary = ending.progress if ending else event.progress
            current.progress_after, current.last_line = boundary, event.evidence.line or 0
            attempts.append(current)
            current = Stretch([], boundary, file.progress_after, file.last_line)
            ending, failed = None, False
        current.events.append(event)
        if isinstance(event, Exit) or _from_scheduler(event):
            ending = event
        failed = failed or _is_failure(event)
    attempts.append(current)
    # torchrun prints its table only when it gives up, so progress after a failure without one is a restart.
    since = file.progress_after - ending.progress if ending else 0
    if ending and (
        (_by_torchrun(ending) and since >= _RESTARTED)
        or (_from_scheduler(ending) and since >= _NO_GRACE)
        # With no progress before the end, what follows may be the same attempt's stdout, put after its stderr.
        or (_gave_up(ending) and since >= _RERUN and ending.progress > current.progress_before)
    ):
        current.progress_after = ending.progress
        attempts.append(Stretch([], ending.progress, file.progress_after, file.last_line))
    return _rejoin(attempts)


def _reruns(events: list[Event]) -> set[Event]:
    """Where runs begin that nothing announces: torchrun prints one table, so a second for a node is another run's."""
    entries = [event for event in events if isinstance(event, Exit) and event.reporter == "table"]
    if len({(entry.host, (entry.rank or 0) - (entry.local or 0)) for entry in entries}) != 1:
        return set()
    starts: set[Event] = set()
    entry: Exit | None = None
    first: Event | None = None
    pids: set[int | None] = set()
    for event in events[: events.index(entries[-1])]:
        if isinstance(event, Exit) and event.reporter == "table":
            entry, first = event, None
            pids.add(event.pid)
        elif entry and isinstance(event, Exit) and event.reporter == "torchrun" and event.pid not in pids:
            starts.add(first or event)
            entry = None
        elif entry and not first and _may_open_a_run(event, entry):
            first = event
    return starts


def _may_open_a_run(event: Event, entry: Exit) -> bool:
    if not isinstance(event, Symptom):
        return isinstance(event, Mark) and event.kind in (Kind.CLOSED, Kind.LAUNCH, Kind.START)
    quoted_in_table = event.origin.rank == entry.rank and "[rank" not in event.evidence.text
    return not quoted_in_table and not _from_scheduler(event)


def _gave_up(event: Event) -> bool:
    """Whether it is the last word of torchrun or of DeepSpeed's launcher."""
    return isinstance(event, Exit) and (event.reporter == "table" or "with return code" in event.evidence.text)


def _is_failure(event: Event) -> bool:
    return isinstance(event, Exit) or (isinstance(event, Symptom) and event.strength is Strength.CERTAIN)


def _from_scheduler(event: Event | None) -> bool:
    return isinstance(event, Symptom) and _is_failure(event) and fault_of(event).cause in OUTSIDE


def _next_failures(file: Stretch) -> list[Event | None]:
    ahead: list[Event | None] = [None]
    for event in reversed(file.events):
        ahead.append(event if _is_failure(event) else ahead[-1])
    return ahead[:0:-1]


def _begins_anew(event: Event, ending: Event | None, progress_ahead: int, next_failure: Event | None) -> bool:
    if isinstance(event, Mark):
        if event.kind in (Kind.LAUNCH, Kind.RESTART):
            return True
        if _starts_a_rank(event):
            return progress_ahead >= _RESUMED or bool(ending and (progress_ahead or isinstance(next_failure, Symptom)))
        if event.kind not in (Kind.FINISH, Kind.CLOSED):
            return False
    if ending and _gave_up(ending) and _gave_up(event) and event.progress - ending.progress >= _RERUN:
        return True
    if not ending or (isinstance(event, Exit) and not _by_torchrun(event) and not _from_scheduler(ending)):
        return False
    soon = _by_torchrun(ending) or (_from_scheduler(ending) and not isinstance(event, Mark))
    return event.progress - ending.progress >= (_RESTARTED if soon else _RESUMED)


def _starts_a_rank(mark: Mark) -> bool:
    text = mark.evidence.text.lower()
    return mark.kind is Kind.START or (mark.kind is Kind.CHECKPOINT and ("loading" in text or "restoring" in text))


def _by_torchrun(ending: Event | None) -> bool:
    return isinstance(ending, Exit) and ending.reporter == "torchrun"


def _rejoin(attempts: list[Stretch]) -> list[Stretch]:
    """Undo cuts that fell between the nodes of one attempt: one started late, or their logs were concatenated."""
    joined = attempts[:1]
    for attempt in attempts[1:]:
        previous = joined[-1]
        if _only_winds_down(attempt) or _carries_out_the_stop(previous, attempt) or _another_node(previous, attempt):
            previous.events += attempt.events
            previous.progress_after, previous.last_line = attempt.progress_after, attempt.last_line
        else:
            joined.append(attempt)
    return joined


def _only_winds_down(attempt: Stretch) -> bool:
    failures = [event for event in attempt.events if _is_failure(event)]
    if not failures:
        return False
    if isinstance(failures[0], Exit) and failures[0].reporter == "launcher" and _table(attempt):
        return True  # --tee can print a rank's output between torchrun's first word on a failure and its table
    if _is_announced(attempt) and failures[0].progress > attempt.progress_before:
        return False
    # Without a new start, the progress in between is buffered output that a dying rank flushed.
    faults = [fault_of(event) for event in failures if isinstance(event, Symptom)]
    crashed = any(
        isinstance(event, Exit) and cause_of_signal(-event.code) in ("killed", "segfault") for event in failures
    )
    return not crashed and all(fault.depth is Depth.ECHO for fault in faults)


def _is_announced(attempt: Stretch) -> bool:
    first = attempt.events[0] if attempt.events else None
    return isinstance(first, Mark) and (first.kind in (Kind.LAUNCH, Kind.RESTART) or _starts_a_rank(first))


def _carries_out_the_stop(previous: Stretch, attempt: Stretch) -> bool:
    """Whether the job only trained on through its grace period, until the stop that had been announced."""
    stops = {
        fault_of(event).cause for event in previous.events if isinstance(event, Symptom) and _from_scheduler(event)
    }
    if not stops or not attempt.events or _is_announced(attempt):
        return False
    if any(isinstance(event, Mark) and event.kind is Kind.FINISH for event in attempt.events):
        return False
    faults = [fault_of(event) for event in attempt.events if isinstance(event, Symptom) and _is_failure(event)]
    crashed = any(_by_torchrun(event) for event in attempt.events) and not faults
    return not crashed and all(fault.cause in (*stops, "terminated") or fault.depth > Depth.FAULT for fault in faults)


def _another_node(first: Stretch, second: Stretch) -> bool:
    earlier, later = _table(first), _table(second)
    if not earlier or not later:
        return False
    if {(entry.rank or 0) - (entry.local or 0) for entry in earlier} & {
        (entry.rank or 0) - (entry.local or 0) for entry in later
    }:
        return False
    try:
        times = [datetime.strptime(entries[0].time or "", "%Y-%m-%d_%H:%M:%S") for entries in (earlier, later)]
    except ValueError:
        return False
    apart = abs((times[1] - times[0]).total_seconds())
    echoes = [
        any(isinstance(event, Symptom) and _waited(event) for event in stretch.events) for stretch in (first, second)
    ]
    return apart <= (_SAME_FAILURE_S if any(echoes) else 30)


def _waited(symptom: Symptom) -> bool:
    fault = fault_of(symptom)
    return _is_failure(symptom) and (fault.depth > Depth.FAULT or fault.cause == "collective_timeout")


def _table(stretch: Stretch) -> list[Exit]:
    return [event for event in stretch.events if isinstance(event, Exit) and event.reporter == "table"]
