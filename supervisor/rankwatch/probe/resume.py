"""The part of resuming that every Python process of the job loads. The rest waits for torch."""

from __future__ import annotations

import os

from . import api, files, hooks, inputs, outputs, protect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


def install() -> None:
    hooks.when_imported("argparse", _watch_parsers)
    hooks.wrap(api, "checkpoint_saved", _protecting)
    for part in (files, inputs, outputs):
        part.install()


def _protecting(declare: Callable[[str], None]) -> Callable[[str], None]:
    def checkpoint_saved(path: str) -> None:
        declare(path)
        hooks.attempt(lambda: protect.remember(os.path.abspath(path)))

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
