"""Calls that a training script may make. Each does nothing outside a supervised run."""

from __future__ import annotations

import os
import sys

__all__ = ["checkpoint_saved", "expect_pause", "heartbeat"]
__version__ = "0.1.0"


def heartbeat() -> None:
    """Count as progress, for loops with no collective, optimizer step or DataLoader."""
    _tell_probe("heartbeat")


def expect_pause(seconds: float) -> None:
    """Do not take the next `seconds` without progress for a hang. 0 ends the pause."""
    _tell_probe("expect_pause", float(seconds))


def checkpoint_saved(path: str | os.PathLike[str]) -> None:
    """Declare `path`, a file or a folder, a complete checkpoint to restart from."""
    _tell_probe("checkpoint_saved", os.fspath(path))


def _tell_probe(call: str, *args: object) -> None:
    api = sys.modules.get("_rankwatch_probe.api")
    if api is not None:
        getattr(api, call)(*args)
