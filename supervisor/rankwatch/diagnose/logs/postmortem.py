"""The report on a job of which only the logs are left."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.diagnose.logs import attempts
from rankwatch.diagnose.logs.decoding import NotALog
from rankwatch.diagnose.logs.events import Kind, Mark, Stretch
from rankwatch.diagnose.logs.inputs import Source, find_sources
from rankwatch.diagnose.logs.reasoning import Inquiry
from rankwatch.diagnose.logs.scanner import Scanner
from rankwatch.diagnose.logs.signature import Signature
from rankwatch.model import Attempt, Report, Verdict

_MOST_ATTEMPTS = 100


def read_logs(paths: Sequence[str], signatures: Sequence[Signature] = ()) -> Report:
    """Explain one job from its files and folders; `-` is standard input."""
    parts = _by_attempt(_scan(find_sources(paths), signatures))[-_MOST_ATTEMPTS:]
    history = []
    for number, stretches in enumerate(parts, start=1):
        inquiry = Inquiry(stretches)
        failure = inquiry.verdict()
        verdict = failure or _no_failure(stretches)
        requeued = verdict.cause in ("time_limit", "preempted", "node_failure")
        action = "none" if number == len(parts) else "requeue" if requeued else "restart"
        history.append(Attempt(verdict, action, number=number))
    if failure:
        outcome = "stopped" if failure.cause == "terminated" else "failed"
    else:
        outcome = "succeeded" if verdict.evidence else "unknown"
    return Report(outcome, verdict, inquiry.findings(failure), history)


def _scan(sources: list[Source], signatures: Sequence[Signature]) -> list[tuple[Source, Stretch]]:
    files, refusals = [], []
    for source in sources:
        scanner = Scanner(source.name, signatures, source.origin)
        try:
            for chunk in source.chunks():
                scanner.feed(chunk)
        except NotALog as refusal:
            # Beside other logs, an empty one is normal: the .out of a job that failed at once.
            if source.named_by_user and not str(refusal).endswith("is empty"):
                raise
            refusals.append(refusal)
        else:
            files.append((source, scanner.finish()))
    if not files:
        raise refusals[0] if len(refusals) == 1 else NotALog(f"none of the {len(refusals)} files holds any text")
    return files


def _by_attempt(files: list[tuple[Source, Stretch]]) -> list[list[Stretch]]:
    """Line the files up from their ends: one that shows fewer attempts was truncated, or had nothing to say."""
    numbers = sorted({source.attempt for source, _ in files if source.attempt is not None}, reverse=True)
    from_the_end: dict[int, list[Stretch]] = {}
    for source, file in files:
        if source.attempt is not None:
            from_the_end.setdefault(numbers.index(source.attempt), []).append(file)
        else:
            for age, stretch in enumerate(reversed(attempts.split(file))):
                from_the_end.setdefault(age, []).append(stretch)
    return [from_the_end[age] for age in sorted(from_the_end, reverse=True)]


def _no_failure(stretches: list[Stretch]) -> Verdict:
    for stretch in stretches:
        for event in reversed(stretch.events):
            if isinstance(event, Mark) and event.kind is Kind.FINISH and stretch.progress_after - event.progress < 5:
                return Verdict("none", summary="The job finished.", evidence=[event.evidence])
    return Verdict(
        "none",
        summary="The log shows no failure, and does not say that the job finished.",
        confidence="medium",
        advice=["If the job did fail, pass its standard error and every node's log too, or ask `sacct -j JOB`."],
    )
