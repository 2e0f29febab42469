"""The parent of a supervised command: starts each attempt on the supervisor's word, and ends them if it dies.

The supervisor forks one for the command that it was given (the keeper). Inside a shell script, each launcher or
Python command turns into one as it starts. So every attempt inherits that command's files, limits and working
folder, and the script sees one process that ends once.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import sys

from . import children, link, state, tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_REPORTED_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT, _signal.SIGUSR1, _signal.SIGUSR2)


def hand_over(command: list[str]) -> None:
    """Become the holder of this process's own command line. Returns only if the supervisor cannot be reached."""
    try:
        channel = link.Channel.connect(state.directory)
        request = {"kind": "stage", "argv": command, "env": dict(os.environ), "cwd": os.getcwd()}
        channel.send({**request, "executable": os.readlink("/proc/self/exe")}, wait=True)
    except OSError:
        return
    status = Holder(channel, state.directory, reports_signals=True).serve()
    _exit_with(-_signal.SIGKILL if status is None else status)


def _exit_with(status: int) -> NoReturn:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


class Holder:
    def __init__(self, channel: link.Channel, directory: str, reports_signals: bool) -> None:
        self._channel, self._directory = channel, directory
        self._reports_signals = reports_signals
        self._launches: dict[int, str] = {}
        # Attempts stay in the terminal's process group. The holder leaves it, and so survives a kill of the group.
        self._job_group = os.getpgrp()
        if self._job_group != os.getpid():
            os.setpgid(0, 0)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._handled = [number for number in _REPORTED_SIGNALS if _signal.getsignal(number) != _signal.SIG_IGN]
        for number in (*self._handled, _signal.SIGCHLD):
            _signal.signal(number, lambda number, frame: None)
        _adopt_orphans()

    def serve(self) -> int | None:
        """Return the status to exit with, or None if the supervisor died, in which case nothing is left running."""
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._channel.socket.fileno(), select.POLLIN)
        try:
            while True:
                if self._signals in dict(poller.poll()):
                    self._handle_signals()
                for order in self._channel.receive(0):
                    if order["kind"] == "finish":
                        return int(order["status"])
                    self._start(order)
        except (EOFError, OSError):
            from . import rescue

            rescue.wait_for_saves(self._directory)
            tree.kill_descendants(os.getpid())
            self._reap(report=False)
            rescue.settle(self._directory)
            return None

    def _handle_signals(self) -> None:
        for number in os.read(self._signals, 256):
            if number != _signal.SIGCHLD and self._reports_signals:
                self._channel.send(
                    {"kind": "signal", "signal": number, "delivered": False, "from_script": True}, wait=True
                )
        self._reap(report=True)

    def _reap(self, report: bool) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            event = {"kind": "child_exit", "child": pid, "status": children.exit_status(status)}
            if pid in self._launches:
                event.update(kind="exited", launch=self._launches.pop(pid))
            if report:
                self._channel.send(event, wait=True)

    def _start(self, order: dict[str, Any]) -> None:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, self._handled)
        try:
            pid = os.fork()
        except OSError as error:
            pid = -1
            os.write(2, f"rankwatch: cannot start {order['argv'][0]}: {error.strerror}\n".encode())
        if pid == 0:
            self._become(order, mask)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        if pid < 0:
            self._channel.send({"kind": "exited", "launch": order["launch"], "child": None, "status": 126}, wait=True)
        else:
            self._launches[pid] = order["launch"]
            self._channel.send({"kind": "started", "launch": order["launch"], "child": pid}, wait=True)

    def _become(self, order: dict[str, Any], mask: set[int]) -> NoReturn:
        try:
            _join_group(self._job_group)
            for number in (*self._handled, _signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores the last two
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
            _execute(order["executable"], order["argv"], order["env"])
        except OSError as error:
            sys.stderr.write(f"rankwatch: cannot run {order['argv'][0]!r}: {error.strerror}\n")
            sys.stderr.flush()
        finally:
            os._exit(127)


def _join_group(group: int) -> None:
    try:
        os.setpgid(0, group)
    except OSError:
        return  # its other members have all ended


def _execute(executable: str, argv: list[str], env: dict[str, str]) -> None:
    import errno

    try:
        os.execve(executable, argv, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", executable, *argv[1:]], env)  # a script without a #! line, as shells run it


def _adopt_orphans() -> None:
    """Ranks run in sessions of their own. With this they stay below us when their launcher dies."""
    try:
        import ctypes
    except ImportError:
        return  # orphaned ranks still end themselves: see rank._end_with_supervisor
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
