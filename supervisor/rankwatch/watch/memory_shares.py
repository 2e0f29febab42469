"""One rank's share of host memory and its workers', with shared pages counted once and page cache left out.

A process's resident size is a counter, but it includes the pages that it shares. The exact share takes a walk of its
page tables, seconds for 100 GB. So the exact share is read now and then, and the counter tracks it in between.

The counter misses one thing: a worker writing to a page that it shared gets a copy, and is no larger for it. That shows
only as drift, a rise in the memory used that no counter explains. Each exact reading tells how much of the drift was
this rank's workers, and they are charged the same part of it until the next.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from rankwatch.model import Json
from rankwatch.probe import tree

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
_RESIDENT_WITH_FILES = re.compile(rb"^VmRSS:\s+(\d+)", re.MULTILINE)  # all that kernels before 4.5 tell
_EXACT_FIELDS = (b"Pss", b"Pss_Anon", b"Pss_Shmem", b"SwapPss", b"Anonymous", b"Private_Dirty")
_LEAST_TELLING_DRIFT = 16 << 20


class _Exact(NamedTuple):
    share: int  # each page divided among the processes that map it
    private: int  # what ending the process would free
    resident: int


class RankMeter:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.calibrated_at: float | None = None
        self.drift = 0  # since the last exact reading
        self._part_of_drift = 0.0
        self._correction = 0  # what to add to the rank's resident size
        self._shared: dict[int, int] = {}  # how much of each worker's resident size is not its own
        self._usually_shared: int | None = None

    def knows(self, workers: Collection[int]) -> bool:
        return self.calibrated_at is not None and all(pid in self._shared for pid in workers)

    @property
    def copied(self) -> int:
        """What its workers are thought to have copied since the last exact reading."""
        return int(self._part_of_drift * self.drift)

    def measure(self, workers: Collection[int]) -> Json | None:
        """`own` includes the rank's other children, and the pages that its workers share. None once it has ended."""
        resident = resident_size(self.pid)
        if resident is None:
            return None
        usual = resident if self._usually_shared is None else self._usually_shared  # a fork shares all at first
        sizes = [max(0, size - self._shared.get(pid, usual)) for pid in workers if (size := resident_size(pid))]
        return {
            "own": max(0, resident + self._correction),
            "workers": sum(sizes),
            "worker_count": len(sizes),
            "largest_worker": max(sizes, default=0),
        }

    def calibrate(self, workers: Collection[int], now: float) -> None:
        exact = {pid: reading for pid in {self.pid, *workers, *tree.descendants(self.pid)} if (reading := _exact(pid))}
        measured = {pid: exact[pid] for pid in workers if pid in exact}
        shared = {pid: reading.resident - reading.private for pid, reading in measured.items()}
        if shared.keys() != self._shared.keys():
            self._part_of_drift = 0.0
        elif self.drift >= _LEAST_TELLING_DRIFT:
            copied = sum(self._shared.values()) - sum(shared.values())
            self._part_of_drift = min(1.0, max(0.0, copied / self.drift))
        self._shared, self.drift, self.calibrated_at = shared, 0, now
        if self._shared:
            self._usually_shared = sum(self._shared.values()) // len(self._shared)
        # Shares only add up if the same processes were there from the first reading to the last.
        if self.pid in exact and all(resident_size(pid) is not None for pid in exact):
            total = sum(reading.share for reading in exact.values())
            private = sum(reading.private for reading in measured.values())
            self._correction = total - private - exact[self.pid].resident


def resident_size(pid: int) -> int | None:
    """psutil's figures do not tell mapped files, which the kernel can drop, from shared memory, which it cannot."""
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            status = file.read(8192)
    except OSError:
        return None
    sizes = (_RESIDENT if b"RssAnon" in status else _RESIDENT_WITH_FILES).findall(status)
    return sum(map(int, sizes)) * 1024 if sizes else None


def _exact(pid: int) -> _Exact | None:
    totals = _add_up(f"/proc/{pid}/smaps_rollup") or _add_up(f"/proc/{pid}/smaps")
    resident = resident_size(pid)
    if b"Pss" not in totals or resident is None:
        return None
    if b"Pss_Anon" in totals:
        share = totals[b"Pss_Anon"] + totals.get(b"Pss_Shmem", 0)
    else:
        share = min(totals[b"Pss"], totals.get(b"Anonymous", totals[b"Pss"]))
    swapped = totals.get(b"SwapPss", 0)
    return _Exact(share + swapped, min(share, totals.get(b"Private_Dirty", 0)) + swapped, resident)


def _add_up(path: str) -> dict[bytes, int]:
    totals: dict[bytes, int] = {}
    try:
        with open(path, "rb") as file:
            for line in file:
                name, _, value = line.partition(b":")
                if name in _EXACT_FIELDS:
                    totals[name] = totals.get(name, 0) + int(value.split()[0]) * 1024
    except OSError:
        return {}
    return totals
