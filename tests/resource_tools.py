"""Real limits for a test's job, and a stand-in for the attempt loop for tests of one feature."""

import contextlib
import os
import re
import subprocess
import time
import uuid
from types import SimpleNamespace

import pytest

from harness import BIN, wait_until
from rankwatch.recover.plan import Plan
from rankwatch.settings import Settings
from rankwatch.watch.cgroups import MemoryScope
from rankwatch.watch.state import AttemptState

MIB = 1 << 20
_OOM_FILES = ("memory.oom_control", "memory.events")


class Cgroup:
    def __init__(self, folder):
        self.folder = folder

    def limit(self, count):
        v1 = (self.folder / "memory.limit_in_bytes").exists()
        (self.folder / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(count))
        with contextlib.suppress(OSError):
            (self.folder / ("memory.swappiness" if v1 else "memory.swap.max")).write_text("0")

    def oom_kills(self):
        text = "".join(path.read_text() for path in self.folder.iterdir() if path.name in _OOM_FILES)
        return int(re.search(r"oom_kill (\d+)", text)[1])

    def program(self, *words):
        """A command's first words, for running it in this cgroup."""
        return ("sh", "-c", 'echo $$ > "$0" && exec "$@"', self.folder / "cgroup.procs", *words)


@contextlib.contextmanager
def memory_cgroup(limit):
    """A new cgroup below this process's own."""
    folders = MemoryScope().folders
    if not folders:
        pytest.skip("no memory cgroup")
    cgroup = Cgroup(folders[0] / f"rankwatch-test-{uuid.uuid4().hex[:8]}")

    def removed():
        with contextlib.suppress(OSError):
            cgroup.folder.rmdir()
        return not cgroup.folder.exists()

    try:
        try:
            cgroup.folder.mkdir()
            cgroup.limit(limit)
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error.strerror}")
        yield cgroup
    finally:
        wait_until(removed, "the cgroup to empty", timeout=60)


def with_tmpfs(place, size, program=BIN / "rankwatch"):
    """A command's first words, for running it with a small file system at `place` that only it sees."""
    unshare = ("unshare", "--mount") if os.geteuid() == 0 else ("unshare", "--mount", "--map-root-user")
    words = (*unshare, "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', str(place))
    try:
        subprocess.run([*words, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot mount in a private namespace")
    return (*words, program)


def srun_task(index, count):
    """What srun gives one of `count` tasks on a single node."""
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_JOB_NODELIST": "node1", "SLURM_STEP_NODELIST": "node1"}
    counts = dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), str(count))
    return {**job, **counts, "SLURMD_NODENAME": "node1", "SLURM_PROCID": str(index), "SLURM_LOCALID": str(index)}


class RecordingJob:
    def __init__(self, env=None, **settings):
        self.settings = Settings(**settings)
        self.command = SimpleNamespace(env=env or {}, kind="launcher", launcher=None)
        self.attempt = AttemptState(1, Plan(), time.monotonic())
        self.host, self.memory = "node1", {}
        self.said, self.findings, self.ended = [], {}, []

    def emit(self, kind, **fields):
        event = {"kind": kind, "at": time.monotonic(), **fields}
        self.attempt.apply(event)
        return event

    def say(self, text):
        self.said.append(text)

    def warn(self, finding, key=""):
        self.findings[finding.kind, key] = finding

    def end_attempt(self, verdict, began_at=None):
        self.ended.append(verdict)

    def add_rank(self, rank, pid, **pulse):
        self.emit("hello", pid=pid, role="rank", parent=1, executable="python", rank=rank)
        names = {"script": "train.py", "arguments": [], "cwd": "", "variables": {}}
        self.emit("rank", pid=pid, rank=rank, local_rank=rank, world_size=None, **names)
        self.emit("pulse", pid=pid, progress={"steps": 0}, **pulse)
