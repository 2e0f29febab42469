"""Hand messages to a program, in order and in the background, without ever depending on it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Callable

from rankwatch.text import duration

TIME_LIMIT = 30.0

_MOST_WAITING = 16
# Leads the receiver's process group, and kills it when our end of a pipe closes: also if we die by SIGKILL.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -9 0")


class Receiver:
    """`on_error` gets the reason for the first message that was not delivered, perhaps on another thread."""

    def __init__(self, argv: Sequence[str], on_error: Callable[[str], None], time_limit: float = TIME_LIMIT) -> None:
        self._argv = list(argv)
        self._on_error = on_error
        self._time_limit = time_limit
        self._waiting: deque[tuple[bytes, Mapping[str, str]]] = deque()
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._closed = threading.Event()
        self._failed = False

    def send(self, data: bytes, env: Mapping[str, str]) -> None:
        with self._lock:
            self._waiting.append((data, env))
            overflows = len(self._waiting) > _MOST_WAITING
            if overflows:
                self._waiting.popleft()
            if self._sender is None:
                self._sender = threading.Thread(target=self._send_all, name="rankwatch-notify", daemon=True)
                self._sender.start()
        if overflows:
            self._fail("it is too slow, so older messages were dropped")

    def close(self, deadline: float) -> None:
        """Give what has been sent until `deadline`, on the monotonic clock, and then end the program."""
        sender = self._sender
        if sender:
            sender.join(max(0.0, deadline - time.monotonic()))
            self._closed.set()
            if sender.is_alive():
                self._fail("it had not finished when the job ended")
                sender.join(0.5)

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._closed.is_set():
                    self._sender = None
                    return
                data, env = self._waiting.popleft()
            try:
                problem = self._run(data, env)
            except (OSError, ValueError) as error:
                problem = f"cannot start {self._argv[0]}: {getattr(error, 'strerror', None) or error}"
            if problem and not self._closed.is_set():
                self._fail(problem)

    def _fail(self, reason: str) -> None:
        with self._lock:
            first, self._failed = not self._failed, True
        if first:
            self._on_error(reason)

    def _run(self, data: bytes, env: Mapping[str, str]) -> str | None:
        """Returns what went wrong, if anything."""
        with contextlib.ExitStack() as cleanup:

            def pipe() -> tuple[int, int]:
                ends = os.pipe()
                for end in ends:
                    cleanup.callback(os.close, end)
                return ends

            null = os.open(os.devnull, os.O_RDWR)
            cleanup.callback(os.close, null)
            guard = _spawn(_GUARD, {}, (pipe()[0], null, null), group=0)
            children = [guard]
            cleanup.callback(_end_group, guard, children)
            (stdin, feed), (errors, stderr) = pipe(), pipe()
            children.append(_spawn(self._argv, env, (stdin, null, stderr), group=guard))
            os.dup2(null, stderr, inheritable=False)  # closes our copy, so that we see the program close its own
            os.set_blocking(feed, False)

            deadline, printed, silent, status = time.monotonic() + self._time_limit, b"", False, None
            # What it left running in the background holds its standard error, and is waited for too.
            while status is None or not silent:
                if self._closed.is_set() or time.monotonic() > deadline:
                    return None if status == 0 else f"it did not finish within {duration(self._time_limit)}"
                poller = select.poll()
                if not silent:
                    poller.register(errors, select.POLLIN)
                if data:
                    poller.register(feed, select.POLLOUT)
                for ready, _ in poller.poll(20 if silent else 100):
                    if ready == errors:
                        chunk = os.read(errors, 1 << 16)
                        printed, silent = (printed + chunk)[-2000:], not chunk
                        time.sleep(0.01 if chunk else 0)  # a flood must not cost the supervisor a core
                    elif not (data := data[os.write(feed, data) :]):
                        os.dup2(null, feed, inheritable=False)
                if status is None and (status := _exit_status(children[1], os.WNOHANG)) is not None:
                    del children[1]
        if status == 0:
            return None
        ending = f"exit status {status}" if status > 0 else f"signal {-status}"
        last_words = printed.decode(errors="replace").strip().splitlines()[-1:]
        return f"{last_words[0]} ({ending})" if last_words else ending


def _spawn(argv: Sequence[str], env: Mapping[str, str], streams: tuple[int, int, int], group: int) -> int:
    # subprocess can put a child in another's process group only from Python 3.11.
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(streams)]
    restored = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(
        argv[0], [*argv], env, file_actions=actions, setpgroup=group, setsigmask=(), setsigdef=restored
    )


def _exit_status(pid: int, options: int = 0) -> int | None:
    try:
        ended, status = os.waitpid(pid, options)
    except ChildProcessError:  # reaped for us, as when SIGCHLD is ignored
        return 0
    return os.waitstatus_to_exitcode(status) if ended else None


def _end_group(group: int, children: list[int]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    for pid in children:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)  # it may have left the group
        _exit_status(pid)
