"""Carry each member's findings and skipped samples into the first member's record."""

from __future__ import annotations

from dataclasses import asdict

from rankwatch.feature import Job
from rankwatch.model import Finding, Json
from rankwatch.report.journal import SKIPPED_FIELDS
from rankwatch.report.nodes import finding_key

_MOST_SAMPLES_AT_ONCE = 1000


class Outbox:
    def __init__(self, job: Job) -> None:
        self._job = job
        earlier = job.report()  # an earlier stage or allocation has sent these
        self._findings = earlier.findings
        self._skipped = len(earlier.skipped_samples)

    def take(self) -> Json | None:
        report = self._job.report()
        findings = [asdict(finding) for finding in report.findings if finding not in self._findings]
        skipped = report.skipped_samples[self._skipped :][:_MOST_SAMPLES_AT_ONCE]
        self._findings = report.findings
        self._skipped += len(skipped)
        return {"findings": findings, "skipped": skipped} if findings or skipped else None


def put_on_record(job: Job, host: str, news: Json) -> None:
    """Without printing: their own node has done that, often into the same log."""
    known = job.report().findings
    for entry in news["findings"]:
        finding = Finding.from_json(entry)
        if finding not in known:
            job.record("finding", key=f"{finding_key(finding)}:{host}", finding=asdict(finding), host=host)
    for sample in news["skipped"]:
        job.record("sample_skipped", **{name: sample.get(name) for name in SKIPPED_FIELDS}, host=host)
