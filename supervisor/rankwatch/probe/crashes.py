"""Report the exception that ends a process, and how far its clean-up has come."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys

from . import hooks, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType, TracebackType
    from typing import Any, Callable

_MOST_CHARACTERS = 60_000
_WAIT_FOR_SIGTERM = 8.0  # above the supervisor's waits for other ranks to raise

# Each may add fields to an exception's event: `describe(error, fields)`.
describers: list[Callable[[BaseException, dict[str, Any]], None]] = []

_reported_by: int | None = None
_reporting: dict[int, _thread.RLock] = {}  # by pid, since a fork may inherit one that is held


def install() -> None:
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        hooks.attempt(report_uncaught, error)

    sys.excepthook = excepthook
    atexit.register(hooks.attempt, _report_cleaned_up)  # the first to be registered is the last to run
    # For scripts that replace the hook without calling ours, as rich and loguru do.
    atexit.register(hooks.attempt, report_uncaught)
    state.requests["ending"] = _on_ending
    hooks.when_imported("torch.multiprocessing.spawn", _watch_spawned)


def report_uncaught(error: BaseException | None = None) -> None:
    """Report the exception that Python's top level has seen, if there is one."""
    uncaught = getattr(sys, "last_value", None)
    # Scripts also call the hook themselves, and consoles set `last_value`, for errors that they survive.
    if uncaught is None or (error is not None and error is not uncaught) or sys.flags.inspect:
        return
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_back is None and _is_top_level(traceback):
        report(uncaught)


def _is_top_level(traceback: TracebackType) -> bool:
    return traceback.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main") and (
        traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    )


def report(error: BaseException) -> None:
    global _reported_by
    # If the probe's thread was first, the main one must not go on to exit, or to hold the GIL, before it is done.
    with _reporting.setdefault(os.getpid(), _thread.RLock()):
        if _reported_by != os.getpid():
            _reported_by = os.getpid()
            _send_exception(error)


def _send_exception(error: BaseException) -> None:
    import traceback

    from . import credentials, rank, stacks

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if len(text) > _MOST_CHARACTERS:
        text = text[: _MOST_CHARACTERS // 2] + "\n...\n" + text[-_MOST_CHARACTERS // 2 :]
    fields: dict[str, Any] = {
        "type": type(error).__name__,
        "text": text,
        "frames": stacks.rows(traceback.walk_tb(error.__traceback__)),
        "steps": state.steps,
        "likely_rank": rank.rank_from_environment(),
    }
    for describe in describers:
        hooks.attempt(describe, error, fields)
    hooks.attempt(credentials.report, error)
    link.emit("exception", **fields)


def _on_ending(request: dict[str, Any]) -> None:
    from . import exits, rank

    if exits.read not in state.pulse_readers:
        state.pulse_readers.append(exits.read)
    rank.send_pulse()


def _report_cleaned_up() -> None:
    if state.role != "rank":
        return
    may_exit = _thread.allocate_lock()
    may_exit.acquire()
    state.requests["may_exit"] = lambda request: may_exit.release()
    link.emit("cleaned_up")
    # A rank whose collective a dead peer has broken is owed SIGTERM, and beyond this point no handler would run.
    if _reported_by == os.getpid() and (state.world_size or 1) > 1 and callable(_signal.getsignal(_signal.SIGTERM)):
        may_exit.acquire(timeout=_WAIT_FOR_SIGTERM)


def _watch_spawned(spawn: ModuleType) -> None:
    """`mp.spawn` catches its children's exceptions itself, so they never reach the hook."""

    def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            def watched(index: int, *arguments: Any) -> Any:
                from . import rank

                try:
                    return function(index, *arguments)
                except Exception as error:
                    hooks.hide_own_frame(error)
                    hooks.attempt(report, error)
                    raise
                finally:
                    if state.role == "rank":  # a forked child runs no exit handlers
                        rank.send_pulse()

            return original(watched, *args, **kwargs)

        return wrapper

    def note_handler() -> None:
        from . import catching

        if catching.catches_error(sys._getframe()):
            link.emit("handles_children")

    def noting_handler(construct: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: Any, **kwargs: Any) -> None:
            hooks.attempt(note_handler)
            construct(*args, **kwargs)

        return wrapper

    hooks.wrap(spawn, "_wrap", make_wrapper)
    hooks.wrap(spawn.ProcessContext, "__init__", noting_handler)
