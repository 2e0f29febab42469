"""Where this supervisor stands in its job, as far as must be known before anything starts. Quick to import."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rankwatch.launch.command import Command
from rankwatch.report.run_folder import new_run_folder
from rankwatch.settings import Settings


@dataclass(frozen=True)
class Placement:
    folder: Path  # this supervisor's own
    continued: bool = False  # the folder holds an earlier allocation of this same job


def place(command: Command, settings: Settings) -> Placement:
    return Placement(Path(settings.run_dir or new_run_folder()).absolute())


def is_in_cluster(command: Command) -> bool:
    """Whether the job may have other nodes or a scheduler."""
    return "SLURM_JOB_ID" in command.env or (command.option("nnodes") or "1") not in ("1", "1:1")
