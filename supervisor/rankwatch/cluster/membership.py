"""Which supervisors make up a job and where they meet, as its command says."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from rankwatch.cluster import placement
from rankwatch.launch.command import Command
from rankwatch.model import Json
from rankwatch.settings import Settings

_MASTER_PORT = 29500
_C10D_PORT = 29400
_ENDPOINT = re.compile(r"\[(.+)\](?::(\d+))?|([^:]+)(?::(\d+))?")


@dataclass(frozen=True)
class Membership:
    index: int | None  # None where the rendezvous hands out the node ranks
    fewest: int
    most: int
    address: str
    port: int  # of the supervisors' store
    job: str  # equal on all members, and part of their messages' key
    leads_node: bool = True
    member_word: str = "node"  # or "task"
    rendezvous_port: int | None = None  # of the launcher's own store, at the same address

    @property
    def elastic(self) -> bool:
        return self.fewest < self.most


def membership_of(command: Command, settings: Settings) -> Membership | None:
    """None for a job with one supervisor, or one whose nodes meet in a way that we cannot follow."""
    chosen_port = settings.store_port if isinstance(settings.store_port, int) else None
    task = placement.task_of(command)
    if task is not None:
        port = chosen_port or task.port
        return Membership(task.index, task.count, task.count, task.address, port, task.job, task.leads_node, "task")
    defaults = _accelerate_defaults(command) if command.launcher == "accelerate" else {}

    def option(name: str) -> str:
        return command.option(name) or defaults.get(name, "")

    counts = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", option("nnodes"))
    if counts is None or option("standalone"):
        return None
    fewest, most = int(counts[1]), int(counts[2] or counts[1])
    backend = option("rdzv-backend") or "static"
    if most < max(fewest, 2) or backend not in ("static", "c10d"):
        return None
    address, master_port = option("master-addr") or "127.0.0.1", option("master-port") or str(_MASTER_PORT)
    if endpoint := _ENDPOINT.fullmatch(option("rdzv-endpoint").strip()):
        address, master_port = endpoint[1] or endpoint[3], endpoint[2] or endpoint[4] or str(_C10D_PORT)
    node_rank = option("node-rank") or "0"
    if not re.fullmatch(r"\d{1,5}", master_port) or not re.fullmatch(r"\d{1,9}", node_rank):
        return None  # the launcher will say what is wrong
    slurm = [command.env.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")]
    # Not the address, which the first node may spell differently; nor SLURM's id if nodes come as separate jobs.
    one_allocation = placement.slurm_of(command) is not None and command.env.get("SLURM_JOB_NUM_NODES", "1") != "1"
    job = " ".join([f"{fewest}:{most}", master_port, option("rdzv-id"), *(slurm if one_allocation else [])])
    index = int(node_rank) if backend == "static" else None
    port = chosen_port or store_port_for(int(master_port))
    return Membership(index, fewest, most, address, port, job, rendezvous_port=int(master_port))


def store_port_for(master_port: int) -> int:
    """Not the next port, which is what people give their next job."""
    return master_port % 10_000 + (20_000 if 10_000 <= master_port < 20_000 else 10_000)


def _accelerate_defaults(command: Command) -> dict[str, str]:
    """What `accelerate config` saved, by torchrun's names."""
    env = command.env
    cache = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = command.option("config-file") or os.path.join(cache, "accelerate", "default_config.yaml")
    saved = _read_mapping(os.path.join(command.cwd, os.path.expanduser(path)))
    names = {
        "nnodes": "num_machines",
        "node-rank": "machine_rank",
        "master-addr": "main_process_ip",
        "master-port": "main_process_port",
        "rdzv-backend": "rdzv_backend",
    }
    return {ours: str(saved[theirs]) for ours, theirs in names.items() if saved.get(theirs) is not None}


def _read_mapping(path: str) -> Json:
    if not os.path.isfile(path):
        return {}
    import yaml

    try:
        with open(path, "rb") as file:
            content = yaml.safe_load(file.read(1 << 20))
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}
