"""Start and watch real jobs: shared by the benchmarks and the chaos script."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
BIN = Path(sys.executable).parent


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Tail:
    """The whole lines of a growing file, each parsed once."""

    def __init__(self, path: Path, parse: Callable[[str], Any]) -> None:
        self._path, self._parse, self._offset = path, parse, 0
        self._rows: list[Any] = []

    def read(self) -> list[Any]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            whole = b"".join(file.read().rpartition(b"\n")[:2])
            self._offset += len(whole)
            self._rows += [self._parse(line) for line in whole.decode().splitlines() if line]
        return self._rows


class Job:
    """A command run in `folder`. Leaving the `with` block kills whatever it has started."""

    def __init__(self, folder: Path, command: list[Any], **variables: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._mark = os.urandom(8).hex()
        self._journal = Tail(folder / "run/journal.jsonl", json.loads)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RANKWATCH_", "PET_"))}
        env.update(PATH=f"{BIN}:{env['PATH']}", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", JOB_MARK=self._mark)
        env.update(RANKWATCH_RUN_DIR="run", **{name: str(value) for name, value in variables.items()})
        with (folder / "output").open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.started = time.monotonic()
            self.process = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **streams)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *error: object) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("JOB_MARK") == self._mark:
                    found.append(process)
        return found

    def events(self, kind: str, attempt: int | None = None) -> list[dict[str, Any]]:
        events = self._journal.read()
        return [event for event in events if event["kind"] == kind and attempt in (None, event.get("attempt"))]

    def report(self) -> dict[str, Any]:
        return json.loads((self.folder / "run/report.json").read_text())

    def wait_for(self, condition: Callable[[], T], what: str, timeout: float = 600, poll: float = 0.05) -> T:
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            if ended or time.monotonic() > deadline:
                tail = (self.folder / "output").read_text(errors="replace")[-3000:]
                raise RuntimeError(f"{'the job ended' if ended else 'time ran out'} before {what}:\n{tail}")
            time.sleep(poll)
