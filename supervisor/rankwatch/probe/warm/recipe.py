"""What a spare must do to become like this rank: its command, its imports, and the variables set before each."""

from __future__ import annotations

import os
import sys
import time

from .. import commands, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# These differ between any two launches, and are read when used, not at import.
_LATE_VARIABLES = ("_RANKWATCH_", "RANKWATCH_CHECKPOINT", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_")


def start_noting() -> None:
    notes = _ImportNotes()
    sys.meta_path.insert(0, notes)
    state.requests["recipe"] = lambda request: link.emit("recipe_sample", recipe=notes.finish())


def pass_on(recipe: dict[str, Any]) -> None:
    """A rank that started warm saw none of its imports happen, so its spare follows the same recipe."""
    state.requests["recipe"] = lambda request: link.emit("recipe_sample", recipe=recipe)


def initial_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry]
    return {name: value for name, _, value in pairs}


def differences(old: dict[str, str], new: dict[str, str]) -> dict[str, str | None]:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def differing_variable(old: dict[str, str], new: dict[str, str]) -> str | None:
    return min((name for name in differences(old, new) if not name.startswith(_LATE_VARIABLES)), default=None)


def change_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _ImportNotes:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        self._started = time.time()
        self._process = {
            "argv": list(commands.own_command()),
            "executable": os.readlink("/proc/self/exe"),
            "env": initial_environment(),
            "cwd": os.getcwd(),
            "own_session": os.getsid(0) == os.getpid(),
        }
        self._first_variables = dict(os.environ)
        self._seen = self._raw_variables().copy()
        self._variables: dict[str, str | None] = {}
        self._imports: list[tuple[str, dict[str, str | None]]] = []
        self._noting = True

    @staticmethod
    def _raw_variables() -> dict[Any, Any]:
        return getattr(os.environ, "_data", None) or dict(os.environ)  # comparing `_data` takes a microsecond

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if self._noting:
            if self._raw_variables() != self._seen:
                self._seen = self._raw_variables().copy()
                self._variables = differences(self._first_variables, dict(os.environ))
            self._imports.append((name, self._variables))

    def finish(self) -> dict[str, Any]:
        self._noting = False  # removing the finder could make the main thread skip another
        modules = dict(sys.modules)
        program = commands.own_script()
        places = {name: place_of(module) for name, module in modules.items()}
        own = {name.partition(".")[0] for name, place in places.items() if "." not in name and not _is_installed(place)}
        own -= {__name__.partition(".")[0], "sitecustomize"}
        own.add(program.partition(".")[0] if not os.path.isfile(program) else "__main__")  # with -m, even if installed
        variants: list[dict[str, str | None]] = []
        imports = []
        for name, variables in self._imports:
            if name in modules and name.partition(".")[0] not in own and not name.startswith("_rankwatch"):
                if not variants or variants[-1] is not variables:
                    variants.append(variables)
                imports.append([name, len(variants) - 1])
        sources = {place for name, place in places.items() if name.partition(".")[0] in own and os.path.isfile(place)}
        return {
            **self._process,
            "imports": imports,
            "variables": variants,
            "own_packages": sorted(own),
            "sources": sorted(os.path.join(str(self._process["cwd"]), source) for source in sources),
            "can_wait": state.reached_by_path,
            "started": self._started,
        }


def place_of(module: Any) -> str:
    try:
        attributes = object.__getattribute__(module, "__dict__")  # lazy modules import on any other access
        return str(attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), ""))
    except Exception:
        return ""


def _is_installed(place: str) -> bool:
    return not place or place.startswith(_STANDARD_LIBRARY) or is_in_site_packages(place)


def is_in_site_packages(place: str) -> bool:
    return "/site-packages/" in place or "/dist-packages/" in place
