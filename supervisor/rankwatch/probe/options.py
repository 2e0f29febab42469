"""Tell the supervisor which options the script's argparse parser has, so that it can pass a checkpoint."""

from __future__ import annotations

import argparse
import re
import sys

from . import commands, link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OF_INTEREST = re.compile(r"resum|restor|contin|ckpt|checkpoint|load|snapshot|recover|restart", re.IGNORECASE)
_LARGEST_SOURCE = 1 << 20
_MOST_REPORTS = 8

_reports = 0
_left_over: list[str] | None = None


def report(parser: argparse.ArgumentParser, given: Any, left_over: list[str]) -> None:
    """`parser` has just parsed `given`. A subcommand's parser is reported before its parent."""
    global _reports, _left_over
    everything = sys.argv[1:]
    words = everything if given is None else list(given)
    # Libraries also build parsers to get at their defaults, and give them words of their own.
    from_command_line = all(word in everything for word in words) and (
        bool(words) or not everything or _left_over == [] or parser.prog.endswith(" " + everything[-1])
    )
    if not from_command_line or _reports >= _MOST_REPORTS:
        return
    _reports += 1
    _left_over = list(left_over)
    actions = [action for action in parser._actions if action.option_strings]
    takes = {flag: _values_taken(action) for action in actions for flag in action.option_strings}
    swallows_rest = any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in parser._actions)
    start = len(everything) - len(words)
    source = _main_source()
    link.emit(
        "options_sample",
        script=commands.own_script(),
        replaced=_is_argv_replaced(),
        takes=takes,
        given=[name for name in (word.partition("=")[0] for word in words) if name in takes],
        spellings=_spellings(words, takes, parser.allow_abbrev),
        at=(start if everything[start:] == words else 0) if swallows_rest else None,
        options=[_describe(parser, action, source) for action in actions if _is_of_interest(action)],
    )


def _is_argv_replaced() -> bool:
    """A wrapper, such as a sweep's agent, has put other words in the place of the real command line's."""
    command = commands.own_command()
    program, first = commands.python_target(command)
    real = [word for word in command[first:] if not word.startswith(("--local_rank", "--local-rank"))]
    return program != "-c" and bool(real) and set(real).isdisjoint(sys.argv)


def _is_of_interest(action: argparse.Action) -> bool:
    return bool(_OF_INTEREST.search(" ".join(action.option_strings))) or "resum" in _help_of(action).lower()


def _help_of(action: argparse.Action) -> str:
    return action.help if isinstance(action.help, str) else ""  # Hydra's may be an object that does work when shown


def _values_taken(action: argparse.Action) -> int | str:
    return 0 if action.nargs == 0 else "?" if action.nargs in ("?", "*") else 1


def _spellings(words: list[str], takes: dict[str, Any], may_abbreviate: bool) -> dict[str, str]:
    """The words that stand for an option without being its name: `--res`, or `-rlast.pt`."""
    found = {}
    for word in words:
        name = word.partition("=")[0]
        if not word.startswith("-") or name in takes or name == "--":
            continue
        matches = [flag for flag in takes if flag.startswith(name)] if may_abbreviate else []
        if len(matches) == 1:
            found[name] = matches[0]
        elif not word.startswith("--") and takes.get(word[:2]):
            found[name] = word[:2]
    return found


def _describe(parser: argparse.ArgumentParser, action: argparse.Action, source: str) -> dict[str, Any]:
    groups = [group._group_actions for group in parser._mutually_exclusive_groups if action in group._group_actions]
    use = re.compile(rf".*\.{re.escape(action.dest)}\b.*")
    return {
        "flags": action.option_strings,
        "nargs": action.nargs,
        "type": getattr(action.type, "__name__", ""),
        "turns_off": action.nargs == 0 and action.const is False,
        "default_is_bool": isinstance(action.default, bool),
        "choices": [str(choice) for choice in action.choices][:20] if isinstance(action.choices, (list, tuple)) else [],
        "help": f"{action.metavar or ''} {_help_of(action)}"[:400],
        "dest": action.dest,
        "uses": [line.strip()[:200] for line in source.splitlines() if action.dest in line and use.match(line)][:20],
        "excludes": [
            flag for group in groups for other in group if other is not action for flag in other.option_strings
        ],
    }


def _main_source() -> str:
    try:
        with open(getattr(sys.modules["__main__"], "__file__", None) or "", encoding="utf-8", errors="replace") as file:
            return file.read(_LARGEST_SOURCE)
    except OSError:
        return ""
