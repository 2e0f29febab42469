"""Read the stacks that `faulthandler` writes for the probe, on request or at a fatal signal."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import time

from rankwatch.model import Frame
from rankwatch.probe import stacks, tree

_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_LARGEST_DUMP = 1 << 18
_ANSWER_WAIT = 0.5
_KEPT_AFTER_DEATH = 300.0


def request_stack(directory: str, pid: int) -> list[Frame]:
    """The main thread's stack, outermost first; empty if the process does not answer."""
    try:
        with open(stacks.dump_path(directory, pid), "r+b", buffering=0) as file:
            header = file.readline()
            listener, main_thread = header.decode().split()
            if tree.stat_fields(pid)[0] in b"TtZX":
                return []
            file.truncate(len(header))
            _signal_thread(pid, int(listener))
            deadline, text = time.monotonic() + _ANSWER_WAIT, ""
            while time.monotonic() < deadline:
                time.sleep(0.003)
                more = (file.read(_LARGEST_DUMP) or b"").decode(errors="replace")
                if not more and main_thread in text:
                    break
                text += more
    except (OSError, ValueError, IndexError, KeyError):
        return []
    return _frames_of(main_thread, text)


def fatal_dump(directory: str, pid: int) -> str:
    with contextlib.suppress(OSError), open(stacks.dump_path(directory, pid), errors="replace") as file:
        _, marker, rest = file.read(_LARGEST_DUMP).partition("Fatal Python error")
        return marker + rest
    return ""


def tidy(directory: str) -> None:
    """Remove the files of processes long gone, and keep age-based cleaners away from the rest."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(directory):
            pid, _, ending = entry.name.partition(".")
            if ending not in ("stacks", "rank") or tree.is_running(int(pid)):
                os.utime(entry.path)
            elif time.time() - entry.stat().st_mtime > _KEPT_AFTER_DEATH:
                os.unlink(entry.path)


def _signal_thread(pid: int, thread: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syscall(_TGKILL[os.uname().machine], pid, thread, stacks.DUMP_SIGNAL):
        raise OSError(ctypes.get_errno(), "tgkill")


def _frames_of(thread: str, dump: str) -> list[Frame]:
    frames = []
    for line in dump.partition(thread)[2].split("\n")[1:]:
        match = _FRAME.fullmatch(line)
        if match is None:
            break
        file, function = _unescape(match[1]), _unescape(match[3])
        number = int(match[2]) if match[2].isdecimal() else 0
        if not file.startswith(stacks.PROBE_FOLDER):
            frames.append(Frame(file, number, function, linecache.getline(file, number).strip()[:200]))
    linecache.clearcache()
    return frames[::-1]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)


def crashed_stack(dump: str) -> list[Frame]:
    """The main thread's stack in the dump of a fatal signal, which lists that thread last."""
    threads = re.findall(r"hread (0x[0-9a-f]+)", dump)
    return _frames_of(threads[-1], dump) if threads else []
