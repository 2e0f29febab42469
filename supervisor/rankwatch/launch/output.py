"""Relay the job's output byte for byte, let readers see it, and put our own lines on standard error."""

from __future__ import annotations

import contextlib
import fcntl
import os
import queue
import select
import termios
import threading
import time
from typing import Callable

from rankwatch.text import printable

Reader = Callable[[bytes, str], None]

_CHUNK = 1 << 18
_F_SETPIPE_SZ = 1031
_BLOCKED_AFTER = 0.5
_MOST_QUEUED_MESSAGES = 1000


class _Stream:
    """One of our standard streams, and the pipe or terminal that the job gets in its place."""

    def __init__(self, target: int, name: str) -> None:
        self.target, self.name = target, name
        self.source, self.job_end = self._open()
        self.busy = False
        self.writing_since: float | None = None
        self.at_line_start = True
        self.ended = False
        self._broken = False
        self._lock = threading.Lock()

    def _open(self) -> tuple[int, int]:
        if os.isatty(self.target):
            with contextlib.suppress(OSError, termios.error):
                ours, theirs = os.openpty()
                modes = termios.tcgetattr(self.target)
                modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n; once is enough
                termios.tcsetattr(theirs, termios.TCSANOW, modes)
                return ours, theirs
        ours, theirs = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(ours, _F_SETPIPE_SZ, _CHUNK)
        return ours, theirs

    def copy_window_size(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.source, termios.TIOCSWINSZ, fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8)))

    def has_data(self, wait: bool = False) -> bool:
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        return any(events & select.POLLIN for _, events in poller.poll(None if wait else 0))

    def write(self, data: bytes, own_line: bool = False) -> None:
        with self._lock:
            if own_line and not self.at_line_start:
                data = b"\n" + data
            self.at_line_start = data.endswith(b"\n")
            self.writing_since = time.monotonic()
            rest = memoryview(data)
            while rest and not self._broken:
                try:
                    rest = rest[os.write(self.target, rest) :]
                except BlockingIOError:
                    select.select([], [self.target], [])
                except OSError as error:
                    # Output that nobody can read is dropped: a closed pipe or a full disk must not end the job.
                    self._broken = isinstance(error, BrokenPipeError)
                    break
            self.writing_since = None


class Output:
    def __init__(self) -> None:
        # One channel for both keeps their order where they lead to the same place.
        merged = os.path.samestat(os.fstat(1), os.fstat(2))
        self._streams = [_Stream(1, "stdout")] if merged else [_Stream(1, "stdout"), _Stream(2, "stderr")]
        self._readers: list[Reader] = []
        self._messages: queue.Queue[bytes] = queue.Queue(_MOST_QUEUED_MESSAGES)
        self.bytes_relayed = 0
        self.copy_window_size()

    def give_to_job(self) -> None:
        """In the process that will start the job."""
        os.dup2(self._streams[0].job_end, 1)
        os.dup2(self._streams[-1].job_end, 2)
        for stream in self._streams:
            os.close(stream.source)
            os.close(stream.job_end)

    def start(self) -> None:
        for stream in self._streams:
            os.close(stream.job_end)
            threading.Thread(target=self._relay, args=(stream,), name=stream.name, daemon=True).start()
        threading.Thread(target=self._print_messages, name="messages", daemon=True).start()

    def add_reader(self, reader: Reader) -> None:
        self._readers = [*self._readers, reader]

    def remove_reader(self, reader: Reader) -> None:
        self._readers = [other for other in self._readers if other != reader]

    def say(self, text: str) -> None:
        """Never blocks. Lines that do not start with `rankwatch:` or a space are made to."""
        first, *rest = text.split("\n")
        lines = [first if first.startswith("rankwatch: ") else f"rankwatch: {first}"]
        lines += [line if line.startswith(("rankwatch: ", "  ")) else f"  {line}" for line in rest]
        with contextlib.suppress(queue.Full):
            self._messages.put_nowait("".join(printable(line) + "\n" for line in lines).encode())

    def copy_window_size(self) -> None:
        for stream in self._streams:
            stream.copy_window_size()

    @property
    def blocked(self) -> bool:
        now = time.monotonic()
        return any(now - (stream.writing_since or now) > _BLOCKED_AFTER for stream in self._streams)

    @property
    def drained(self) -> bool:
        """Whether all that the job has written, and all that we have said, is out."""
        pending = any(not stream.ended and (stream.has_data() or stream.busy) for stream in self._streams)
        return not pending and not self._messages.unfinished_tasks

    def _relay(self, stream: _Stream) -> None:
        while stream.has_data(wait=True):
            stream.busy = True
            try:
                data = os.read(stream.source, _CHUNK)
            except OSError:  # how a terminal says that its other end is closed
                break
            if not data:
                break
            self.bytes_relayed += len(data)
            stream.write(data)
            for reader in self._readers:
                reader(data, stream.name)
            stream.busy = False
        stream.ended = True

    def _print_messages(self) -> None:
        while True:
            self._streams[-1].write(self._messages.get(), own_line=True)
            self._messages.task_done()
