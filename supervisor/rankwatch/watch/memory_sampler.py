"""Sample one attempt's host memory on a thread of its own, within a fixed budget of CPU time."""

from __future__ import annotations

import shutil
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.model import Json
from rankwatch.watch.cgroups import MemoryScope
from rankwatch.watch.memory_shares import RankMeter

_INTERVAL, _LONGEST_INTERVAL = 2.0, 10.0
_CORE_SHARE = 0.0005  # for the counters, and as much again for exact readings
# New workers can fill memory within a second, and so can a job that is close to its limit.
_HURRIED_INTERVAL, _HURRIED_CORE_SHARE = 0.2, 0.05
_WORKERS_START_WITHIN = 3.0
# Exact readings draw on saved-up CPU seconds. Routine ones leave a reserve for when the counters miss something.
_MOST_CREDIT, _RESERVE = 1.0, 0.8
_CALIBRATION_INTERVAL = 60.0
_SMALLEST_DRIFT = 32 << 20


class Target(NamedTuple):
    pid: int
    workers: frozenset[int]


def shared_memory() -> tuple[int | None, int | None]:
    """The bytes used in /dev/shm, and its size."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None, None
    return (usage.used, usage.total) if usage.total else (None, None)


class MemorySampler:
    def __init__(self, scope: MemoryScope) -> None:
        # The main thread replaces these two, and takes the samples away.
        self.scope = scope
        self.targets: Mapping[int, Target] = {}
        self.samples: deque[Json] = deque(maxlen=64)
        self.error: Exception | None = None
        self._meters: dict[int, RankMeter] = {}
        self._workers_starting_until = 0.0
        self._credit, self._credited_at = _MOST_CREDIT, time.monotonic()
        self._unexplained: int | None = None
        self._patience = 1
        self._wake = threading.Event()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="memory", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def expect_workers(self) -> None:
        """A loader is starting its workers: sample often for a moment."""
        self._workers_starting_until = time.monotonic() + _WORKERS_START_WITHIN
        self._wake.set()

    def _run(self) -> None:
        before = None
        try:
            while not self._stopped:
                began, credit = time.thread_time(), self._earn(time.monotonic())
                sample = self.sample(time.monotonic())
                self.samples.append(sample)
                cost = time.thread_time() - began - (credit - self._credit)
                self._wake.wait(self._pause(sample, before, cost))
                self._wake.clear()
                before = sample
        except Exception as error:
            self.error = error

    def _pause(self, sample: Json, before: Json | None, cost: float) -> float:
        hurried = sample["sampled_at"] < self._workers_starting_until
        if before is not None:
            rate = (before["available"] - sample["available"]) / (sample["sampled_at"] - before["sampled_at"])
            hurried = hurried or sample["available"] < rate * 3 * _INTERVAL
        if hurried:
            return min(_INTERVAL, max(_HURRIED_INTERVAL, cost / _HURRIED_CORE_SHARE))
        return min(_LONGEST_INTERVAL, max(_INTERVAL, cost / _CORE_SHARE))

    def _earn(self, now: float) -> float:
        self._credit = min(_MOST_CREDIT, self._credit + (now - self._credited_at) * _CORE_SHARE)
        self._credited_at = now
        return self._credit

    def sample(self, now: float) -> Json:
        targets = self.targets
        self._meters = {pid: self._meters.get(pid) or RankMeter(pid) for pid, _ in targets.values()}
        workers = dict(targets.values())

        def measure() -> dict[int, Json]:
            shares = {rank: self._meters[pid].measure(workers[pid]) for rank, (pid, _) in targets.items()}
            return {rank: share for rank, share in shares.items() if share is not None}

        status, ranks = self.scope.status(), measure()
        drift = self._drift(status.used, ranks)
        if self._calibrate(workers, now, urgent=drift > 0):
            estimate, ranks = _total(ranks), measure()
            if drift:
                # If it was someone else's memory that grew, look half as often from now on.
                self._patience = 1 if _total(ranks) - estimate > drift / 2 else min(2 * self._patience, 1024)
            self._unexplained = status.used - _total(ranks)
        shm_used, shm_size = shared_memory()
        return {**vars(status), "shm_used": shm_used, "shm_size": shm_size, "ranks": ranks, "sampled_at": now}

    def _drift(self, used: int, ranks: dict[int, Json]) -> int:
        """Growth that resident sizes do not show, such as workers copying the pages that they shared."""
        unexplained = used - _total(ranks)
        self._unexplained = unexplained if self._unexplained is None else min(self._unexplained, unexplained)
        drift = unexplained - self._unexplained
        return drift if drift > self._patience * max(_SMALLEST_DRIFT, _total(ranks) // 20) else 0

    def _calibrate(self, workers: dict[int, frozenset[int]], now: float, urgent: bool) -> bool:
        done = False
        for meter in sorted(self._meters.values(), key=lambda meter: meter.calibrated_at or 0.0):
            due = not meter.knows(workers[meter.pid]) or now - (meter.calibrated_at or 0.0) > _CALIBRATION_INTERVAL
            if (urgent and self._credit > 0) or (due and self._credit > _RESERVE):
                began = time.thread_time()
                meter.calibrate(workers[meter.pid], now)
                self._credit -= time.thread_time() - began
                done = True
        return done


def _total(ranks: dict[int, Json]) -> int:
    return sum(share["own"] + share["workers"] for share in ranks.values())
