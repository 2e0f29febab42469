"""Signs of work in a process and its descendants, from /proc."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_BUSY_SHARE = 0.05  # of a core
_MAIN_BYTES = 512  # a second
_BACKGROUND_WRITTEN = 1024
_BACKGROUND_READ = 64 * 1024  # monitoring threads read /proc all the time
_FEW_SLEEPS = 5
# These poll or report on their own, whether or not the job does anything.
_BYSTANDERS = ("wandb", "gpu_stats", "nvidia-smi", "tensorboard")
_POLLING_THREADS = ("gloo", "pt_gloo", "pt_nccl", "pt_tcpstore", "NCCL", "cuda")


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    cpu: float  # seconds
    reaped_cpu: float  # of the children that it has waited for


def _read(path: str) -> str:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read(8192).decode(errors="replace")
    except OSError:
        return ""


def stat(task: int | str) -> Stat | None:
    name, _, rest = _read(f"{task}/stat").partition("(")[2].rpartition(")")
    fields = rest.split()
    if len(fields) < 15:
        return None
    own, reaped = int(fields[11]) + int(fields[12]), int(fields[13]) + int(fields[14])
    return Stat(name, fields[0], int(fields[1]), own / _TICKS, reaped / _TICKS)


def _io(task: int | str) -> tuple[int, int]:
    """Bytes read and written."""
    fields = _read(f"{task}/io").split()
    return (int(fields[1]), int(fields[3])) if len(fields) > 3 else (0, 0)


def _sleeps(task: str) -> int:
    fields = _read(f"{task}/status").partition("\nvoluntary_ctxt_switches:")[2].split()
    return int(fields[0]) if fields else 0


def _queued(task: str) -> float:
    """Seconds spent waiting for a core."""
    fields = _read(f"{task}/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0


def _list(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(f"/proc/{folder}") if name.isdecimal()]
    except OSError:
        return []


class Family:
    """Who is whose child. Not every kernel lists children, so each new process's parent is read once."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._read_at: float | None = None

    def descendants(self, pid: int, now: float) -> list[int]:
        if self._read_at != now:
            self._read_at = now
            self._refresh()
        found = list(self._children.get(pid, ()))
        for child in found:
            found += [grandchild for grandchild in self._children.get(child, ()) if grandchild not in found]
        return found

    def _refresh(self) -> None:
        parents = {}
        for pid in map(int, _list("")):
            if pid in self._parents:
                parents[pid] = self._parents[pid]
            elif (found := stat(pid)) is not None:
                parents[pid] = found.parent
        self._parents, self._children = parents, defaultdict(list)
        for pid, parent in parents.items():
            self._children[parent].append(pid)


@dataclass
class _Reading:
    at: float
    main_cpu: float
    main_queued: float
    main_io: int
    cpu: float
    read: int
    written: int
    children: dict[int, tuple[float, int, int]] | None = None
    runnable: dict[str, int] | None = None  # threads that want a core, and how often each has slept


class Meter:
    """Compares a process with how it was at the last call."""

    def __init__(self, pid: int, family: Family) -> None:
        self._pid = pid
        self._family = family
        self._last: _Reading | None = None
        self._stirred = False

    def forget(self) -> None:
        self._last, self._stirred = None, False

    def sign_of_work(self, now: float, probe_thread: int | None, spinning: bool) -> str:
        """What shows that the process worked since the last call, or "". While `spinning`, its own CPU does not."""
        before, reading = self._last, self._take(now, probe_thread)
        self._last = reading
        if before is None or reading is None or now <= before.at:
            return ""
        seconds = now - before.at
        main_cpu = reading.main_cpu - before.main_cpu
        if not spinning and main_cpu >= _BUSY_SHARE * seconds:
            return "using CPU"
        if not spinning and main_cpu + reading.main_queued - before.main_queued >= 0.6 * seconds:
            return "waiting for a free core"
        if reading.main_io - before.main_io >= _MAIN_BYTES * seconds:
            return "reading or writing"
        # Loggers and monitors stir now and then; work in the background keeps on.
        sign = self._background(before, reading, seconds, probe_thread, spinning)
        stirred, self._stirred = self._stirred, bool(sign)
        return sign if stirred else ""

    def _take(self, now: float, probe_thread: int | None) -> _Reading | None:
        main_task, probe_task = f"{self._pid}/task/{self._pid}", f"{self._pid}/task/{probe_thread}"
        whole, main = stat(self._pid), stat(main_task)
        if whole is None or main is None:
            return None
        probe = stat(probe_task) if probe_thread else None
        (read, written), (probe_read, probe_written) = _io(self._pid), _io(probe_task)
        cpu = whole.cpu + whole.reaped_cpu - (probe.cpu if probe else 0)
        main_io = sum(_io(main_task))
        return _Reading(now, main.cpu, _queued(main_task), main_io, cpu, read - probe_read, written - probe_written)

    def _background(
        self, before: _Reading, reading: _Reading, seconds: float, probe_thread: int | None, spinning: bool
    ) -> str:
        def moves_data(read: int, written: int) -> bool:
            return read >= _BACKGROUND_READ * seconds or written >= _BACKGROUND_WRITTEN * seconds

        if not spinning and reading.cpu - before.cpu >= _BUSY_SHARE * seconds:
            return "using CPU"
        if moves_data(reading.read - before.read, reading.written - before.written):
            return "reading or writing"
        reading.children, reading.runnable = self._survey(reading.at, probe_thread, spinning)
        if before.children is None or before.runnable is None:
            return ""
        changes = [
            [new - old for new, old in zip(counters, before.children.get(pid, (0, 0, 0)))]
            for pid, counters in reading.children.items()
        ]
        cpu, read, written = (sum(change[column] for change in changes) for column in range(3))
        if cpu >= _BUSY_SHARE * seconds or moves_data(int(read), int(written)):
            return "a child process is busy"
        # On an overloaded machine a thread may get next to no time, but it never goes to sleep.
        for task, sleeps in reading.runnable.items():
            if task in before.runnable and sleeps - before.runnable[task] < _FEW_SLEEPS:
                return "waiting for a free core"
        return ""

    def _survey(
        self, now: float, probe_thread: int | None, spinning: bool
    ) -> tuple[dict[int, tuple[float, int, int]], dict[str, int]]:
        children, runnable = {}, {}
        for pid in self._family.descendants(self._pid, now):
            child = stat(pid)
            if child is not None and not child.name.startswith(_BYSTANDERS):
                children[pid] = (child.cpu + child.reaped_cpu, *_io(pid))
                if child.state == "R":
                    runnable[str(pid)] = _sleeps(str(pid))
        for thread in () if spinning else _list(f"{self._pid}/task"):
            task = f"{self._pid}/task/{thread}"
            found = stat(task) if int(thread) != probe_thread else None
            if found is not None and found.state == "R" and not found.name.startswith(_POLLING_THREADS):
                runnable[task] = _sleeps(task)
        return children, runnable
