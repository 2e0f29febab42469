"""Add to an error what the process had open, and how full /dev/shm was: a moment later both are freed."""

from __future__ import annotations

import os
import stat
import sys

from . import crashes, hooks, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Iterable

_MOST_DESCRIPTORS = 1 << 17
_MOST_CHARACTERS = 20_000

_lost_a_batch = False


def install() -> None:
    crashes.describers.append(_describe)
    hooks.when_imported("multiprocessing.queues", _watch_sending)


def _watch_sending(queues: ModuleType) -> None:
    """A queue sends on a thread of its own, which prints an error and drops the item."""
    print_error = queues.Queue._on_queue_feeder_error

    def on_error(error: BaseException, item: Any) -> None:
        hooks.attempt(_report_lost_batch, error, item)
        print_error(error, item)

    queues.Queue._on_queue_feeder_error = staticmethod(on_error)


def _report_lost_batch(error: BaseException, item: Any) -> None:
    global _lost_a_batch
    is_batch = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], int)
    if state.role == "worker" and is_batch and not _lost_a_batch:
        import traceback

        _lost_a_batch = True
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        fields = {"text": "".join(lines)[-_MOST_CHARACTERS:]}
        _describe(error, fields)
        link.emit("batch_lost", **fields)


def _describe(error: BaseException, fields: dict[str, Any]) -> None:
    # Nothing here may need a free descriptor, which rules out importing `resource` as well.
    limit = os.sysconf("SC_OPEN_MAX")
    usage: dict[str, Any] = {"file_limit": limit, "open_files": _count_by_kind(_own_descriptors(limit))}
    usage["of_worker"] = state.role == "worker"
    fields["usage"] = usage
    try:
        shm = os.statvfs("/dev/shm")
    except OSError:
        return
    usage["shm_size"] = shm.f_blocks * shm.f_frsize
    usage["shm_used"] = (shm.f_blocks - shm.f_bfree) * shm.f_frsize
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    held = [_segments(pid) for pid in ([os.getpid()] if usage["of_worker"] else [c.pid for c in list(children)])]
    usage["shm_most_in_one_worker"] = max(map(sum, held), default=0)
    usage["shm_largest_tensor"] = max((size for sizes in [*held, _segments(os.getpid())] for size in sizes), default=0)


def _own_descriptors(limit: int) -> Iterable[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")[:_MOST_DESCRIPTORS]]
    except OSError:
        return range(min(limit, _MOST_DESCRIPTORS))


def _count_by_kind(descriptors: Iterable[int]) -> dict[str, int]:
    counts = {"tensors": 0, "pipes": 0, "sockets": 0, "files": 0}
    for descriptor in descriptors:
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:
            continue
        if stat.S_ISFIFO(mode):
            counts["pipes"] += 1
        elif stat.S_ISSOCK(mode):
            counts["sockets"] += 1
        else:
            counts["tensors" if _is_tensor(f"/proc/self/fd/{descriptor}") else "files"] += 1
    return counts


def _segments(pid: int) -> list[int]:
    """The sizes of the shared tensors that a process holds open."""
    sizes = {}
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return []
    for name in names:
        path = f"/proc/{pid}/fd/{name}"
        try:
            if _is_tensor(path):
                found = os.stat(path)
                sizes[found.st_ino] = found.st_size
        except OSError:
            continue
    return list(sizes.values())


def _is_tensor(link: str) -> bool:
    try:
        return os.readlink(link).startswith("/dev/shm/torch_")
    except OSError:
        return False
