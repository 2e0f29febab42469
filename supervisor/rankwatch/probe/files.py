"""Stand between the script and the calls that open, rename and delete files. No one of them sees every save."""

from __future__ import annotations

import builtins
import io
import os
import sys

from . import dynamo, hooks, loads, protect, saves, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


class _StandIn:
    """Behaves as a built-in function does: it is not bound when stored on a class, and it pickles by name."""

    def __init__(self, module: str, name: str, original: Callable[..., Any]) -> None:
        self.__module__, self.__name__, self.__qualname__, self.__doc__ = module, name, name, original.__doc__
        self.__wrapped__ = original
        # Files are still opened while the interpreter clears our globals.
        self._finalizing, self._hide_frame = sys.is_finalizing, hooks.hide_own_frame

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _Open(_StandIn):
    @dynamo.untraced
    def __call__(self, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        save = None
        if not self._finalizing() and state.role != "worker" and isinstance(mode, str):
            if "w" in mode or "x" in mode:
                save = hooks.attempt(saves.before_open, file, mode)
            elif not loads.settled:
                hooks.attempt(loads.note_read, file)
        try:
            opened = self.__wrapped__(file, mode, *args, **kwargs)
        except BaseException as error:
            if save is not None:
                hooks.attempt(save.end, error)
            self._hide_frame(error)
            raise
        if save is not None:
            hooks.attempt(saves.end_when_closed, save, opened)
        return opened


class _Remove(_StandIn):
    @dynamo.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._finalizing() and args and kwargs.get("dir_fd") is None:
            hooks.attempt(_before_removal, args[0])
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            self._hide_frame(error)
            raise


class _Rename(_StandIn):
    """Also `os.link`, after which both names exist."""

    @dynamo.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watched = not self._finalizing() and len(args) == 2 and not any(kwargs.values())
        is_link = self.__name__ == "link"
        if watched and not is_link:
            hooks.attempt(_before_removal, args[1])
        try:
            self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            self._hide_frame(error)
            raise
        if watched:
            hooks.attempt(saves.note_new_name, args[0], args[1], is_link)


def install() -> None:
    if isinstance(builtins.open, _Open):
        return
    stand_ins: dict[str, Any] = {"open": _Open("io", "open", builtins.open)}
    builtins.open = stand_ins["open"]
    if io.open is stand_ins["open"].__wrapped__:
        io.open = stand_ins["open"]
    else:
        stand_ins.pop("open").__module__ = "builtins"
    for kind, names in ((_Remove, ("remove", "unlink")), (_Rename, ("rename", "replace", "link"))):
        for name in names:
            original = getattr(os, name)
            stand_ins[name] = kind("os", name, original)
            setattr(os, name, stand_ins[name])
            for abilities in (os.supports_dir_fd, os.supports_follow_symlinks):
                if original in abilities:
                    abilities.add(stand_ins[name])
    hooks.when_imported("shutil", _watch_shutil)
    # Up to Python 3.10, pathlib holds on to the functions that it found when it was imported.
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for name, stand_in in stand_ins.items():
        if getattr(accessor, name, None) is stand_in.__wrapped__:
            setattr(accessor, name, stand_in)


def _before_removal(target: Any) -> None:
    path = loads.path_of(target)
    if path is not None and state.role != "worker":
        saves.end_closed_files()
        protect.before_removal(path)


def _watch_shutil(shutil: ModuleType) -> None:
    def watched_rmtree(original: Callable[..., Any]) -> Callable[..., Any]:
        attempt, before = hooks.attempt, _before_removal

        @dynamo.untraced
        def rmtree(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:
                attempt(before, path)
            return original(path, *args, **kwargs)

        return rmtree

    def copy_target(src: Any, dst: Any, **options: Any) -> dict[str, Any] | None:
        source, target = loads.path_of(src), loads.path_of(dst)
        if source is None or target is None or not protect.is_known(source):
            return None
        same = os.path.exists(target) and os.path.samefile(source, target)
        return None if same else {"path": target, "copy": True}

    hooks.wrap(shutil, "rmtree", watched_rmtree)
    saves.watch(shutil, "copyfile", copy_target)
