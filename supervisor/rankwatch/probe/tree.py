"""Find and end the processes below one, through /proc. The supervisor uses this too."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Container

_KILL_WAIT = 4.0


def stat_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat from the state onward, so field N of proc(5) has index N - 3. Empty once it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def program_of(pid: int) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return ""


def command_of(pid: int) -> list[str]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    except OSError:
        return []


def is_running(pid: int) -> bool:
    fields = stat_fields(pid)
    # A main thread shows as a zombie while the others still hold the process's files and GPU memory.
    return bool(fields) and (fields[0] not in b"ZX" or int(fields[17]) > 1)


def child_lister() -> Callable[[int], list[int]]:
    """A function that lists a process's children; for one look at the tree, since it may hold a snapshot."""
    if os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return _listed_children
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        fields = stat_fields(int(name)) if name.isdecimal() else []
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    return lambda pid: children.get(pid, [])


def _listed_children(pid: int) -> list[int]:
    found: list[int] = []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return found
    for thread in threads:
        try:
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found.extend(map(int, file.read().split()))
        except OSError:
            continue
    return found


def descendants(pid: int, without: Container[int] = ()) -> list[int]:
    """The running processes below `pid`, parents first, leaving out the trees of those in `without`."""
    children_of = child_lister()
    found = [pid]
    for parent in found:
        found.extend(child for child in children_of(parent) if child not in without)
    return [process for process in found[1:] if is_running(process)]


def send(pid: int, signal: int) -> None:
    try:
        os.kill(pid, signal)
    except OSError:
        return  # it has just ended, or has become another user's


def kill_descendants(pid: int) -> None:
    """Kill until none is left, or the kernel has had long enough to let them go."""
    deadline = time.monotonic() + _KILL_WAIT
    empty_looks = 0
    # Two looks, since a process that is being re-parented can slip past one.
    while empty_looks < 2:
        left = descendants(pid)
        empty_looks = 0 if left else empty_looks + 1
        if left and time.monotonic() > deadline:
            return
        for process in left:
            send(process, _signal.SIGKILL)
        time.sleep(0.002 if left else 0)
