"""Getting between the script and its libraries without importing them, and without harm if that goes wrong."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Iterable

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
_reported: set[str] = set()


def attempt(action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a piece of the probe. If it raises, tell the supervisor once and return None."""
    try:
        return action(*args, **kwargs)
    except Exception as error:
        if sys is None or sys.meta_path is None:  # the interpreter is taking its modules apart
            return None
        name = getattr(action, "__qualname__", repr(action))
        if name not in _reported:
            _reported.add(name)
            from . import link

            link.emit("probe_error", where=name, error=repr(error))
        return None


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action(module)` as soon as the module's own code has run; at once if it already has."""
    if name in sys.modules:
        attempt(action, sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def note_imported(names: Iterable[str]) -> None:
    """These modules have appeared in `sys.modules` without being loaded."""
    for name in _waiting.keys() & names:
        for action in _waiting.pop(name):
            attempt(action, sys.modules[name])


def wrap(owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> None:
    """Replace a function or method with `make_wrapper(original)`, under the original's name and signature."""
    import functools

    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(make_wrapper(original)))


def hide_own_frame(error: BaseException) -> None:
    """Call in a wrapper's `except`, before a bare `raise`: from Python 3.11 the traceback then omits the wrapper."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


class _NotifyingLoader:
    """Stands in for one module's loader until that module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            hide_own_frame(error)
            raise
        for action in _waiting.pop(self._spec.name, []):
            attempt(action, sys.modules.get(self._spec.name, module))


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()  # other finders may search sys.meta_path again

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._finding.discard(name)


_FINDER = _Finder()
