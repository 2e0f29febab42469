"""The report: one record, from which text, JSON and HTML are all rendered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} in {self.function}"
        return f"{place} > {self.code}" if self.code else place


def frames_from_rows(rows: Iterable[Sequence[Any]]) -> list[Frame]:
    """Frames from the probe's `[file, line, function, code]` rows, outermost first."""
    return [Frame(*row) for row in rows]


@dataclass
class Evidence:
    text: str
    source: str  # a file name, or what observed it: "probe", "nvml", "cgroup"
    line: int | None = None
    context: list[str] = field(default_factory=list)  # the log lines around it, itself included


@dataclass
class StackGroup:
    """Ranks whose stacks are equal."""

    ranks: list[int]
    label: str  # "stuck", "waiting in all_reduce #7", "DataLoader worker 2"
    frames: list[Frame]  # outermost first


@dataclass
class Verdict:
    """What ended an attempt."""

    cause: str
    ranks: list[int] = field(default_factory=list)  # global ranks at fault
    summary: str = ""
    confidence: str = "high"  # or "medium", "low"
    evidence: list[Evidence] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    frame: Frame | None = None  # the deepest frame in the user's own code
    sample: Json | None = None  # any of index, path, shard, key, worker
    hosts: list[str] = field(default_factory=list)  # where the ranks at fault ran
    notes: list[str] = field(default_factory=list)  # context, as opposed to advice
    stacks: list[StackGroup] = field(default_factory=list)
    details: Json = field(default_factory=dict)  # facts that recovery acts on, such as timeout_s

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Json) -> Verdict:
        verdict = cls(**_known(cls, data))
        verdict.evidence = [Evidence(**_known(Evidence, entry)) for entry in data.get("evidence", [])]
        verdict.frame = Frame(**data["frame"]) if data.get("frame") else None
        verdict.stacks = [
            StackGroup(group["ranks"], group["label"], [Frame(**frame) for frame in group["frames"]])
            for group in data.get("stacks", [])
        ]
        return verdict


@dataclass
class Finding:
    """Worth knowing; need not end the job."""

    kind: str
    ranks: list[int]
    summary: str
    advice: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: Json) -> Finding:
        return cls(**_known(cls, data))


@dataclass
class Attempt:
    verdict: Verdict
    action: str = "none"  # what came next: "restart", "requeue", "stop" or "none"
    resumed_from: str | None = None
    steps: int | None = None
    changes: Json = field(default_factory=dict)
    number: int = 1
    reason: str = ""  # what was done next, and why, in words
    started: float | None = None  # seconds since the epoch
    ended: float | None = None
    recovery: dict[str, float] = field(default_factory=dict)  # seconds by phase, from the fault before it

    def to_json(self) -> Json:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "verdict"}
        return {**self.verdict.to_json(), **own}

    @classmethod
    def from_json(cls, data: Json) -> Attempt:
        return cls(verdict=Verdict.from_json(data), **_known(cls, data))


@dataclass
class Report:
    outcome: str  # "succeeded", "failed", "stopped", "running" or "unknown"
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    skipped_samples: list[Json] = field(default_factory=list)
    useful_share: float | None = None  # of the run's time, spent on steps that were kept

    def to_json(self) -> Json:
        return {
            "schema": SCHEMA,
            "outcome": self.outcome,
            **self.verdict.to_json(),
            "findings": [asdict(finding) for finding in self.findings],
            "attempts": [attempt.to_json() for attempt in self.attempts],
            "skipped_samples": self.skipped_samples,
            "useful_share": self.useful_share,
        }

    @classmethod
    def from_json(cls, data: Json) -> Report:
        return cls(
            outcome=data["outcome"],
            verdict=Verdict.from_json(data),
            findings=[Finding.from_json(finding) for finding in data.get("findings", [])],
            attempts=[Attempt.from_json(attempt) for attempt in data.get("attempts", [])],
            skipped_samples=data.get("skipped_samples", []),
            useful_share=data.get("useful_share"),
        )


def _known(record: Any, data: Json) -> Json:
    """Leave out fields that a later release added."""
    return {key: value for key, value in data.items() if key in record.__dataclass_fields__}
