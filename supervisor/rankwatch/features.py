"""The features of a supervised job, and calling them so that a fault in one costs only that one."""

from __future__ import annotations

import importlib
from typing import Any

from rankwatch.feature import Feature, Job
from rankwatch.model import Verdict

# Hooks run in this order: a verdict is refined before a plan is made from it, and reported last.
_FEATURES = (
    "rankwatch.watch.stalls:StallWatch",
    "rankwatch.watch.stragglers:StragglerWatch",
    "rankwatch.watch.gpus:GpuWatch",
    "rankwatch.watch.memory:MemoryWatch",
    "rankwatch.recover.samples:BadSamples",
    "rankwatch.recover.resume:Resume",
    "rankwatch.recover.timeouts:TimeoutTuning",
    "rankwatch.recover.workers:WorkerTuning",
    "rankwatch.recover.ports:PortTuning",
    "rankwatch.report.live:LiveStatus",
    "rankwatch.report.notify:Notifier",
)


class Features:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._active: list[Feature] = []
        self.loaded = False

    def load(self) -> None:
        """Put off until the job has been started, so that it does not wait for these imports."""
        self.loaded = True
        for name in _FEATURES:
            module, _, feature = name.partition(":")
            try:
                self._active.append(getattr(importlib.import_module(module), feature)(self._job))
            except ModuleNotFoundError:
                pass  # TEMPORARY
            except Exception as error:
                self._report_fault(feature, error)

    def call(self, hook: str, *args: Any) -> list[Any]:
        return [self._call_one(feature, hook, *args) for feature in list(self._active)]

    def refine(self, verdict: Verdict) -> Verdict:
        for feature in list(self._active):
            verdict = self._call_one(feature, "refine", verdict) or verdict
        return verdict

    def _call_one(self, feature: Feature, hook: str, *args: Any) -> Any:
        try:
            return getattr(feature, hook)(*args)
        except Exception as error:
            self._active.remove(feature)
            self._report_fault(type(feature).__name__, error)
            return None

    def _report_fault(self, name: str, error: Exception) -> None:
        import traceback

        self._job.emit("feature_error", feature=name, traceback=traceback.format_exc())
        self._job.say(f"{name} failed and is now off; the job goes on: {error!r}")
