"""Do a live rank's imports ahead of time, but none whose effect depends on when it happens."""

from __future__ import annotations

import builtins
import os
import sys

from .. import hooks, state
from .recipe import change_environment, differences, is_in_site_packages, place_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# Importing these joins a job or claims a device.
_NEVER = ("mpi4py", "horovod", "torch_xla", "pycuda")


class TooEarly(BaseException):
    """An import that must be left to the script. Not an Exception, which the package would catch."""


class Preloader:
    def __init__(self, recipe: dict[str, Any]) -> None:
        self._recipe = recipe
        # Only those that the live rank loaded: packages often just look whether one is installed.
        self._forbidden = {*recipe["own_packages"], *(name for name, _ in recipe["imports"] if name in _NEVER)}
        self._active = False
        self._objection = ""
        self._guarded: list[tuple[Any, str, Any]] = []
        self._base = dict(os.environ)
        self._applied: dict[str, str | None] = {}  # the script's own settings, in force for now
        self._made_by_packages: set[str] = set()
        self._imported_with: dict[str, dict[str, str | None]] = {}

    def run(self, limit: int | None) -> tuple[int, str] | None:
        """Do the first `limit` imports. If one must not be done, this process is spoilt: return which, and why."""
        self._active = True
        sys.meta_path.insert(0, self)
        hooks.when_imported("torch.cuda", lambda cuda: self._forbid(cuda, "_lazy_init", "starts CUDA"))
        try:
            for index, (name, variant) in enumerate(self._recipe["imports"][:limit]):
                if name not in sys.modules:
                    problem = self._import(name, self._recipe["variables"][variant])
                    if problem:
                        return index, f"importing {name} {problem}"
        finally:
            self._active = False
            sys.meta_path.remove(self)
            for owner, name, original in self._guarded:
                setattr(owner, name, original)
        self._apply({})
        return None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self._forbidden:
            self._object(f"needs {name}, which must wait for the script")

    def _object(self, reason: str) -> None:
        self._objection = reason  # in case the package catches everything
        raise TooEarly

    def _forbid(self, owner: Any, name: str, reason: str) -> None:
        original = getattr(owner, name)

        def guard(*args: Any, **kwargs: Any) -> Any:
            if self._active:
                self._object(reason)
            return original(*args, **kwargs)

        setattr(owner, name, guard)
        self._guarded.append((owner, name, original))

    def _import(self, name: str, variables: dict[str, str | None]) -> str:
        self._apply(variables)
        applied = dict(self._applied)
        before, generators = dict(os.environ), _random_states()
        try:
            __import__(name)
        except TooEarly:
            return self._objection
        except (Exception, SystemExit) as error:
            return f"fails before the script has run: {error!r}"
        # The standard library is left out: the probe imports parts of it too, at no fixed point of the script.
        if "." not in name and is_in_site_packages(place_of(sys.modules.get(name))):
            self._imported_with[name] = applied
        made = differences(before, dict(os.environ))
        self._made_by_packages.update(made)
        self._applied = {variable: value for variable, value in self._applied.items() if variable not in made}
        after = _random_states()
        if any(after[generator] != generators[generator] for generator in generators):
            return "draws random numbers"
        return self._objection

    def _apply(self, variables: dict[str, str | None]) -> None:
        wanted = {name: value for name, value in variables.items() if name not in self._made_by_packages}
        change_environment({**{name: self._base.get(name) for name in self._applied}, **wanted})
        self._applied = wanted

    def check_variables_at_import(self, start_cold: Callable[[str], None]) -> None:
        """After release: if the script sets other values this time, the packages have read stale ones."""
        pending, at_release = dict(self._imported_with), dict(os.environ)
        original = builtins.__import__

        def checking_import(name: str, *args: Any, **kwargs: Any) -> Any:
            expected = pending.pop(name.partition(".")[0], None)
            if expected is not None:
                stale = hooks.attempt(self._stale_variable, expected, at_release)
                if stale and not _has_joined_job():
                    start_cold(f"the script now sets {stale} differently before importing {name}")
            if not pending:
                stop_checking()
            try:
                return original(name, *args, **kwargs)
            except BaseException as error:
                hooks.hide_own_frame(error)
                raise

        def stop_checking() -> None:
            pending.clear()
            if builtins.__import__ is checking_import:
                builtins.__import__ = original

        builtins.__import__ = checking_import
        state.on_first_step.append(stop_checking)

    def _stale_variable(self, expected: dict[str, str | None], at_release: dict[str, str]) -> str | None:
        now = dict(os.environ)
        wanted = {**{name: at_release.get(name) for name in differences(at_release, now)}, **expected}
        stale = (name for name, value in wanted.items() if now.get(name) != value)
        return next((name for name in stale if name not in self._made_by_packages), None)


def _has_joined_job() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed is not None and distributed.is_available() and distributed.is_initialized())


def _random_states() -> dict[str, Any]:
    """A script that seeds and then imports would get other numbers if the import's draws came before the seed."""
    states = {}
    if "random" in sys.modules:
        states["random"] = sys.modules["random"].getstate()
    if "numpy.random" in sys.modules:
        _, keys, position, *_ = sys.modules["numpy.random"].get_state()
        states["numpy"] = (keys.tobytes(), position)
    if "torch" in sys.modules:
        states["torch"] = sys.modules["torch"].get_rng_state().tolist()
    return states
