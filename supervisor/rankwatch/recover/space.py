"""After `disk_full`: say which file system is full, and restart only once it has room again."""

from __future__ import annotations

import errno
import os
import re
import time
from dataclasses import dataclass, replace

from rankwatch.feature import Feature, Job
from rankwatch.model import Evidence, Verdict
from rankwatch.recover.plan import Plan
from rankwatch.text import duration, size
from rankwatch.watch.state import Event

_LEAST_ROOM = 64 << 20
_TRIAL_BYTES = 1 << 20
_MOST_FILES = 10_000
_CHECK_EVERY = 1.0
_QUOTED_PATH = re.compile(r"(?:No space left on device|quota exceeded): '([^']+)'")


@dataclass(frozen=True)
class Shortage:
    folder: str
    needed: int  # bytes
    text: str


class DiskSpace(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._saving: str | None = None
        self._checkpoint: str | None = None
        self._shortage: Shortage | None = None

    def on_event(self, event: Event) -> None:
        if event["kind"] == "pulse":
            self._saving = event.get("saving") or self._saving
        elif event["kind"] == "checkpoint":
            self._checkpoint = event["path"]

    def refine(self, verdict: Verdict) -> Verdict:
        self._shortage = self._find_shortage(verdict) if verdict.cause == "disk_full" else None
        if self._shortage is None:
            return verdict
        return replace(verdict, evidence=[*verdict.evidence, Evidence(self._shortage.text, "file system")])

    def carry_out(self, plan: Plan) -> None:
        shortage, patience = self._shortage, self.job.settings.max_disk_wait
        if shortage is None or plan.action != "restart" or lack_of_room(shortage.folder, shortage.needed) is None:
            return
        self.job.say(f"waiting up to {duration(patience)} for {size(shortage.needed)} of space in {shortage.folder}")
        deadline = time.monotonic() + patience
        while (lack := lack_of_room(shortage.folder, shortage.needed)) is not None:
            if time.monotonic() >= deadline:
                plan.stop(f"no space came back within {duration(patience)} (max_disk_wait): {lack}")
                return
            self.job.wait_for(lambda: False, _CHECK_EVERY)
            if self.job.stop_signal is not None:
                plan.stop("it was stopped while waiting for disk space")
                return
        self.job.say(f"there is space in {shortage.folder} again")

    def _find_shortage(self, verdict: Verdict) -> Shortage | None:
        """Most errors do not name the file, so each place where the job writes is tried, the likeliest first."""
        cwd = next((rank.cwd for rank in self.job.attempt.ranks.values()), "") or os.getcwd()
        named = [path for entry in verdict.evidence for path in _QUOTED_PATH.findall(entry.text)]
        checkpoints = [self._saving, self._checkpoint, self.job.settings.checkpoint_dir]
        for path in named or [*checkpoints, cwd, os.environ.get("TMPDIR", "/tmp")]:
            if not path:
                continue
            folder = _nearest_folder(os.path.join(cwd, path))
            holds_checkpoints = self._checkpoint and _device(folder) == _device(self._checkpoint)
            checkpoint_size = _size_on_disk(self._checkpoint) if self._checkpoint and holds_checkpoints else 0
            needed = max(checkpoint_size, min(_LEAST_ROOM, _space(folder)[1] // 10))
            lack = lack_of_room(folder, needed)
            if lack is not None:
                return Shortage(folder, needed, lack)
        return None


def lack_of_room(folder: str, needed: int) -> str | None:
    """Why `needed` bytes cannot be written there, or None if nothing says so."""
    import tempfile

    free, total = _space(folder)
    if total and free < needed:
        return f"{folder} has {size(free)} free of {size(total)}"
    try:
        # Only a real write shows a quota, or a file system out of inodes.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(bytes(min(needed, _TRIAL_BYTES)))
            os.fsync(trial.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"A trial write in {folder} failed: {error.strerror}"
    return None


def _nearest_folder(path: str) -> str:
    path = os.path.abspath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _device(path: str) -> int:
    return os.stat(_nearest_folder(path)).st_dev


def _space(folder: str) -> tuple[int, int]:
    """The free bytes and the size of its file system; zeros if it does not tell."""
    try:
        usage = os.statvfs(folder)
    except OSError:
        return 0, 0
    return usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize


def _size_on_disk(path: str) -> int:
    files = [path]
    for folder, _, names in os.walk(path):
        files += [os.path.join(folder, name) for name in names]
        if len(files) > _MOST_FILES:
            break
    try:
        return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    except OSError:
        return 0
