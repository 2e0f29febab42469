"""The whole job's report, from the records of the nodes that share a run folder."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from rankwatch.model import Attempt, Finding, Json, Report
from rankwatch.report.journal import SKIPPED_FIELDS


def finding_key(finding: Finding) -> str:
    """Equal for a finding and its updates, in which only the figures change."""
    return f"{finding.kind}:{finding.ranks}:{re.sub(r'[0-9.]+', '', finding.summary)[:80]}"


def merge_reports(first: Report, others: Sequence[Report]) -> Report:
    """`first` is the run folder's own. Where its record stops short, that of a node that lived longer goes on."""
    ended = [report for report in others if report.outcome != "unknown" and report.attempts]
    merged = first
    if ended and (first.outcome == "unknown" or _has_left(first)):
        merged = _continued_by(first, max(ended, key=lambda report: (not _has_left(report), _last_number(report))))
    findings = list(first.findings)
    known = {finding_key(finding) for finding in findings}
    skipped = {_sample_key(sample): sample for sample in first.skipped_samples}
    for report in others:
        findings += [finding for finding in report.findings if finding_key(finding) not in known]
        known.update(map(finding_key, report.findings))
        skipped.update({_sample_key(sample): sample for sample in report.skipped_samples})
    samples = list(skipped.values()) if others else first.skipped_samples
    return replace(merged, findings=findings, skipped_samples=samples)


def _has_left(report: Report) -> bool:
    """It was taken out of an elastic job, which went on."""
    return bool(report.verdict.details.get("left_elastic_job"))


def _continued_by(first: Report, other: Report) -> Report:
    # A node that joined late numbers its attempts from 1 too, but it has fewer of them.
    if _last_number(other) < _last_number(first) and not _has_left(first):
        return first
    attempts: dict[int, Attempt] = {attempt.number: attempt for attempt in other.attempts}
    attempts.update({attempt.number: attempt for attempt in first.attempts[:-1]})
    return replace(other, attempts=[attempts[number] for number in sorted(attempts)])


def _last_number(report: Report) -> int:
    return report.attempts[-1].number if report.attempts else 0


def _sample_key(sample: Json) -> str:
    return json.dumps([sample.get(name) for name in SKIPPED_FIELDS], default=str)
