"""Verdicts for a running job: from its output, from an exception that the probe caught, from a signal."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from rankwatch.diagnose.logs.advice import advise
from rankwatch.diagnose.logs.events import Origin, Raised, Strength, Stretch, Symptom
from rankwatch.diagnose.logs.faults import cause_of_signal
from rankwatch.diagnose.logs.frames import traits_of, user_frame
from rankwatch.diagnose.logs.reasoning import Inquiry
from rankwatch.diagnose.logs.scanner import Scanner
from rankwatch.diagnose.logs.signature import Signature
from rankwatch.diagnose.logs.wording import summarise_signal
from rankwatch.model import Evidence, Frame, Verdict
from rankwatch.text import signal_name

_PROBE = "probe"
_DUMPED_FRAME = re.compile(r'File "([^"\n]{1,1000})", line (\d{1,9}) in (\S{1,200})')


class LiveLog:
    """The output of one attempt, fed as it comes."""

    def __init__(self, signatures: Sequence[Signature] = (), source: str = "job output") -> None:
        self._signatures = signatures
        self._source = source
        self._scanners: dict[str, Scanner] = {}

    def feed(self, chunk: bytes, stream: str = "stdout") -> None:
        if stream not in self._scanners:
            self._scanners[stream] = Scanner(self._source, self._signatures)
        self._scanners[stream].feed(chunk)

    def verdict(self) -> Verdict | None:
        """The failure in what was fed so far."""
        # Errors go to stderr, and in a tie the earlier file wins.
        streams = sorted(self._scanners, key=lambda stream: stream != "stderr")
        return Inquiry([self._scanners[stream].found() for stream in streams]).verdict()


def judge_exception(
    text: str, rank: int | None, frames: Sequence[Frame] = (), signatures: Sequence[Signature] = ()
) -> Verdict:
    """The verdict on one formatted traceback that a rank or a launcher did not catch."""
    scanner = Scanner(_PROBE, signatures, Origin(rank))
    scanner.feed(text.encode(errors="replace"))
    stretch = scanner.finish()
    # What looks like progress or a launcher's start here is only part of a message.
    stretch = Stretch([replace(event, progress=0) for event in stretch.events], 0, 0, stretch.last_line)
    tracebacks = [event for event in stretch.events if isinstance(event, Symptom) and event.chain]
    for symptom in tracebacks:
        symptom.strength = Strength.CERTAIN
        symptom.chain[-1].traits |= traits_of(frames)
    verdict = Inquiry([stretch]).verdict() or _judge_unparsed(text, rank, frames)
    verdict.frame = verdict.frame or user_frame(frames)
    for evidence in verdict.evidence:
        evidence.line = None  # of a text that is in no file
    if not str(verdict.details.get("signature")).startswith("custom"):
        verdict.advice = advise(verdict)
    return verdict


def _judge_unparsed(text: str, rank: int | None, frames: Sequence[Frame]) -> Verdict:
    """An exception whose name does not look like one is still the first unindented line after the last frame."""
    lines = text.rpartition('  File "')[2].splitlines()
    message = next((line for line in lines[len(lines) > 1 :] if line[:1].strip()), "an exception")
    evidence = Evidence(message[:1000], _PROBE)
    raised = Raised(message.partition(":")[0], evidence, user_frame(frames), traits_of(frames))
    symptom = Symptom(evidence, Origin(rank), 0, Strength.CERTAIN, [raised])
    verdict = Inquiry([Stretch([symptom], 0, 0, 0)]).verdict()
    assert verdict is not None
    return verdict


def judge_signal(signum: int, rank: int | None, dump: str = "") -> Verdict:
    """The verdict on a rank that died of a signal; `dump` is faulthandler's output."""
    cause = cause_of_signal(signum)
    ranks = [] if rank is None or cause == "terminated" else [rank]
    verdict = Verdict(cause, ranks, summarise_signal(cause, signum, ranks), details={"signal": int(signum)})
    verdict.confidence = "medium" if cause == "killed" else "high"
    who = "A rank" if rank is None else f"Rank {rank}"
    verdict.evidence = [Evidence(f"{who} ended with {signal_name(signum)}", "exit status")]
    crash = dump[max(0, dump.rfind("Fatal Python error")) :]
    if crash.strip():
        lines = crash.strip().splitlines()
        verdict.evidence.append(Evidence(lines[0][:1000], "faulthandler", context=[line[:240] for line in lines[:12]]))
    # The thread that crashed may be a native one; the main thread, listed last, then says what the rank was doing.
    threads = crash.split("\n\n")
    for thread in [*(thread for thread in threads if "Current thread" in thread), *reversed(threads)]:
        frames = [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(thread)]
        verdict.frame = verdict.frame or user_frame(frames[::-1])
    verdict.advice = advise(verdict)
    return verdict
