"""The connection to the supervisor: one JSON object a line, both ways. Losing it costs nothing but monitoring."""

from __future__ import annotations

import _socket
import _thread
import json
import os
import sys
import time

from . import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SOCKET_NAME = "socket"
# A suspended supervisor reads nothing; past this many bytes its events are dropped, so that the job never waits.
_BACKLOG_LIMIT = 4 << 20


class _Socket(_socket.socket):
    def __del__(self) -> None:
        """Stay open until the process ends, and without a ResourceWarning in the job's output."""


class Channel:
    def __init__(self, socket: _socket.socket, unread: bytes = b"") -> None:
        self.socket = socket
        self._unread = unread
        self._unsent = b""
        self._lock = _thread.RLock()  # a signal handler may emit while its own thread is sending

    @classmethod
    def connect(cls, directory: str) -> Channel:
        socket = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            socket.settimeout(None)
            socket.connect(os.path.join(directory, SOCKET_NAME))
        except OSError:
            socket.close()
            raise
        return cls(socket)

    def send(self, message: dict[str, Any], wait: bool = False) -> None:
        line = json.dumps(message, default=str, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            if len(self._unsent) < _BACKLOG_LIMIT:
                self._unsent += line
            flags = _socket.MSG_NOSIGNAL | (0 if wait else _socket.MSG_DONTWAIT)
            while self._unsent:
                data, self._unsent = self._unsent, b""
                try:
                    sent = self.socket.send(data, flags)
                except BlockingIOError:
                    self._unsent = data + self._unsent
                    return
                self._unsent = data[sent:] + self._unsent

    def receive(self, timeout: float | None) -> list[dict[str, Any]]:
        """The messages that arrive within `timeout`; EOFError once the other end is gone."""
        import select

        poller = select.poll()
        poller.register(self.socket.fileno(), select.POLLIN)
        if not poller.poll(None if timeout is None else max(timeout, 0) * 1000):
            return []
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]


channel: Channel | None = None
_unreachable = False
_attempt = ""
_environment: dict[bytes, bytes] = {}  # as the supervisor last heard it


def join_attempt() -> None:
    """Note whose process this is, before the script can change the environment."""
    global _attempt
    _attempt = os.environ.get(state.ATTEMPT, "")


def emit(kind: str, **fields: Any) -> None:
    """Send an event, connecting first if need be. Never raises and never blocks."""
    global channel, _unreachable
    # Once Python is finalizing, the probe's thread is frozen, perhaps holding the channel's lock.
    if _unreachable or sys.is_finalizing():
        return
    try:
        if channel is None:
            channel = Channel.connect(state.directory)
            channel.send(_hello())
        _report_environment(channel)
        channel.send({"kind": kind, "t": time.time(), "at": time.monotonic(), **fields})
    except OSError:
        _unreachable = True


def _report_environment(channel: Channel) -> None:
    """Ahead of any event that could quote them: the variables that the script has set, of which some are secrets."""
    global _environment
    current = getattr(os.environ, "_data", _environment)  # comparing os.environ itself would decode every entry
    if current != _environment:
        current = dict(current)
        new = {os.fsdecode(name): os.fsdecode(value) for name, value in current.items() - _environment.items()}
        channel.send({"kind": "secrets", "environment": new})
        _environment = current


def introduce_again() -> None:
    """A spare has been released, and is from now on a process of the attempt."""
    try:
        if channel is not None:
            channel.send(_hello())
    except OSError:
        return


def _hello() -> dict[str, Any]:
    return {
        "kind": "hello",
        "launch": _attempt,
        "role": state.role,
        "rank": state.rank,
        "parent": os.getppid(),
        "outermost": os.environ.get(state.OUTERMOST) == str(os.getpid()),
        "executable": sys.executable,
    }


def _forget_in_child() -> None:
    # The supervisor learns of a death when the socket closes, so no child may keep it open.
    global channel
    if channel is not None:
        channel.socket.close()
        channel = None
    state.role = "other"


os.register_at_fork(after_in_child=_forget_in_child)
