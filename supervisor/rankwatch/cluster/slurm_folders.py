"""Choose a run folder in a SLURM job, so that the tasks of one command share it, in this allocation and the next.

A job may run several commands, in turn or at once, and its tasks cannot talk to each other yet. So they settle it by
claims: symbolic links whose target is a short text. Making one is atomic on every shared file system, and the first
stands. Where nodes share no file system, each comes to the same answer alone.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from rankwatch.cluster.placement import Placement
from rankwatch.cluster.slurm import Slurm
from rankwatch.launch.command import Command
from rankwatch.report.run_folder import JOURNAL, NODES, REPORT, RUNS, make_run_folder, read_json

_CLAIMS = ".claims"


def place_in_job(command: Command, slurm: Slurm, run_dir: str | None) -> Placement:
    base = Path(run_dir or RUNS / f"slurm-{slurm.job_name}").absolute()
    member, launch = slurm.task_index, str(slurm.step_id)
    node_rank = command.option("node-rank") or ""
    if slurm.tasks == 1 and node_rank.isdecimal() and (command.option("nnodes") or "1") != "1":
        member, launch = int(node_rank), "loop"  # the script starts a step for each node
    number, continued = 1, False
    with contextlib.suppress(OSError):  # the recorder will say what is wrong with the folder
        if run_dir and slurm.job_name != slurm.job_id and not _Claims(base).make(slurm.array_id, slurm.job_id):
            base /= f"slurm-{slurm.job_name}"  # another task of the array was given the same folder
        number, continued = _Choice(base, command, slurm, inside=bool(run_dir)).settle(launch, member)
    folder = _numbered(base, number, inside=bool(run_dir))
    if member:
        with contextlib.suppress(OSError):
            make_run_folder(folder)
        folder = folder / NODES / str(member)
    return Placement(folder, continued and os.path.exists(folder / JOURNAL))


def _numbered(base: Path, number: int, inside: bool) -> Path:
    if number == 1:
        return base
    return base / f"run-{number}" if inside else base.with_name(f"{base.name}-{number}")


class _Claims:
    def __init__(self, base: Path) -> None:
        make_run_folder(base)
        self._folder = base / _CLAIMS
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def make(self, name: str, text: str) -> bool:
        """Whether the claim is now `text`."""
        with contextlib.suppress(FileExistsError):
            os.symlink(text, self._folder / name)
        return self.read(name) == text

    def read(self, name: str) -> str:
        try:
            return os.readlink(self._folder / name)
        except FileNotFoundError:
            return ""


class _Choice:
    def __init__(self, base: Path, command: Command, slurm: Slurm, inside: bool) -> None:
        self._base, self._inside = base, inside
        self._claims = _Claims(base)
        self._job = slurm.job_id
        self._allocation = f"{slurm.job_id}.{slurm.restart_count}"
        self._script = _digest([command.script])
        self._arguments = _digest(command.script_arguments)

    def settle(self, step: str, member: int) -> tuple[int, bool]:
        """The folder's number, and whether an earlier allocation used it."""
        # A task may itself be a script that runs several commands.
        own = os.urandom(6).hex()
        turn = next(n for n in itertools.count() if self._claims.make(f"{self._allocation}.{step}.{n}.{member}", own))
        launch = f"{step}.{turn}"
        chosen = f"{self._allocation}.{launch}"
        if not self._claims.read(chosen):
            free = (n for n in self._candidates(launch) if self._claims.make(f"{self._allocation}-{n}", launch))
            number = next(free)
            self._claims.make(f"{self._job}-{number}", f"{self._script} {self._arguments} {launch}")
            self._claims.make(f"{self._job}-{number}.began", self._allocation)
            self._claims.make(chosen, str(number))
        number = int(self._claims.read(chosen))
        return number, self._claims.read(f"{self._job}-{number}.began") != self._allocation

    def _candidates(self, launch: str) -> Iterator[int]:
        """The same command's folder; then that of the same script at the same point in the job; then a new one."""
        earlier = {}
        for number in itertools.count(1):
            if not (text := self._claims.read(f"{self._job}-{number}")):
                break
            if self._claims.read(f"{self._job}-{number}.began") not in ("", self._allocation):
                earlier[number] = text.split()
        yield from (n for n, words in earlier.items() if words[:2] == [self._script, self._arguments])
        # Job scripts put the master's address, or the newest checkpoint, among the arguments.
        yield from (n for n, words in earlier.items() if words[::2] == [self._script, launch] and self._unfinished(n))
        yield from (n for n in itertools.count(1) if n not in earlier)

    def _unfinished(self, number: int) -> bool:
        return read_json(_numbered(self._base, number, self._inside) / REPORT).get("outcome") != "succeeded"


def _digest(words: list[str]) -> str:
    return f"{zlib.crc32(os.fsencode(chr(0).join(words))):08x}"
