"""Tell the supervisor where this rank computes. Only Python attributes are read: CUDA is never called."""

from __future__ import annotations

import os
import sys

from . import hooks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    import weakref
    from types import ModuleType
    from typing import Any, Callable

_MOST_PARAMETERS = 4096

_optimizers: weakref.WeakValueDictionary[int, Any]
_devices: list[str] = []
_selection: dict[str, str | None] | None = None


def install() -> None:
    hooks.when_imported("torch.optim.optimizer", _remember_optimizers)
    state.on_first_step.append(_find_parameters)
    state.pulse_readers.append(_add_to_pulse)


def _remember_optimizers(module: ModuleType) -> None:
    global _optimizers
    import weakref

    _optimizers = weakref.WeakValueDictionary()

    def make_wrapper(add_param_group: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not state.steps:
                hooks.attempt(_optimizers.__setitem__, id(self), self)
            try:
                return add_param_group(self, *args, **kwargs)
            except BaseException as error:
                hooks.hide_own_frame(error)
                raise

        return wrapper

    hooks.wrap(module.Optimizer, "add_param_group", make_wrapper)


def _find_parameters() -> None:
    """Not before the first step: frameworks move a model after its optimizer is made."""
    global _devices
    groups = [group for optimizer in list(_optimizers.values()) for group in getattr(optimizer, "param_groups", ())]
    _devices = sorted({str(parameter.device) for group in groups for parameter in group["params"][:_MOST_PARAMETERS]})


def _add_to_pulse(pulse: dict[str, Any]) -> None:
    global _selection
    uses_cuda = bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
    selection = _selection or {
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "order": os.environ.get("CUDA_DEVICE_ORDER"),
    }
    if uses_cuda:
        _selection = selection  # CUDA reads the variables once
    pulse["device"] = {**selection, "uses_cuda": uses_cuda, "parameters": _devices}
