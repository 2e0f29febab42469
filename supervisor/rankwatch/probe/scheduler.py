"""Under SLURM: survive the warning signal without a handler, and keep submitit from reporting a failure too soon."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import hooks, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

# The signals that a process above this one ignored on our account, and not on the user's.
_SHIELDED = "_RANKWATCH_SHIELDED"


def install() -> None:
    _shield()
    if os.path.isdir(state.directory):
        hooks.when_imported("submitit.core.utils", _hold_back_errors)


def _shield() -> None:
    """Have the kernel ignore SIGUSR1 and SIGUSR2 until the script sets a handler.

    This goes behind the `signal` module's back: Lightning sets its handler only where that reports the default.
    """
    try:
        import ctypes
    except ImportError:
        return
    set_action = ctypes.CDLL(None).signal
    set_action.argtypes, set_action.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
    inherited = os.environ.get(_SHIELDED, "").split()
    shielded = []
    for number in (_signal.SIGUSR1, _signal.SIGUSR2):
        if str(number) in inherited and _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
        if _signal.getsignal(number) == _signal.SIG_DFL:
            set_action(number, _signal.SIG_IGN)
            shielded.append(str(number))
    os.environ[_SHIELDED] = " ".join(shielded)


def _hold_back_errors(utils: ModuleType) -> None:
    hooks.wrap(utils, "temporary_save_path", _holding_back)


def _holding_back(save_path: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Whoever waits for a submitit job takes any result file as its end. The supervisor releases the last one."""

    def wrapper(filepath: Any) -> Any:
        error = sys.exc_info()[1]
        if error is None or not str(filepath).endswith("_result.pkl"):
            return save_path(filepath)
        result = os.path.abspath(filepath)
        link.emit("result_held", result=result, held=result + ".held", error=type(error).__name__)
        return save_path(result + ".held")

    return wrapper
