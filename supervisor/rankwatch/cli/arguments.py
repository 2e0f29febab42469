"""Split a launch's command line into our options and the command to supervise."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from rankwatch.cli import SUBCOMMANDS
from rankwatch.errors import RankwatchError
from rankwatch.launch.command import is_python, torchrun
from rankwatch.launch.options import TABLES, read_option
from rankwatch.probe.commands import launcher_of

OUR_OPTIONS = (
    "run_dir",
    "config",
    "max_restarts",
    "hang_timeout",
    "checkpoint_dir",
    "resume_arg",
    "skip_bad_samples",
    "warm_restart",
)


@dataclass
class Invocation:
    flags: dict[str, str]
    argv: list[str]  # empty if help was asked for


def parse(words: list[str]) -> Invocation:
    flags: dict[str, str] = {}
    passed_on: list[str] = []
    index = 0
    while index < len(words):
        spelling, equals, value = words[index].partition("=")
        name = spelling[2:].replace("-", "_")
        if spelling.startswith("--") and name in OUR_OPTIONS:
            if not equals and index + 1 == len(words):
                raise RankwatchError(f"{spelling} needs a value")
            flags[name] = value if equals else words[index + 1]
            index += 1 if equals else 2
        elif option := read_option(words, index, TABLES["torchrun"]):
            if option.name == "help":
                return Invocation(flags, [])
            if not TABLES["torchrun"].resolve(option.name):
                _refuse_misspelling(spelling, (f"--{ours.replace('_', '-')}" for ours in OUR_OPTIONS))
            passed_on += words[index : option.end]
            index = option.end
        else:
            break
    rest = words[index:]
    if rest in ([], ["--"]):
        raise RankwatchError("no script or command to run; see rankwatch --help")
    if not passed_on:
        if rest[0] == "--":
            return Invocation(flags, rest[1:])
        if launcher_of(rest[0], rest[1:])[0] or (is_python(rest[0]) and not os.environ.get("PET_NO_PYTHON")):
            return Invocation(flags, rest)
        if _cannot_be_a_script(rest[0]):
            _refuse_misspelling(rest[0], SUBCOMMANDS)
    return Invocation(flags, [*torchrun(), *passed_on, *rest])


def _cannot_be_a_script(word: str) -> bool:
    names_a_module_or_program = os.environ.get("PET_MODULE") or os.environ.get("PET_NO_PYTHON")
    return word.isalpha() and not os.path.exists(word) and not names_a_module_or_program


def _refuse_misspelling(word: str, known: Iterable[str]) -> None:
    """Any other unknown word is torchrun's to judge, since a newer one may know it."""
    import difflib

    for meant in difflib.get_close_matches(word, list(known), n=1, cutoff=0.8):
        raise RankwatchError(f"'{word}' is not known; did you mean '{meant}'?")
