"""Tell a running supervisor from a dead one, on its own host or from another that shares the run folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from rankwatch.model import Json
from rankwatch.probe import tree
from rankwatch.report.run_folder import JOURNAL, STATUS_FILE, read_json

PATIENCE = 8.0  # how long another host waits for a heartbeat

_FRESH = 10.0
_LARGEST_SKEW = 2 * 86400.0
_JOURNAL_TAIL = 1 << 16
_LIFE_EVENTS = ("run_started", "run_ended", "suspended", "continued")


def own_identity() -> Json:
    """What tells this process from a later one with its pid, and this machine from another with its name."""
    process = _process(os.getpid())
    return {"pid": os.getpid(), "pid_space": _pid_space(), "start_ticks": process[1] if process else None}


def supervisor_state(run_dir: str | Path, patience: float = PATIENCE) -> str:
    """`running`, `suspended`, `dead` or `ended`. From another host, `dead` can take `patience` seconds to tell."""
    return supervisor_states([Path(run_dir)], patience)[0]


def supervisor_states(folders: Sequence[Path], patience: float = PATIENCE) -> list[str]:
    """The state of each node's supervisor, waiting for all of them at once."""
    beats = [_last_beat(folder) for folder in folders]
    states = [_state_at_sight(folder, beat) for folder, beat in zip(folders, beats)]
    # An old file may only mean that the clocks differ. Whether it changes does not depend on any clock.
    deadline = time.monotonic() + patience
    while None in states and time.monotonic() < deadline:
        time.sleep(0.1)
        for index, folder in enumerate(folders):
            if states[index] is None and _last_beat(folder) != beats[index]:
                states[index] = _state_at_sight(folder, time.time())
    return [state or "dead" for state in states]


def _state_at_sight(folder: Path, beat: float | None) -> str | None:
    """None if only waiting for a heartbeat can tell."""
    status = read_json(folder / STATUS_FILE)
    supervisor = status.get("supervisor")
    supervisor = supervisor if isinstance(supervisor, dict) else {}
    events = _life_events(folder)
    last = events[-1]["kind"] if events else None
    if last == "run_ended":
        return "ended"
    start = next((event for event in reversed(events) if event["kind"] == "run_started"), None)
    if start and (start.get("pid"), start.get("host")) != (supervisor.get("pid"), status.get("host")):
        # There is no status file yet, or it is from before a requeue.
        if start.get("host") == socket.gethostname():
            return _local_state(start.get("pid"), started_by=start.get("t"))
    elif status.get("state") == "ended":
        return "ended"
    elif supervisor.get("pid_space") and supervisor["pid_space"] == _pid_space():
        return _local_state(supervisor.get("pid"), start_ticks=supervisor.get("start_ticks"))
    if last == "suspended":
        return "suspended"
    if beat is None or time.time() - beat > _LARGEST_SKEW:
        return "dead"
    return "running" if abs(time.time() - beat) < _FRESH else None


def _local_state(pid: object, start_ticks: object = None, started_by: object = None) -> str:
    process = _process(pid) if isinstance(pid, int) else None
    if process is None or process[0] in "ZX" or start_ticks not in (None, process[1]):
        return "dead"
    if isinstance(started_by, (int, float)):
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        if booted + process[1] / os.sysconf("SC_CLK_TCK") > started_by + 2:
            return "dead"
    return "suspended" if process[0] == "T" else "running"


def _process(pid: int) -> tuple[str, int] | None:
    """The state's letter, and the start in ticks since boot, which no change of the clock moves."""
    fields = tree.stat_fields(pid)
    return (fields[0].decode(), int(fields[19])) if len(fields) > 19 else None


def _pid_space() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _last_beat(folder: Path) -> float | None:
    times = []
    for name in (STATUS_FILE, JOURNAL):
        # Opening a file makes NFS ask the server; a bare stat may answer from its cache for a minute.
        with contextlib.suppress(OSError), open(folder / name, "rb") as file:
            times.append(os.fstat(file.fileno()).st_mtime)
    return max(times, default=None)


def _life_events(folder: Path) -> list[Json]:
    """The supervisor's latest starts, ends and pauses, oldest first."""
    try:
        with open(folder / JOURNAL, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _JOURNAL_TAIL))
            lines = file.read(_JOURNAL_TAIL).splitlines()
    except OSError:
        return []
    events = []
    for line in lines:
        if any(kind.encode() in line for kind in _LIFE_EVENTS):
            with contextlib.suppress(ValueError):
                event = json.loads(line)
                if isinstance(event, dict) and event.get("kind") in _LIFE_EVENTS:
                    events.append(event)
    return events
