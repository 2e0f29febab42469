"""Give each process group a long timeout, and remember the script's own for the supervisor to enforce."""

from __future__ import annotations

import weakref
from datetime import timedelta

from . import c10d, hooks, rank, stacks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# torch's timeout comes this long after the supervisor's last deadline, so that the verdict is the supervisor's.
_MARGIN = 300.0

# For each group: "own" (the script's seconds), "timeout" (those, or the tuned ones), "extended" (whether torch was
# given more) and "set_at" (the stack that set it).
_deadlines: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
# That of the group being made, while its ranks connect.
connecting: dict[str, Any] | None = None


def install() -> None:
    c10d.wrap_group_creation(_lengthening(lambda arguments, made: made[0] if isinstance(made, tuple) else made))
    c10d.wrap_function("split_group", _lengthening(lambda arguments, made: made))
    c10d.wrap_timeout_change(_lengthening(lambda arguments, _: arguments.get("group") or c10d.default_group()))
    c10d.wrap_group_method("set_timeout", _lengthening_method)


def deadline_of(group: Any) -> dict[str, Any]:
    """A group that was split off with no timeout of its own has its parent's."""
    default = c10d.default_group()
    return _deadlines.get(group) or (_deadlines.get(default) if default is not None else None) or {}


def _tuned() -> float:
    return float(state.plan.get("changes", {}).get("timeout_s") or 0)


def _choose(own: timedelta) -> tuple[timedelta, dict[str, Any]]:
    settings = state.plan.get("settings", {})
    deadline = max(own.total_seconds(), _tuned())
    extended = bool(settings.get("extend_timeouts")) and own > timedelta(0) and deadline < settings["max_pause"]
    given = timedelta(seconds=settings["max_pause"] + _MARGIN if extended else deadline)
    return given, {"own": own.total_seconds(), "timeout": deadline, "extended": extended, "set_at": stacks.main_stack()}


def _lengthening(group_of: Callable[[dict[str, Any], Any], Any]) -> Callable[[Any], Any]:
    """For a function with a `timeout` argument; `group_of(arguments, result)` is the group that gets it."""

    def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            global connecting
            call, deadline = hooks.attempt(_rewrite, original, args, kwargs) or (None, None)
            connecting = deadline
            try:
                result = original(*call.args, **call.kwargs) if call else original(*args, **kwargs)
            except BaseException as error:
                hooks.hide_own_frame(error)
                raise
            finally:
                connecting = None
            if call and deadline:
                hooks.attempt(lambda: _remember(group_of(call.arguments, result), deadline))
            return result

        return wrapper

    return make_wrapper


def _rewrite(function: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]] | None:
    import inspect

    try:
        call = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None  # torch's own complaint is the one to show
    arguments = call.arguments
    size = arguments.get("group_size", arguments.get("world_size", 0))
    if size > 0 and c10d.default_group() is None:
        rank.become_rank(arguments.get("group_rank", arguments.get("rank")), size)
    own = arguments.get("timeout")
    if not isinstance(own, timedelta) or state.role != "rank":
        return None
    arguments["timeout"], deadline = _choose(own)
    c10d.move_options_timeout(arguments, own, arguments["timeout"])
    return call, deadline


def _remember(group: Any, deadline: dict[str, Any]) -> None:
    if not hasattr(group, "rank"):
        return  # this rank is not a member
    _deadlines[group] = deadline
    if _tuned():
        _tune_barriers()
        # NCCL connects in its first collective, through the store: there, the store's timeout is the collective's.
        if "nccl" in c10d.backends_of(group):
            c10d.set_store_timeout(group, timedelta(seconds=deadline["timeout"]))


def _lengthening_method(original: Callable[..., Any]) -> Callable[..., Any]:
    def set_timeout(group: Any, timeout: Any) -> Any:
        chosen = hooks.attempt(_choose, timeout) if isinstance(timeout, timedelta) and state.role == "rank" else None
        result = original(group, chosen[0] if chosen else timeout)
        if chosen:
            hooks.attempt(_remember, group, chosen[1])
        return result

    return set_timeout


def _at_least_tuned(value: Any) -> Any:
    """Raise a timeout, or the one in a barrier's options, where the script gave one."""
    if isinstance(value, timedelta):
        return max(value, timedelta(seconds=_tuned())) if value > timedelta(0) else value
    if isinstance(getattr(value, "timeout", None), timedelta):
        value.timeout = _at_least_tuned(value.timeout)
    return value


def _tuning_barrier(original: Callable[..., Any]) -> Callable[..., Any]:
    """A barrier's own timeout is not extended, since scripts use it to test for dead ranks; a restart raises it."""

    def barrier(group: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(group, *map(_at_least_tuned, args), **{k: _at_least_tuned(v) for k, v in kwargs.items()})
        except BaseException as error:
            hooks.hide_own_frame(error)
            raise

    return barrier


_barriers_tuned = False


def _tune_barriers() -> None:
    global _barriers_tuned
    if not _barriers_tuned:
        _barriers_tuned = True
        c10d.wrap_group_method("barrier", _tuning_barrier)
        c10d.wrap_group_method("monitored_barrier", _tuning_barrier)
