"""The part of resuming that every Python process of the job loads. The rest waits until it is needed."""

from __future__ import annotations

import os

from . import api, hooks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


def install() -> None:
    hooks.when_imported("argparse", _watch_parsers)
    hooks.wrap(api, "checkpoint_saved", _protecting)
    if state.plan.get("checkpoint"):  # the script may read it without torch, or before importing that
        from . import files

        files.install()


def _protecting(declare: Callable[[str], None]) -> Callable[[str], None]:
    def protect_from_now_on(path: str) -> None:
        from . import files, protect

        files.install()
        protect.remember(os.path.abspath(path))

    def checkpoint_saved(path: str) -> None:
        declare(path)
        hooks.attempt(protect_from_now_on, path)

    return checkpoint_saved


def _watch_parsers(argparse: ModuleType) -> None:
    def report(parser: Any, given: Any, left_over: list[str]) -> None:
        from . import options

        options.report(parser, given, left_over)

    def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
            try:
                result = original(parser, args, namespace)
            except BaseException as error:
                hooks.hide_own_frame(error)
                raise
            hooks.attempt(report, parser, args, result[1])
            return result

        return parse_known_args

    hooks.wrap(argparse.ArgumentParser, "parse_known_args", make_wrapper)
