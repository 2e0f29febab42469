"""Questions about a run's attempts that the status, the page and the notifications all ask."""

from __future__ import annotations

from rankwatch.model import Attempt, Report, Verdict
from rankwatch.text import name_ranks, shorten


def has_failed(attempt: Attempt) -> bool:
    """Being stopped by its owner is not a failure."""
    return attempt.verdict.cause not in ("none", "terminated")


def failed_attempts(report: Report) -> list[Attempt]:
    return [attempt for attempt in report.attempts if has_failed(attempt)]


def failure_count(report: Report) -> int:
    """A very long run's report leaves out old attempts. Each was followed by another, so it had failed."""
    left_out = report.attempts[-1].number - len(report.attempts) if report.attempts else 0
    return len(failed_attempts(report)) + max(0, left_out)


def is_requeued(report: Report) -> bool:
    """Whether the last thing that happened is that the job went back to the scheduler's queue."""
    return bool(report.attempts) and report.attempts[-1].action == "requeue"


def blame(verdict: Verdict) -> str:
    """`hang on rank 1 (node2)`."""
    ranks = f" on {name_ranks(verdict.ranks)}" if verdict.ranks else ""
    hosts = f" ({shorten(', '.join(verdict.hosts), 60)})" if verdict.hosts else ""
    return verdict.cause + ranks + hosts


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
