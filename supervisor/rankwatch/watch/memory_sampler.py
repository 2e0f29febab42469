"""Sample one attempt's host memory on a thread of its own, within a fixed budget of CPU time."""

from __future__ import annotations

import os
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
# Exact readings draw on saved-up CPU seconds. Routine ones leave a reserve for when the counters miss something,
# and only a job that is short of memory may overdraw.
_MOST_CREDIT, _RESERVE, _OVERDRAFT = 0.2, 0.1, 2.0
_CALIBRATION_INTERVAL = 60.0
_SMALLEST_DRIFT, _MOST_PATIENCE = 24 << 20, 16


class Target(NamedTuple):
    pid: int
    workers: frozenset[int]


def shared_memory() -> tuple[int | None, int | None]:
    """The bytes used in /dev/shm, and its size."""
    try:
        usage = os.statvfs("/dev/shm")
    except OSError:
        return None, None
    total = usage.f_blocks * usage.f_frsize
    return (total - usage.f_bfree * usage.f_frsize, total) if total else (None, None)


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
        targets, status = self.targets, self.scope.status()
        self._meters = {pid: self._meters.get(pid) or RankMeter(pid) for pid, _ in targets.values()}
        ranks = self._measure(targets)
        unexplained = status.used - _total(ranks)
        for pid, workers in targets.values():
            meter = self._meters[pid]
            same_workers = workers and self._unexplained is not None and meter.knows(workers)
            meter.drift = max(0, meter.drift + unexplained - (self._unexplained or 0)) if same_workers else 0
        noticeable = max(_SMALLEST_DRIFT, _total(ranks) // 20)
        if self._calibrate(targets, now, noticeable, tight=status.available < status.limit / 4):
            ranks = self._measure(targets)
        self._unexplained = status.used - _total(ranks)
        for rank, share in ranks.items():
            if share["worker_count"]:
                copied = self._meters[targets[rank].pid].copied
                share["workers"] += copied
                share["largest_worker"] += copied // share["worker_count"]
        shm_used, shm_size = shared_memory()
        return {**vars(status), "shm_used": shm_used, "shm_size": shm_size, "ranks": ranks, "sampled_at": now}

    def _measure(self, targets: Mapping[int, Target]) -> dict[int, Json]:
        shares = {rank: self._meters[pid].measure(workers) for rank, (pid, workers) in targets.items()}
        return {rank: share for rank, share in shares.items() if share is not None}

    def _calibrate(self, targets: Mapping[int, Target], now: float, noticeable: int, tight: bool) -> bool:
        """Read the exact shares that are due, the oldest first, as far as the credit goes. Whether any was."""
        done = drifted = False
        for pid, workers in sorted(targets.values(), key=lambda target: self._meters[target.pid].calibrated_at or 0.0):
            meter = self._meters[pid]
            urgent = meter.drift > self._patience * noticeable
            due = not meter.knows(workers) or now - (meter.calibrated_at or 0.0) > _CALIBRATION_INTERVAL
            floor = -_OVERDRAFT if tight and (urgent or not meter.knows(workers)) else 0.0 if urgent else _RESERVE
            if (urgent or due) and self._credit > floor:
                began = time.thread_time()
                meter.calibrate(workers, now)
                self._credit -= time.thread_time() - began
                done, drifted = True, drifted or urgent
        if drifted:  # each reading makes the estimate better, so the next can wait longer
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        return done


def _total(ranks: dict[int, Json]) -> int:
    return sum(share["own"] + share["workers"] for share in ranks.values())
