"""Follow the trainings that a script runs, and check that a resumed one goes on where it had been."""

from __future__ import annotations

import sys
import weakref

from . import hooks, link, loads, loops, stacks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

_MOST_PARAMETERS = 4096
_MOST_KEYS = 64
_COUNTERS = ("epoch", "global_step", "step")
# Keys by which a checkpoint says which training it is of.
_LABELS = ("fold", "stage", "phase", "trial", "task", "round")
_STEPS_OF_A_LOADER = 10  # some take a dummy step for each optimizer, to create the state that they then fill

# Trainings are numbered from 0. A new one has a new model, or a new optimizer and an epoch count that starts again.
_current = 0
_latest = 0
_began_at = 0  # the step at which the latest did
_of_optimizer: dict[int, int] = {}  # by id
_parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # of every model so far, by id
_of_parameter: dict[int, int] = {}
_saved: tuple[list[int], int, int] | None = None  # the last checkpoint's counters, and the optimizers and steps by then
_checked = False


def install() -> None:
    hooks.when_imported("torch.optim.optimizer", _watch_optimizers)


def _watch_optimizers(module: ModuleType) -> None:
    def make_wrapper(construct: Callable[..., None]) -> Callable[..., None]:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            try:
                construct(self, *args, **kwargs)
            except BaseException as error:
                hooks.hide_own_frame(error)
                raise
            hooks.attempt(_on_optimizer, self)

        return wrapper

    hooks.wrap(module.Optimizer, "__init__", make_wrapper)


def _on_optimizer(optimizer: Any) -> None:
    global _latest, _began_at
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]][:_MOST_PARAMETERS]
    known = [_of_parameter[id(parameter)] for parameter in parameters if id(parameter) in _parameters]
    if not known and state.steps > _began_at:
        _latest, _began_at = _latest + 1, state.steps
    training = min(known, default=_latest)
    for table, keys in ((_of_parameter, map(id, parameters)), (_of_optimizer, [id(optimizer)])):
        table.update(dict.fromkeys(keys, training))
    for stale in _of_parameter.keys() - {*_parameters, *map(id, parameters)} if state.steps else ():
        del _of_parameter[stale]
    _parameters.update({id(parameter): parameter for parameter in parameters})
    state.optimizers += 1
    if state.optimizers == 1:
        link.emit("optimizer_sample")
    state.on_step = _on_step


def _on_step(optimizer: Any) -> None:
    """Runs on the first steps and, in a script with several models, on all."""
    global _current
    training = _of_optimizer.get(id(optimizer), _current)
    if state.steps == 1 or training != _current:
        if training < _current:  # the earlier one goes on, so what came between was its helper: a probe, a critic
            for table in (_of_optimizer, _of_parameter):
                table.update({key: training for key, number in table.items() if number > training})
        _current = training
        place = where()
        state.training_functions.update((row[0], row[2]) for row in place["stack"])
        link.emit("training_sample", training=training, **place)
    if not _checked:
        _check_resume()
    elif not _latest:
        state.on_step = None


def note_saved(saved: dict[Any, Any]) -> None:
    """Seeds may reuse one model, but then the counters in their checkpoints start again."""
    global _saved, _current, _latest
    counters = [saved[key] for key in _COUNTERS if type(saved.get(key)) is int]
    if not counters or (_saved is not None and _saved[2] == state.steps):
        return
    if (
        _saved is not None
        and len(counters) == len(_saved[0])
        and counters <= _saved[0]
        and state.optimizers > _saved[1]
    ):
        _current = _latest = _latest + 1
        for table in (_of_optimizer, _of_parameter):
            table.update(dict.fromkeys(table, _current))
    _saved = (counters, state.optimizers, state.steps)
    labels = [key for key in list(saved)[:_MOST_KEYS] if isinstance(key, str) and key.startswith(_LABELS)]
    if labels or _latest:
        link.emit("training_sample", training=_current, labels=labels)


def where() -> dict[str, Any]:
    """The calling thread's stack, its position in the script's loops, and how far into which loader it is.

    The position is rank 0's alone, since each rank's loops may count in their own way.
    """
    frame = sys._getframe()
    place: dict[str, Any] = {"stack": stacks.stack_of(frame, with_code=False)}
    if not state.rank:
        place["position"] = {"loops": loops.position_of(frame), "loader": [state.plain_loader_length, state.batches]}
    return place


def _check_resume() -> None:
    global _checked
    check = state.plan.get("resume", {}).get("check")
    if not check or state.rank or state.steps > _STEPS_OF_A_LOADER:
        _checked = True
        return
    now = where()["position"]
    if [loop for loop, _ in now["loops"]] != [loop for loop, _ in check["opening"]["loops"]]:
        return
    _checked = True
    if not (loads.has_loaded(check["after_loading"]) if "after_loading" in check else loads.was_read()):
        return  # a script that ignores its checkpoint is stopped for that
    how = departure(now, check)
    if how == "other" or (how and check["stops"]):
        loads.stop("inexact", how=how)
    elif how:
        link.emit("resume_inexact", how=how)


def departure(now: dict[str, Any], check: dict[str, Any]) -> str | None:
    """How the position of a restart's first step departs from that of the step which had followed the checkpoint.

    "other" training, "skips" or "repeats" part of an epoch, or begins "afresh". `check` has the position of a fresh
    start's first step (`opening`), and the counters that the outermost loops should have (`counters`).
    """
    counters, opening = ([counter for _, counter in position["loops"]] for position in (now, check["opening"]))
    for depth, (actual, expected) in enumerate(zip(counters[:-1], check.get("counters", ()))):
        if None not in (actual, expected) and actual != expected:
            return "other" if depth < len(counters) - 2 else "skips" if actual > expected else "repeats"
    if check.get("mid_epoch"):
        same_counter = counters[-1] is not None and counters[-1] == opening[-1]
        same_batch = counters[-1] is None and now["loader"][0] and now["loader"] == check["opening"]["loader"]
        return "repeats" if same_counter or same_batch else None
    counts_epochs = bool(counters) and None not in (counters[:-1] or counters)
    return "afresh" if check.get("afresh") and counts_epochs and counters == opening else None
