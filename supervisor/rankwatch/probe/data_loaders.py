"""Describe each kind of DataLoader that the script iterates, and hold its workers to the tuned count."""

from __future__ import annotations

import os
import sys

from . import hooks, link, stacks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

_MOST_REMEMBERED = 64
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
_OTHER_CODE = (os.path.dirname(__file__) + "/", os.path.dirname(os.__file__) + "/", "<frozen")

_shapes: set[tuple[Any, ...]] = set()
# By the dataset's id, since Accelerate and Lightning build a loader of their own around the same dataset.
_built_at: dict[int, list[Any] | None] = {}


def watch(loader_class: Any) -> None:
    hooks.wrap(loader_class, "__init__", _noting_origin)
    hooks.wrap(loader_class, "_get_iterator", _capping_workers)


def _noting_origin(construct: Callable[..., None]) -> Callable[..., None]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            construct(self, *args, **kwargs)
        except BaseException as error:
            hooks.hide_own_frame(error)
            raise
        hooks.attempt(_note_origin, self, sys._getframe().f_back)

    return wrapper


def _note_origin(loader: Any, caller: FrameType | None) -> None:
    if id(loader.dataset) not in _built_at or (caller is not None and _is_users(caller)):
        if len(_built_at) >= _MOST_REMEMBERED:
            del _built_at[next(iter(_built_at))]
        _built_at[id(loader.dataset)] = _users_row(caller)


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(_OTHER_CODE) and not any(folder in file for folder in _LIBRARY_FOLDERS)


def _users_row(frame: FrameType | None) -> list[Any] | None:
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return stacks.rows([(frame, frame.f_lineno)])[0] if frame is not None else None


def _capping_workers(get_iterator: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Only the iterator sees the lower count. The loader stays as the script made it, so its other options
        # remain valid, also for the frameworks that copy them.
        overrides = hooks.attempt(_overrides, self) or {}
        own = {name: vars(self)[name] for name in overrides}
        vars(self).update(overrides)
        try:
            return get_iterator(self, *args, **kwargs)
        except BaseException as error:
            hooks.hide_own_frame(error)
            raise
        finally:
            vars(self).update(own)

    return wrapper


def _overrides(loader: Any) -> dict[str, int]:
    if state.role == "worker":
        return {}
    state.plain_loader_length = _plain_length(loader)
    shape = _shape(loader, state.plan.get("changes", {}).get("num_workers"))
    if tuple(shape.values()) not in _shapes and len(_shapes) < _MOST_REMEMBERED:
        _shapes.add(tuple(shape.values()))
        link.emit("loader", **shape, frame=_built_at.get(id(loader.dataset)) or _users_row(sys._getframe()))
    if shape["workers"] == shape["script_workers"]:
        return {}
    return {"num_workers": shape["workers"]} if shape["workers"] else {"num_workers": 0, "timeout": 0}


def _plain_length(loader: Any) -> int | None:
    """The number of batches, where torch's own classes choose them, and so begin at the first."""
    batches = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    parts = [loader, sampler] + [batches] * (batches is not None)
    plain = all(type(part).__module__.startswith("torch.utils.data") for part in parts)
    source = getattr(sampler, "data_source", None)
    # Asking a data set for its length runs the script's code, which the loader is about to do anyway.
    return len(loader) if plain and (source is not None or hasattr(sampler, "num_replicas")) else None


def _shape(loader: Any, cap: int | None) -> dict[str, Any]:
    data = sys.modules["torch.utils.data"]
    iterable = isinstance(loader.dataset, data.IterableDataset)
    stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    sharded = isinstance(loader.dataset, getattr(data, "MapDataPipe", ()))
    tunable = not (iterable or stateful or sharded) and {"num_workers", "timeout"} <= vars(loader).keys()
    asked = int(loader.num_workers)
    fewest = min(asked, 1 if _needs_a_worker(loader.worker_init_fn) else 0) if tunable else asked
    workers = asked if cap is None else max(fewest, min(asked, cap))
    return {
        "workers": workers,
        "script_workers": asked,
        "fewest_workers": fewest,
        "prefetch_factor": loader.prefetch_factor if workers else None,
        "persistent": bool(loader.persistent_workers and workers),
        "pin_memory": bool(loader.pin_memory),
        "iterable": iterable,
        "stateful": stateful,
        "tunable": tunable,
    }


def _needs_a_worker(initialise: Any) -> bool:
    """`worker_init_fn` runs only in workers, and may open what the dataset reads. One that only seeds can be missed."""
    if initialise is None:
        return False
    name = getattr(getattr(initialise, "func", initialise), "__name__", "")
    return "seed" not in name.lower() and name != "pl_worker_init_function"
