"""Count optimizer steps."""

from __future__ import annotations

import sys

from . import hooks, link, rank, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


def install() -> None:
    hooks.when_imported("torch.optim.optimizer", _watch_optimizers)
    hooks.when_imported("torch._dynamo", _notice_compilation)


def _watch_optimizers(module: ModuleType) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_post_hook(_count_step)
    else:
        hooks.wrap(module.Optimizer, "_hook_for_profile", _wrap_step_of_each_class)


def _never_compiling() -> bool:
    return False


_is_compiling = _never_compiling


def _notice_compilation(dynamo: ModuleType) -> None:
    global _is_compiling
    compiler = getattr(sys.modules["torch"], "compiler", None)
    _is_compiling = getattr(compiler, "is_dynamo_compiling", None) or getattr(dynamo, "is_compiling", _never_compiling)


def _count_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # torch.compile would guard on the counter's value and compile the step anew each time.
    if _is_compiling():
        return
    if not state.steps:
        hooks.attempt(_first_step)
        state.steps = 1
        link.emit("first_step")
    else:
        state.steps += 1
    if state.on_step is not None:
        hooks.attempt(state.on_step, optimizer)
    if state.after_step is not None:
        hooks.attempt(state.after_step)


def _first_step() -> None:
    rank.become_rank()
    for action in state.on_first_step:
        hooks.attempt(action)


def _wrap_step_of_each_class(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """torch 1.13 has no step hooks."""

    def counted(step: Callable[..., Any]) -> Callable[..., Any]:
        def counting_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(optimizer, *args, **kwargs)
            _count_step(optimizer, args, kwargs)
            return result

        return counting_step

    def hook_for_profile(optimizer: Any) -> None:
        known = getattr(type(optimizer).step, "hooked", False)
        original(optimizer)
        if not known:
            hooks.wrap(type(optimizer), "step", counted)

    return hook_for_profile
