"""Questions about a run's attempts that the status, the page and the notifications all ask."""

from __future__ import annotations

from rankwatch.model import Attempt, Report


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
