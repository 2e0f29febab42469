"""The features of a supervised job, and calling them so that a fault in one costs only that one."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from rankwatch.feature import F, Feature, Job
from rankwatch.model import Verdict

RESUME = "rankwatch.recover.resume:Resume"
# With one of these off, nothing would keep a restart from doing harm.
GUARDS = (RESUME, "rankwatch.recover.files:Files", "rankwatch.recover.reruns:Reruns")
# Hooks run in this order: a verdict is refined before a plan is made from it, and reported last.
OF_A_NODE = (
    "rankwatch.watch.stalls:StallWatch",
    "rankwatch.watch.stragglers:StragglerWatch",
    "rankwatch.recover.samples:BadSamples",
    "rankwatch.watch.gpus:GpuWatch",
    "rankwatch.watch.memory:MemoryWatch",
    "rankwatch.recover.space:DiskSpace",
    RESUME,
    "rankwatch.recover.timeouts:TimeoutTuning",
    "rankwatch.recover.workers:WorkerTuning",
    "rankwatch.recover.ports:PortTuning",
    *GUARDS[1:],
    "rankwatch.launch.spares:Spares",
)
TEAM = "rankwatch.cluster.team:Team"
SCHEDULER = "rankwatch.cluster.scheduler:Scheduler"
OF_A_CLUSTER = ("rankwatch.cluster.slurm_checks:AllocationCheck", TEAM, SCHEDULER)
REPORTERS = ("rankwatch.report.live:LiveStatus", "rankwatch.report.notify:Notifier")
_ORDER = (*OF_A_NODE, *OF_A_CLUSTER, *REPORTERS)
_CLEAN_UP = ("finished", "close")


class Features:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._tried: set[str] = set()
        self._active: dict[str, Feature] = {}
        self._off: dict[str, Feature] = {}  # which still get their clean-up

    def load(self, *names: str) -> None:
        for name in names:
            if name in self._tried:
                continue
            self._tried.add(name)
            module, _, feature = name.partition(":")
            try:
                self._active[name] = getattr(importlib.import_module(module), feature)(self._job)
            except Exception as error:
                self._report_fault(feature, error)
        self._active = {name: self._active[name] for name in _ORDER if name in self._active}

    def is_on(self, name: str) -> bool:
        return name in self._active

    def has_failed(self, name: str) -> bool:
        return name in self._tried and name not in self._active

    def turn_off(self) -> None:
        for name in list(self._active):
            self._turn_off(name)

    def _turn_off(self, name: str) -> None:
        feature = self._active.pop(name, None)
        # A guard would miss what is still to be written, and in the end put older files back over it.
        if feature is not None and not (name in GUARDS and self._job.attempt.live_ranks):
            self._off[name] = feature

    def get(self, kind: type[F]) -> F | None:
        return next((feature for feature in self._active.values() if isinstance(feature, kind)), None)

    def call(self, hook: str, *args: Any) -> list[Any]:
        if hook not in _CLEAN_UP:
            return [self._call_one(name, hook, *args) for name in list(self._active)]
        for name in _ORDER:
            if name in self._off:
                with contextlib.suppress(Exception):  # its fault has been reported
                    getattr(self._off[name], hook)(*args)
            else:
                self._call_one(name, hook, *args)
        return []

    def pass_through(self, hook: str, verdict: Verdict) -> Verdict:
        for name in list(self._active):
            verdict = self._call_one(name, hook, verdict) or verdict
        return verdict

    def _call_one(self, name: str, hook: str, *args: Any) -> Any:
        try:
            return getattr(self._active[name], hook)(*args) if name in self._active else None
        except Exception as error:
            self._turn_off(name)
            self._report_fault(name.partition(":")[2], error)
            return None

    def _report_fault(self, name: str, error: Exception) -> None:
        import traceback

        self._job.emit("feature_error", feature=name, traceback=traceback.format_exc())
        self._job.say(f"{name} failed and is now off; the job goes on: {error!r}")
