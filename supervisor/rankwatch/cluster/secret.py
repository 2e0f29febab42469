"""The secret that a user may set for the supervisors' messages. Without one, see `keys`."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping

from rankwatch.errors import RankwatchError

VARIABLE = "RANKWATCH_SECRET"
_LARGEST_FILE = 4096


def read_secret(environ: Mapping[str, str], path: str | None) -> bytes:
    """Empty if none is set."""
    if environ.get(VARIABLE, "").strip():
        return os.fsencode(environ[VARIABLE]).strip()
    if path is None:
        return b""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            content = file.read(_LARGEST_FILE + 1) if stat.S_ISREG(mode) else b""
    except OSError as error:
        raise RankwatchError(f"cannot read secret_file {path}: {error.strerror}") from None
    if not content.strip() or len(content) > _LARGEST_FILE:
        raise RankwatchError(f"secret_file {path} must be a plain file of 1 to {_LARGEST_FILE} bytes")
    if mode & (stat.S_IRWXO | stat.S_IRWXG):
        raise RankwatchError(f"secret_file {path} is open to other users: run chmod 600 on it")
    return content.strip()
