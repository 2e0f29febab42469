"""What each stage of a run remembers, kept in the run folder so that it outlives a requeue."""

from __future__ import annotations

import json
import os
import time
import zlib
from pathlib import Path

from rankwatch.launch.command import Command
from rankwatch.model import Json
from rankwatch.recover.plan import Plan
from rankwatch.report.recorder import Recorder
from rankwatch.report.run_folder import JOURNAL, OLDER_JOURNAL, STATE, STATE_FILES, read_events, read_json

_INTERVAL = 5.0
_MOST_STAGES = 200
# What the attempt loop reads itself. A feature that cannot read its own part is turned off.
_SHAPES: Json = {"unfinished": (str, type(None)), "plan": dict, "policy": dict, "scripts": list, "checkpoints": dict}


class Memories:
    def __init__(self, recorder: Recorder, continued: bool) -> None:
        self._recorder = recorder
        kept = _read(recorder.folder) if continued else {}
        self.lost = ""  # why nothing may start
        if kept is None:
            self.lost = (
                f"{recorder.folder / STATE} is damaged, and without it the job would begin at step 0, over its "
                "checkpoints. Submit it as a new job, with the script's own option to resume"
            )
        self._kept: Json = kept or {}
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
        if self.lost or (not at_once and time.monotonic() - self._kept_at < _INTERVAL):
            return
        self._kept_at = time.monotonic()
        memory = _copy(memory)
        if memory != self._kept.get(_key(command)):
            self._kept = dict(list({**self._kept, _key(command): memory}.items())[-_MOST_STAGES:])
            for name in STATE_FILES:
                self._recorder.write_file(name, {"stages": self._kept})


def remembered_plan(memory: Json) -> Plan:
    """The tuning to go on with. A port that was free in the last allocation means nothing in this one."""
    kept = memory.get("plan", {})
    changes = {name: value for name, value in kept.get("changes", {}).items() if name != "master_port"}
    return Plan(
        changes=changes, env={name: value for name, value in kept.get("env", {}).items() if name != "MASTER_PORT"}
    )


def _read(folder: Path) -> Json | None:
    """The stages' memories from the first file that is sound. If none is: None, unless nothing had been saved."""
    events = (event for name in (OLDER_JOURNAL, JOURNAL) for event in read_events(folder / name))
    has_record, saved = False, set()
    for event in events:
        has_record |= event["kind"] == "run_started"
        path = event.get("path") if event["kind"] == "checkpoint" else event.get("resumed_from")
        saved.update([path] if isinstance(path, str) else [])
    for name in STATE_FILES:
        stages = read_json(folder / name).get("stages")
        if isinstance(stages, dict) and stages and all(map(_is_sound, stages.values())):
            text = json.dumps(stages)
            if any(json.dumps(path) in text for path in saved) or not any(map(os.path.exists, saved)):
                return stages
    return {} if has_record and not saved and not (folder / OLDER_JOURNAL).exists() else None


def _is_sound(memory: object) -> bool:
    if not isinstance(memory, dict) or "unfinished" not in memory:
        return False
    if not all(isinstance(memory[name], shape) for name, shape in _SHAPES.items() if name in memory):
        return False
    return all(isinstance(part, dict) for part in memory.get("plan", {}).values())


def _key(command: Command) -> str:
    """The script, a digest of its arguments that have no digits, and one of them all."""
    words = command.script_arguments
    plain = [word for word in words if not any(map(str.isdecimal, word))]
    digests = (f"{zlib.crc32(os.fsencode(' '.join(part))):08x}" for part in (plain, words))
    return " ".join([command.script, *digests])


def _copy(memory: Json) -> Json:
    return dict(json.loads(json.dumps(memory, default=str)))
