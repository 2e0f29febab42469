"""A node's live figures in Prometheus's text format, for node_exporter's textfile collector."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from rankwatch.model import Json

# Name after "rankwatch_": type and help.
_METRICS = {
    "up": ("gauge", "1 while the job is supervised, 0 once it has ended."),
    "heartbeat_timestamp_seconds": ("gauge", "When this file was written."),
    "outcome": ("gauge", "1 for the run's outcome so far."),
    "attempt": ("gauge", "The current attempt's number."),
    "failures_total": ("counter", "Failed attempts, by cause."),
    "findings": ("gauge", "Findings, by kind."),
    "checkpoint_timestamp_seconds": ("gauge", "When the last checkpoint was complete."),
    "checkpoint_step": ("gauge", "The last checkpoint's step."),
    "rank_step": ("gauge", "Optimizer steps, those held by the checkpoint resumed from included."),
    "rank_steps_per_second": ("gauge", "The recent rate of optimizer steps."),
    "rank_seconds_since_progress": ("gauge", "Time since the rank's last step, batch, collective or save."),
    "rank_memory_bytes": ("gauge", "Host memory of the rank and its DataLoader workers."),
    "gpu_utilization_ratio": ("gauge", "GPU utilization, from 0 to 1."),
    "gpu_memory_used_bytes": ("gauge", "GPU memory in use."),
    "gpu_memory_total_bytes": ("gauge", "The GPU's memory."),
    "gpu_power_watts": ("gauge", "The GPU's power draw."),
    "host_memory_used_bytes": ("gauge", "Host memory that counts against the limit."),
    "host_memory_limit_bytes": ("gauge", "The job's limit, or the host's memory."),
}


def metrics_text(status: Json, run: str, now: float) -> str:
    """`status` is the content of status.json."""
    samples: dict[str, list[str]] = {name: [] for name in _METRICS}

    def add(name: str, value: float | None, **labels: object) -> None:
        if value is not None:
            pairs = {"run": run, "host": status["host"], **labels}
            text = ",".join(f'{label}="{_escape(str(content))}"' for label, content in pairs.items())
            samples[name].append(f"rankwatch_{name}{{{text}}} {value}")

    add("up", int(status["state"] != "ended"))
    add("heartbeat_timestamp_seconds", round(now, 3))
    add("outcome", 1, outcome=status["outcome"])
    add("attempt", status["attempt"])
    for cause, count in status["failures"].items():
        add("failures_total", count, cause=cause)
    kinds = [finding["kind"] for finding in status["findings"]]
    for kind in dict.fromkeys(kinds):
        add("findings", kinds.count(kind), kind=kind)
    if status["checkpoint"]:
        add("checkpoint_timestamp_seconds", status["checkpoint"]["t"])
        add("checkpoint_step", status["checkpoint"]["step"])
    for rank in status["ranks"]:
        add("rank_step", rank["step"], rank=rank["rank"])
        add("rank_steps_per_second", rank["steps_per_s"], rank=rank["rank"])
        add("rank_seconds_since_progress", rank["since_progress_s"], rank=rank["rank"])
        add("rank_memory_bytes", rank["memory"], rank=rank["rank"])
    for gpu in status["gpus"]:
        is_instance = str(gpu.get("uuid")).startswith("MIG-")  # those of one GPU share its index
        which = {"gpu": gpu["index"], **({"mig": gpu["uuid"]} if is_instance else {})}
        add("gpu_utilization_ratio", gpu["utilization"] and gpu["utilization"] / 100, **which)
        add("gpu_memory_used_bytes", gpu["memory_used"], **which)
        add("gpu_memory_total_bytes", gpu["memory_total"], **which)
        add("gpu_power_watts", gpu["power_w"], **which)
    add("host_memory_used_bytes", status["memory"])
    add("host_memory_limit_bytes", status["memory_limit"])

    lines = []
    for name, (kind, meaning) in _METRICS.items():
        if samples[name]:
            lines += [f"# HELP rankwatch_{name} {meaning}", f"# TYPE rankwatch_{name} {kind}", *samples[name]]
    return "\n".join(lines) + "\n"


def write_metrics(path: Path, text: str) -> None:
    # The collector reads every *.prom in the folder, so the unfinished file must have another ending.
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(unfinished, "x", encoding="utf-8", errors="replace") as file:
            os.fchmod(file.fileno(), 0o644)  # the collector runs as another user
            file.write(text)
        os.replace(unfinished, path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
