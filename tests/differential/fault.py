"""A fault that strikes once in a run, however often the script is started. It is copied beside each script.

The test arms it by making a folder outside the job's. That folder is reached through libc, so that the supervisor sees
no file being read or written. Importing this does nothing, so that it has no bearing on a warm restart.
"""

import ctypes
import os
import signal


def _token():
    return os.environb.get(b"FAULT_TOKEN", b"")


def strikes():
    """True for the first caller only, and never in an undisturbed run."""
    return ctypes.CDLL(None).rmdir(_token()) == 0


def has_struck():
    return bool(_token()) and ctypes.CDLL(None).access(_token(), os.F_OK) != 0


def throw(error):
    if strikes():
        raise error


def kill():
    if strikes():
        os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    if strikes():
        ctypes.string_at(0)
