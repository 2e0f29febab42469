"""DataLoaders: batches as progress, the time spent waiting for them, and their workers."""

from __future__ import annotations

import _thread
import faulthandler
import os
import sys
import threading
import time

from . import data_fetch, data_loaders, hooks, link, rank, stacks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

_main_thread = threading.main_thread().ident
# Seconds waited in finished calls; then, during a call, when it began and the iterator's attributes. One tuple, so
# that the probe's thread reads a consistent set. It must not hold the iterator, whose `__del__` joins the workers.
_wait: tuple[float, float | None, dict[str, Any] | None] = (0.0, None, None)
_worker_pids: dict[int, tuple[int, ...]] = {}


def install() -> None:
    hooks.when_imported("torch.utils.data.dataloader", _watch_torch)
    hooks.when_imported("torch.utils.data._utils.signal_handling", _watch_workers)
    hooks.when_imported("torchdata.stateful_dataloader.stateful_dataloader", _watch_torchdata)
    data_fetch.install()
    state.pulse_readers.append(_add_to_pulse)
    os.register_at_fork(after_in_child=_forget_in_child)


def _watch_torch(module: ModuleType) -> None:
    for iterator in (module._SingleProcessDataLoaderIter, module._MultiProcessingDataLoaderIter):
        hooks.wrap(iterator, "_next_data", _counting)
    data_loaders.watch(module.DataLoader)


def _watch_torchdata(module: ModuleType) -> None:
    for iterator in (module._StatefulSingleProcessDataLoaderIter, module._StatefulMultiProcessingDataLoaderIter):
        hooks.wrap(iterator, "_next_data", _counting)
    data_loaders.watch(module.StatefulDataLoader)


def _counting(next_data: Callable[[Any], Any]) -> Callable[[Any], Any]:
    clock, this_thread = time.monotonic, _thread.get_ident

    def wrapper(self: Any) -> Any:
        global _wait
        timed = _wait[1] is None and this_thread() == _main_thread  # a dataset may iterate a loader of its own
        if timed:
            began = clock()
            _wait = (_wait[0], began, self.__dict__)
        try:
            batch = next_data(self)
        except StopIteration:
            raise
        except BaseException as error:
            hooks.attempt(data_fetch.reached_script, error)
            hooks.hide_own_frame(error)
            raise
        finally:
            if timed:
                _wait = (_wait[0] + clock() - began, None, None)
        state.batches += 1
        return batch

    return wrapper


def _add_to_pulse(pulse: dict[str, Any]) -> None:
    waited, began, iterator = _wait
    waiting = None if began is None else time.monotonic() - began
    pulse["data"] = {
        "waiting": waiting,
        "waited": waited + (waiting or 0.0),
        "workers": [pid for pids in list(_worker_pids.values()) for pid in pids],
        "waiting_for": _awaited_worker(iterator) if iterator is not None else None,
    }


def _awaited_worker(iterator: dict[str, Any]) -> int | None:
    """The worker that owes the next batch in order."""
    try:
        pid: int = iterator["_workers"][iterator["_task_info"][iterator["_rcvd_idx"]][0]].pid
    except (LookupError, ValueError):  # no workers, or the batch has just come
        return None
    return pid


def _watch_workers(module: ModuleType) -> None:
    """torch's loader and torchdata's both register their workers here, and each worker begins here."""
    known = _worker_pids  # bound now: an iterator may be collected while the interpreter clears our globals

    def registering(register: Callable[..., None]) -> Callable[..., None]:
        def wrapper(iterator_id: int, pids: tuple[int, ...]) -> None:
            register(iterator_id, pids)
            known[iterator_id] = pids

        return wrapper

    def removing(remove: Callable[..., None]) -> Callable[..., None]:
        def wrapper(iterator_id: int) -> None:
            known.pop(iterator_id, None)
            remove(iterator_id)

        return wrapper

    def starting(set_handlers: Callable[[], None]) -> Callable[[], None]:
        def wrapper() -> None:
            # torch's handlers replace faulthandler's. Enabled afresh after them, it dumps and then calls them.
            faulthandler.disable()
            set_handlers()
            hooks.attempt(_become_worker, sys._getframe(1).f_locals.get("worker_id"))

        return wrapper

    hooks.wrap(module, "_set_worker_pids", registering)
    hooks.wrap(module, "_remove_worker_pids", removing)
    hooks.wrap(module, "_set_worker_signal_handlers", starting)


def _become_worker(number: int | None) -> None:
    import multiprocessing

    owner = multiprocessing.parent_process()  # under forkserver, not the parent that the kernel knows
    if owner is None:
        return
    state.role = "worker"
    if state.rank is None:
        state.rank = rank.rank_from_environment()
    link.emit("worker_sample", worker=number, owner=owner.pid)
    stacks.start_thread()


def _forget_in_child() -> None:
    global _main_thread, _wait
    _main_thread, _wait = _thread.get_ident(), (0.0, None, None)
    _worker_pids.clear()
