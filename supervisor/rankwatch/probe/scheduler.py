"""Under SLURM: survive the warning signal without a handler, and let a submitit job be restarted."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import commands, hooks, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

# The signals that a process above this one ignored on our account, and not on the user's.
_SHIELDED = "_RANKWATCH_SHIELDED"


def install() -> None:
    _shield()
    if os.path.isdir(state.directory):
        hooks.when_imported("submitit.core.utils", _serve_submitit)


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


def _serve_submitit(utils: ModuleType) -> None:
    import argparse

    hooks.wrap(utils, "temporary_save_path", _holding_back)
    hooks.wrap(argparse.ArgumentParser, "parse_known_args", _adding_arguments)


def _adding_arguments(parse: Callable[..., Any]) -> Callable[..., Any]:
    """The script's arguments travel in submitit's pickle, so the resume option can be added only as they are parsed."""

    def edited(parser: Any, args: Any) -> Any:
        edit = state.plan.get("parsed_arguments")
        if not edit or not any(word.partition("=")[0] in parser._option_string_actions for word in edit["add"]):
            return None
        if args is not None:
            return commands.edit_arguments(list(args), edit)
        sys.argv[1:] = commands.edit_arguments(sys.argv[1:], edit)
        return None

    def wrapper(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        return parse(parser, hooks.attempt(edited, parser, args) or args, namespace)

    return wrapper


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
