"""The probe's side of `rankwatch.heartbeat()`, `expect_pause()` and `checkpoint_saved()`."""

from __future__ import annotations

import os

from . import hooks, link, rank, state


def heartbeat() -> None:
    state.beats += 1
    if state.role == "other" or state.beats == 1:
        hooks.attempt(rank.become_rank)


def expect_pause(seconds: float) -> None:
    hooks.attempt(rank.become_rank)
    link.emit("pause_expected", seconds=seconds)


def checkpoint_saved(path: str) -> None:
    hooks.attempt(rank.become_rank)
    state.saves += 1
    link.emit("checkpoint_declared", path=os.path.abspath(path), steps=state.steps)
