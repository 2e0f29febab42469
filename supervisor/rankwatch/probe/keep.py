"""Keep a file that the script is about to overwrite or delete. The supervisor uses the naming too.

A kept copy is a hard link whose name follows from the file's path and signature, so whoever knows what a checkpoint
consisted of can find its parts again, on any node.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import zlib

FOLDER_NAME = ".rankwatch-kept"
_LARGEST_COPY = 1 << 20
_TENSOR_FILE = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|distcp|pkl|pickle|tar|torch|chkpt|npz|metadata)$")
_TEMPORARY = re.compile(r"(^|[._-])(te?mp|partial|incomplete)($|[._\d-])|\.(part|new)$|~$|^tmp\w{8}$", re.IGNORECASE)
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def holds_tensors(path: str) -> bool:
    return _TENSOR_FILE.search(path) is not None


def is_temporary(path: str) -> bool:
    return _TEMPORARY.search(os.path.basename(path)) is not None


def pattern_of(path: str) -> str:
    """What the checkpoints of one series have in common: `out/epoch_#.pt`."""
    return NUMBER.sub("#", path)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def signature_of(path: str) -> list[int] | None:
    """Size, time and inode of a regular file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino] if stat.S_ISREG(status.st_mode) else None


def kept_prefix(path: str) -> str:
    return f"{os.path.basename(path)[-60:]}.{zlib.crc32(os.fsencode(path)):08x}-"


def kept_name(path: str, signature: list[int]) -> str:
    return kept_prefix(path) + "-".join(f"{number:x}" for number in signature)


def hiding_places(path: str) -> list[str]:
    """Folders near `path` for our own files, best first.

    Scripts list the folder that holds their checkpoints and trip over a strange name, so that one comes late.
    """
    parents = [os.path.dirname(path)]
    while len(parents) < 4 and os.path.dirname(parents[-1]) != "/":
        parents.append(os.path.dirname(parents[-1]))
    numbered = [index for index, folder in enumerate(parents[:2]) if NUMBER.search(os.path.basename(folder))]
    outside = numbered[-1] + 2 if numbered else 1
    return [os.path.join(folder, FOLDER_NAME) for folder in reversed(parents[: outside + 1])]


def can_hide_in(place: str, near: str) -> bool:
    """Whether a file in the folder `near` can be linked or renamed into `place`, which need not exist yet."""
    try:
        parent = os.stat(os.path.dirname(place))
        ours = parent.st_uid == os.geteuid() and not parent.st_mode & stat.S_ISVTX
        return parent.st_dev == os.stat(near).st_dev and (ours or os.path.dirname(place) == near)
    except OSError:
        return False


def has_room(path: str, size: int) -> bool:
    """Whether the save that follows still fits if `size` bytes are not given back."""
    disk = os.statvfs(os.path.dirname(path))
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize > size * 1.1


def keep(path: str, signature: list[int], preferred: str | None, in_place: bool, outside: str | None) -> str | None:
    """Keep `path`, and return where.

    With `in_place`, the script is about to write into this very file. `outside` is a tree that it is about to delete.
    """
    real = os.path.realpath(path)
    # Twice, since the supervisor removes the folder whenever it has emptied it.
    for place in ([preferred] * 2 if preferred else []) + hiding_places(path):
        if not can_hide_in(place, os.path.dirname(real)) or (outside and is_inside(place, outside)):
            continue
        kept = os.path.join(place, kept_name(path, signature))
        try:
            os.makedirs(place, exist_ok=True)
            if in_place and not holds_tensors(path) and signature[0] <= _LARGEST_COPY:
                _copy(real, kept)  # it may be a log that someone follows, so it stays the same file
            else:
                _link(real, kept, in_place)
        except OSError:
            continue
        return kept
    return None


def detach(path: str) -> None:
    """Put an empty file in the place of `path`, so that writing to it leaves its other links alone."""
    status = os.stat(path)
    _unlink(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        os.fchown(descriptor, status.st_uid, status.st_gid)
    except OSError:
        pass
    finally:
        os.close(descriptor)


def discard(kept: str, tidy: bool = True) -> None:
    """Remove one of our own copies, and with `tidy` its folder with the last one."""
    with contextlib.suppress(OSError):
        _unlink(kept)
    if tidy:
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(kept))


# The probe wraps the names in `os`; these are the calls themselves.
_unlink = getattr(os.unlink, "__wrapped__", os.unlink)
_hard_link = getattr(os.link, "__wrapped__", os.link)


def _link(path: str, kept: str, in_place: bool) -> None:
    try:
        _hard_link(path, kept)
    except FileExistsError:
        if not os.path.samefile(path, kept):
            return  # another rank that writes the same file has done it all
    if in_place:
        try:
            detach(path)
        except FileNotFoundError:
            pass
        except OSError:
            discard(kept)
            raise


def _copy(path: str, kept: str) -> None:
    import io

    with io.FileIO(path) as source, io.FileIO(kept, "w") as copy:
        copy.write(source.readall())
        status = os.fstat(source.fileno())
    os.chmod(kept, stat.S_IMODE(status.st_mode))
    os.utime(kept, ns=(status.st_atime_ns, status.st_mtime_ns))
