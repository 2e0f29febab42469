"""The job's other ranks on this node, where srun starts each under a supervisor of its own."""

from __future__ import annotations

import math

from rankwatch.cluster import placement
from rankwatch.launch.command import Command


def tasks_on_node(command: Command) -> tuple[int, bool]:
    """How many such tasks share this node (1 under a launcher), and whether this one speaks for them."""
    task, slurm = placement.task_of(command), placement.slurm_of(command)
    if task is None or slurm is None:
        return 1, True
    return math.ceil(task.count / len(slurm.nodes)), task.leads_node
