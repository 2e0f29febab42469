"""Finds the logs that the user's paths stand for, and what their names say about who wrote them."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rankwatch.diagnose.logs.decoding import NotALog, text_chunks
from rankwatch.diagnose.logs.events import Origin
from rankwatch.errors import RankwatchError

MOST_FILES = 20_000
_LARGEST_ERROR_FILE = 4 << 20

_LOG_NAME = re.compile(
    r"(?:\.(?:log|out|err|txt|stdout|stderr|[oe]\d+)|^(?:std(?:out|err)|log|output))(?:\.\d+)?(?:\.gz)?$"
)
_TORCHRUN = re.compile(r"(?:^|/)attempt_(\d+)/(\d+)/(?:std(?:out|err)\.log(?:\.gz)?|error\.json)$")
_SUBMITIT = re.compile(r"(?:^|/)\d+(?:_\d+)?_(\d+)_log\.(?:out|err)(?:\.gz)?$")


@dataclass
class Source:
    path: str
    name: str  # as evidence cites it
    named_by_user: bool = True
    origin: Origin = field(default_factory=Origin)
    attempt: int | None = None
    agent: str = ""  # the folder of the torchrun that wrote it

    def __post_init__(self) -> None:
        place = os.path.abspath(self.path)
        if match := _TORCHRUN.search(place):
            self.attempt, self.origin = int(match[1]), Origin(local=int(match[2]))
            self.agent = place[: match.start()]
        elif match := _SUBMITIT.search(place):
            self.origin = Origin(task=int(match[1]))

    def chunks(self) -> Iterator[bytes]:
        try:
            if self.path == "-":
                yield from text_chunks(sys.stdin.buffer, self.name)
            elif os.path.basename(self.path) == "error.json":
                yield _traceback_in_error_file(self.path).encode(errors="replace")
            else:
                with open(self.path, "rb") as file:
                    yield from text_chunks(file, self.path)
        except OSError as error:
            raise RankwatchError(f"cannot read {self.path}: {error.strerror or error}") from None


def find_sources(paths: Sequence[str]) -> list[Source]:
    sources: dict[str, Source] = {}
    for path in map(os.fspath, paths):
        found = _logs_in(path) if os.path.isdir(path) else [Source(path, "standard input" if path == "-" else path)]
        for source in found:
            sources.setdefault(os.path.realpath(source.path), source)
    if not sources:
        raise RankwatchError("no log was given")
    # Each node's torchrun makes its own folder, and numbers its ranks from 0 in it.
    nodes = sorted({source.agent for source in sources.values() if source.agent})
    for source in sources.values():
        if source.agent and len(nodes) > 1:
            source.origin = source.origin._replace(task=nodes.index(source.agent))
    return list(sources.values())


def _logs_in(folder: str) -> list[Source]:
    paths: list[str] = []
    for count, path in enumerate(_files_under(folder)):
        if count >= 10 * MOST_FILES or len(paths) >= MOST_FILES:
            raise RankwatchError(f"{folder} holds too many files; name the logs, or the folder of one job")
        name = os.path.basename(path)
        if (name == "error.json" or _LOG_NAME.search(name)) and os.path.isfile(path):
            paths.append(path)
    if not paths:
        raise RankwatchError(f"{folder} holds no log (*.log, *.out, *.err, *.txt, error.json, or those with .gz)")
    return [Source(path, os.path.relpath(path, folder), False) for path in sorted(paths, key=_in_reading_order)]


def _files_under(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        if error.filename == folder:
            raise RankwatchError(f"cannot read {folder}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "site-packages"]
        yield from (os.path.join(parent, name) for name in names)


def _in_reading_order(path: str) -> tuple[bool, float, list[str]]:
    """torchrun's error files first, the oldest first, since they are written at the moment of failure."""
    is_error_file = os.path.basename(path) == "error.json"
    numbers_in_order = [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path)]
    return not is_error_file, os.path.getmtime(path) if is_error_file else 0, numbers_in_order


def _traceback_in_error_file(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(_LARGEST_ERROR_FILE)
    try:
        message = json.loads(data)["message"]
        if isinstance(message, dict):
            # @record's own frame comes first, so the traceback would not look like one that went uncaught.
            stack = str(message.get("extraInfo", {}).get("py_callstack") or message["message"])
            return stack.replace("):\n", '):\n  File "<record>", line 1, in <module>\n', 1)
        return str(message)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise NotALog(f"{path} is not an error file of torchrun's, or is cut short") from None
