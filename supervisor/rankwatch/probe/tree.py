"""Find and inspect the processes below one, through /proc. The supervisor uses this too."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Container

_PF_FORKNOEXEC = 0x40


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID; empty once the process is gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def _list(pid: int, folder: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{folder}")
    except OSError:
        return []


def stat_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat from the state onward, so field N of proc(5) has index N - 3. Empty once it is gone."""
    return read(pid, "stat").rpartition(b")")[2].split()


def _stat_number(pid: int, index: int) -> int:
    fields = stat_fields(pid)
    return int(fields[index]) if fields else 0


def parent_of(pid: int) -> int:
    return _stat_number(pid, 1)


def group_of(pid: int) -> int:
    return _stat_number(pid, 2)


def session_of(pid: int) -> int:
    return _stat_number(pid, 3)


def is_fork(pid: int) -> bool:
    """It still runs its parent's program."""
    return bool(_stat_number(pid, 6) & _PF_FORKNOEXEC)


def age_of(pid: int) -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - _stat_number(pid, 19) / os.sysconf("SC_CLK_TCK")


def program_of(pid: int) -> str:
    return os.path.basename(link(pid, "exe"))


def command_of(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in read(pid, "cmdline").split(b"\0")[:-1]]


def threads_of(pid: int) -> list[int]:
    return list(map(int, _list(pid, "task")))


def open_files(pid: int) -> list[str]:
    return [link(pid, f"fd/{number}") for number in _list(pid, "fd")]


def handles(pid: int, signal: int) -> bool:
    return is_in_mask(pid, b"SigCgt", signal)


def ignores(pid: int, signal: int) -> bool:
    return is_in_mask(pid, b"SigIgn", signal)


def is_in_mask(pid: int, name: bytes, signal: int) -> bool:
    mask = read(pid, "status").partition(b"\n" + name + b":")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (signal - 1) & 1)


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
    return [int(child) for thread in threads_of(pid) for child in read(pid, f"task/{thread}/children").split()]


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
