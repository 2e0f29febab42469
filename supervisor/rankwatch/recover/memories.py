"""What each stage of a run remembers, kept in the run folder so that it outlives a requeue."""

from __future__ import annotations

import json
import os
import time
import zlib

from rankwatch.launch.command import Command
from rankwatch.model import Json
from rankwatch.report.recorder import Recorder
from rankwatch.report.run_folder import STATE, read_json

_INTERVAL = 5.0
_MOST_STAGES = 200


class Memories:
    def __init__(self, recorder: Recorder, continued: bool) -> None:
        self._recorder = recorder
        self._kept: Json = read_json(recorder.folder / STATE).get("stages", {}) if continued else {}
        self._unclaimed = set(self._kept)
        self._kept_at = 0.0

    def recall(self, command: Command) -> Json:
        """The memory of the same command in the last allocation. Each is given out once."""
        key = _key(command)
        if key not in self._unclaimed:
            # A requeue may change arguments with numbers in them, such as the master's address.
            alike = [other for other in self._unclaimed if other.rpartition(" ")[0] == key.rpartition(" ")[0]]
            if len(alike) != 1 or not self._kept[alike[0]].get("unfinished"):
                return {}
            key = alike[0]
        self._unclaimed.discard(key)
        memory: Json = self._kept[key]
        self._kept = {**{other: kept for other, kept in self._kept.items() if other != key}, _key(command): memory}
        return _copy(memory)

    def keep(self, command: Command, memory: Json, at_once: bool = False) -> None:
        if not at_once and time.monotonic() - self._kept_at < _INTERVAL:
            return
        self._kept_at = time.monotonic()
        memory = _copy(memory)
        if memory != self._kept.get(_key(command)):
            self._kept = dict(list({**self._kept, _key(command): memory}.items())[-_MOST_STAGES:])
            self._recorder.write_file(STATE, {"stages": self._kept})


def _key(command: Command) -> str:
    """The script, a digest of its arguments that have no digits, and one of them all."""
    words = command.script_arguments
    plain = [word for word in words if not any(map(str.isdecimal, word))]
    digests = (f"{zlib.crc32(os.fsencode(' '.join(part))):08x}" for part in (plain, words))
    return " ".join([command.script, *digests])


def _copy(memory: Json) -> Json:
    return dict(json.loads(json.dumps(memory, default=str)))
