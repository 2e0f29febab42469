"""The keeper: a child of the supervisor, above the whole job, that ends it even after a `kill -9` of the supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket

from rankwatch.launch import signals
from rankwatch.launch.output import Output
from rankwatch.probe.holder import Holder
from rankwatch.probe.link import Channel

_LONGEST_FOLDER = 70  # a socket's whole path must fit in 108 bytes


def make_private_folder() -> str:
    """For the socket and the stack dumps: on this node, whatever happens to the run folder."""
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm", "/var/tmp"):
        if os.path.isabs(parent) and len(os.fsencode(parent)) < _LONGEST_FOLDER:
            folder = os.path.join(parent, ".rankwatch-" + os.urandom(6).hex())  # so that `rm -rf *` misses it
            try:
                os.mkdir(folder, 0o700)
            except OSError:
                continue
            with contextlib.suppress(OSError):  # systemd's cleaner leaves a locked folder alone
                fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            return folder
    raise OSError("no temporary folder is writable: set TMPDIR to one with a short path")


def start_keeper(output: Output, private_folder: str) -> tuple[int, socket.socket]:
    """Fork it; so call this before any thread exists. Returns its pid and the connection to it."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            output.give_to_job()
            holder = Holder(Channel(theirs), private_folder, is_keeper=True)
            holder.take_over_output = output.hand_on
            signals.release_signals()
            holder.serve()
            output.hand_on()
            shutil.rmtree(private_folder, ignore_errors=True)
        finally:
            os._exit(0)
    theirs.close()
    return pid, ours
