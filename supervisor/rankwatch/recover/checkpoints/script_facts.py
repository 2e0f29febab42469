"""What the job's processes show of the script: its resume options, and the folders that it is told about."""

from __future__ import annotations

import os
import re

from rankwatch.feature import Job
from rankwatch.model import Json
from rankwatch.recover.checkpoints.arguments import digest_parser
from rankwatch.watch.state import Event

_MOST_PARSERS = 32
_MOST_FOLDERS = 16
_LARGEST_SOURCE = 1 << 20


class ScriptFacts:
    def __init__(self, job: Job, known: Json) -> None:
        self._job = job
        self._known = known  # outlives a requeue, so it holds none of the arguments' values
        self._parsers: list[Json] = []

    @property
    def of_several(self) -> str | None:
        """Which program is the training script, where the command runs others too."""
        if self._job.command.kind not in ("script", "tasks"):
            return None
        name: str | None = self._known.get("name") or self._known.get("parsers", [{}])[-1].get("script")
        return name

    def on_options(self, event: Event) -> None:
        if self._job.attempt.plan.arguments is not None:
            return  # the edit is always made to the user's own words, and these are ours
        if event["replaced"] and "submitit" not in event["script"]:  # whose words the probe edits as they are parsed
            return
        parser = digest_parser(event, self._job.settings.resume_arg)
        if parser["takes"] and parser not in self._parsers and len(self._parsers) < _MOST_PARSERS:
            self._parsers.append(parser)
            self._select_parsers()

    def on_rank(self, event: Event) -> None:
        if event["script"] != "-c":  # a spawned rank; its parent runs the script
            self._known["name"] = event["script"]
        self._known["cwd"] = event["cwd"]
        self._select_parsers()

    def names_our_variable(self) -> bool:
        """A script that names RANKWATCH_CHECKPOINT takes whatever is in it."""
        return b"RANKWATCH_CHECKPOINT" in self._source()

    def reads_label(self) -> bool:
        """Whether its checkpoints say which fold or stage they are of, and it looks that up."""
        lookups = (rf"""(\[|get\()["']{re.escape(label)}["']""".encode() for label in self._known.get("labels", ()))
        return any(re.search(lookup, self._source()) for lookup in lookups)

    def _source(self) -> bytes:
        path = os.path.join(self._known.get("cwd", ""), self._known.get("name") or self._job.command.script)
        try:
            with open(path, "rb") as file:
                return file.read(_LARGEST_SOURCE)
        except OSError:
            return b""

    def folders(self) -> dict[str, int]:
        """The ranks' working folder and the folders in their arguments, each with how deep to look."""
        command = self._job.command
        cwd = self._known.get("cwd") or command.cwd
        ranks = list(self._job.attempt.ranks.values())
        found = {cwd: 3}
        for word in ranks[0].arguments if ranks else command.script_arguments:
            path = os.path.abspath(os.path.join(cwd, os.path.expanduser(word.rpartition("=")[2])))
            named = path if os.path.isdir(path) else os.path.dirname(path)
            if "\0" not in named and named != "/" and os.path.isdir(named) and len(found) < _MOST_FOLDERS:
                found.setdefault(named, 3 if named == path else 0)
        return found

    def _select_parsers(self) -> None:
        name = self._known.get("name") if self._job.command.kind in ("script", "tasks") else self._job.command.script
        own = [parser for parser in self._parsers if parser["script"] == name]
        # With --no-python or `accelerate launch --module`, the program is not the one that the command names.
        own = own or [
            parser for parser in self._parsers if parser["script"] == self._known.get("name", parser["script"])
        ]
        if own:
            self._known["parsers"] = own
