"""Gives each event a cause, and marks those that the job outlived."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from rankwatch.diagnose.logs.catalog import BUILT_IN
from rankwatch.diagnose.logs.events import Exit, Hit, Kind, Mark, Raised, Strength, Stretch, Symptom
from rankwatch.diagnose.logs.signature import Depth, Signature
from rankwatch.diagnose.logs.supervised import SIGNATURE_NAME
from rankwatch.model import Evidence

OUTSIDE = ("time_limit", "preempted", "node_failure", "terminated")

_PRIORITY = {signature.name: index for index, signature in enumerate(BUILT_IN)}
# Whatever else goes wrong while a sample loads, even a broken connection or an unreadable tensor file, is the sample's.
_NOT_THE_SAMPLES_FAULT = (
    "shm_exhausted",
    "fd_exhausted",
    "host_oom",
    "disk_full",
    "cuda_oom",
    "gpu_hardware",
    *OUTSIDE,
)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_NEARBY_LINES = 60


@dataclass(eq=False)
class Fault:
    cause: str
    depth: Depth
    strength: Strength
    event: Symptom | Exit
    evidence: list[Evidence]  # the decisive line first
    signature: Signature | None = None
    raised: Raised | None = None  # the exception of the chain that decided the cause
    file: int = 0
    index: int = 0  # within the file
    outlived: bool = False

    @property
    def name(self) -> str:
        return self.signature.name if self.signature else ""

    def precedes(self, other: Fault) -> bool:
        """False also where the two are in different files, which share no clock."""
        return self.file == other.file and self.index < other.index


def cause_of_signal(signum: int) -> str:
    if signum in _STOP_SIGNALS:
        return "terminated"
    named: dict[int, str] = {signal.SIGKILL: "killed", signal.SIGSEGV: "segfault", signal.SIGXFSZ: "disk_full"}
    return named.get(signum, "aborted")


def faults_in(stretches: list[Stretch]) -> list[Fault]:
    faults = []
    for file, stretch in enumerate(stretches):
        own = []
        stopped = {event.number for event in stretch.events if isinstance(event, Mark) and event.kind is Kind.CLOSED}
        for index, event in enumerate(stretch.events):
            if isinstance(event, Symptom):
                fault = fault_of(event)
            elif isinstance(event, Exit) and event.pid not in stopped:
                fault = _fault_of_exit(event)
            else:
                continue
            fault.file, fault.index = file, index
            own.append(fault)
        _mark_outlived(own, stretch)
        faults += own
    return faults


def _fault_of_exit(event: Exit) -> Fault:
    cause = cause_of_signal(-event.code) if event.code < 0 else "unknown"
    depth = Depth.ECHO if event.code > 0 else Depth.CONSEQUENCE if event.code == -signal.SIGABRT else Depth.FAULT
    return Fault(cause, depth, Strength.CERTAIN, event, [event.evidence])


def fault_of(symptom: Symptom) -> Fault:
    hits = sorted([*symptom.hits, *(hit for raised in symptom.chain for hit in raised.hits)], key=_priority)
    if not symptom.chain:
        signature = hits[0].signature
        return Fault(signature.cause, signature.depth, symptom.strength, symptom, _lines(hits), signature)
    errors = [line for raised in symptom.chain for line in (raised.evidence, raised.sequel) if line]
    traits = {trait for raised in symptom.chain for trait in raised.traits}
    best = hits[0].signature if hits else None
    first = symptom.chain[0]
    if best and best.name in _PRIORITY:
        if "loader" in traits and best.cause not in _NOT_THE_SAMPLES_FAULT:
            best = None
        elif best.depth is Depth.ECHO and not first.hits and first.frame and "uncaught" not in first.traits:
            best = None  # the connection broke while the script cleaned up after its own error
    if best:
        raised = next((raised for raised in symptom.chain if hits[0] in raised.hits), first)
        return Fault(best.cause, best.depth, symptom.strength, symptom, _lines(hits) + errors, best, raised)
    if "loader" in traits:
        # The last one raised inside the worker is the one that got out; the rank only raises it again.
        inner = [raised for raised in symptom.chain if "in DataLoader worker process" not in raised.evidence.text]
        cause, raised = "dataloader_error", (inner or symptom.chain)[-1]
    else:
        cause = "environment_error" if traits & {"launcher", "importing"} else "user_exception"
        raised = next((raised for raised in reversed(symptom.chain) if not raised.hits), first)
    return Fault(cause, Depth.FAULT, symptom.strength, symptom, [raised.evidence, *errors], None, raised)


def _priority(hit: Hit) -> int:
    return _PRIORITY.get(hit.signature.name, -1)  # the user's own come first


def _lines(hits: list[Hit]) -> list[Evidence]:
    return [hit.evidence for hit in hits]


def _mark_outlived(faults: list[Fault], stretch: Stretch) -> None:
    finishes = (at for at, event in enumerate(stretch.events) if isinstance(event, Mark) and event.kind is Kind.FINISH)
    finish = max(finishes, default=None)
    # The next thing to show that the job was ending, or else the end of the log.
    progress, line, at_end = stretch.progress_after, stretch.last_line, True
    for fault in reversed(faults):
        event = fault.event
        last_line = max(event.evidence.line or 0, event.last_line if isinstance(event, Symptom) else 0)
        went_on = progress - event.progress >= _lines_to_survive(fault, at_end)
        finished_later = at_end and finish is not None and finish > fault.index
        if fault.strength is Strength.CERTAIN:
            fault.outlived = (went_on or (finished_later and progress > event.progress)) and not _is_final(fault)
            if not fault.outlived:
                progress, line, at_end = event.progress, event.evidence.line or 0, False
        else:
            far = line - last_line > _NEARBY_LINES and (at_end or fault.strength is Strength.HINT)
            shutting_down = at_end and finish is not None and not _in_the_users_code(fault)
            fault.outlived = went_on or far or finished_later or shutting_down


def _lines_to_survive(fault: Fault, nothing_ends_later: bool) -> int:
    """The lines of progress after which an error counts as survived. Other ranks can print one or two more."""
    if fault.strength < Strength.CERTAIN:
        return 2
    return 3 if nothing_ends_later else 5


def _in_the_users_code(fault: Fault) -> bool:
    return fault.strength > Strength.HINT and fault.depth is Depth.FAULT and bool(fault.raised and fault.raised.frame)


def _is_final(fault: Fault) -> bool:
    """Whether it ended the job whatever follows, since buffered output can still appear afterwards."""
    event = fault.event
    if isinstance(event, Exit):
        return event.reporter != "shell"
    if fault.name == SIGNATURE_NAME:
        return True
    if fault.cause in (*OUTSIDE, "collective_timeout") and fault.signature and fault.signature.fatal:
        return True
    return event.origin.rank is not None
