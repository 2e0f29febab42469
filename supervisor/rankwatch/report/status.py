"""The state of a run at this moment, merged from its nodes."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

from rankwatch.model import SCHEMA, Json
from rankwatch.report.liveness import PATIENCE, supervisor_states
from rankwatch.report.run_folder import REPORT, STATUS_FILE, node_folders, read_json

_NUMBER = (int, float)
_INTEGERS = list[int]
# The fields that are read from a status file, and their types. Anything else in their place counts as unknown.
_JOB = {
    **dict.fromkeys(("host", "state", "outcome", "resumed_from"), str),
    **dict.fromkeys(("t", "started", "memory", "memory_limit"), _NUMBER),
    **dict.fromkeys(("attempt", "start_step", "world_size"), int),
    **dict.fromkeys(("supervisor", "checkpoint", "failures", "last_failure"), dict),
    **dict.fromkeys(("ranks", "gpus", "findings"), list),
    "requeued": bool,
}
_RANK = {
    **dict.fromkeys(("rank", "pid", "step"), int),
    **dict.fromkeys(("steps_per_s", "since_progress_s", "memory"), _NUMBER),
    **dict.fromkeys(("doing", "detail"), str),
    "gpus": _INTEGERS,
}
_GPU = {"index": int, "name": str, **dict.fromkeys(("utilization", "memory_used", "memory_total", "power_w"), _NUMBER)}
_CHECKPOINT = {"path": str, "step": int, "t": _NUMBER}
_FAILURE = {"attempt": int, "t": _NUMBER, "cause": str, "ranks": _INTEGERS, "summary": str}
_FINDING = {"kind": str, "ranks": _INTEGERS, "summary": str}


def read_status(run_dir: Path, patience: float = PATIENCE) -> Json:
    """What `rankwatch status --json` prints."""
    folders = node_folders(run_dir)
    states = supervisor_states(folders, patience)
    nodes = [{**_typed(read_json(folder / STATUS_FILE), _JOB), "folder": folder} for folder in folders]
    for node, state in zip(nodes, states):
        node["liveness"] = state
        node["host"] = node["host"] or (node["folder"].name if node["folder"] != run_dir else None)
    first = nodes[0]
    # A node that the job left at a requeue, or that an earlier run used, still has its folder.
    nodes = [node for node in nodes if node is first or not _left_behind(node, first)]
    # Ages are taken on the job's clock, which need not agree with this host's.
    now = first["t"] or time.time()
    start_step = max((node["start_step"] or 0) for node in nodes if node["attempt"] == first["attempt"])
    return {
        "schema": SCHEMA,
        "run_dir": str(run_dir),
        "state": _job_state(first),
        "outcome": _outcome(first),
        "t": first["t"],
        "elapsed_s": round(now - first["started"], 1) if first["started"] else None,
        "attempt": first["attempt"],
        "resumed_from": first["resumed_from"],
        "failures": {cause: count for cause, count in (first["failures"] or {}).items() if isinstance(count, int)},
        "last_failure": _aged(_typed(first["last_failure"], _FAILURE), now) if first["last_failure"] else None,
        "checkpoint": _newest_checkpoint(nodes),
        "world_size": max((node["world_size"] or 0) for node in nodes) or None,
        "nodes": [_describe_node(node) for node in nodes],
        "ranks": sorted((rank for node in nodes for rank in _ranks(node, start_step)), key=lambda rank: rank["rank"]),
        "findings": _findings(nodes),
    }


def _typed(record: object, types: Json) -> Json:
    fields = record if isinstance(record, dict) else {}
    return {name: _checked(fields.get(name), kind) for name, kind in types.items()}


def _checked(value: Any, kind: Any) -> Any:
    if kind is _INTEGERS:
        return [entry for entry in _checked(value, list) or () if isinstance(entry, int)]
    return value if isinstance(value, kind) else None


def _left_behind(node: Json, first: Json) -> bool:
    if node["liveness"] in ("running", "suspended"):
        return False
    return (node["attempt"] or math.inf) < (first["attempt"] or 0) or (node["t"] or math.inf) < (first["started"] or 0)


def _outcome(first: Json) -> str:
    if first["liveness"] != "ended":
        return "unknown" if first["liveness"] == "dead" else "running"
    record = first if first["state"] == "ended" else read_json(first["folder"] / REPORT)
    return str(record["outcome"]) if record.get("outcome") in ("succeeded", "failed", "stopped") else "unknown"


def _job_state(first: Json) -> str:
    if first["liveness"] == "ended" and first["requeued"]:
        return "requeued"
    if first["liveness"] != "running":
        return str(first["liveness"])
    return str(first["state"]) if first["state"] in ("running", "stopping", "restarting", "finishing") else "starting"


def _aged(record: Json, now: float | None) -> Json:
    age = None if now is None or record["t"] is None else round(max(0.0, now - record["t"]), 1)
    return {**record, "age_s": age}


def _newest_checkpoint(nodes: list[Json]) -> Json | None:
    seen = [_aged(_typed(node["checkpoint"], _CHECKPOINT), node["t"]) for node in nodes if node["checkpoint"]]
    return max(seen, key=lambda checkpoint: checkpoint["t"] or 0, default=None)


def _describe_node(node: Json) -> Json:
    return {
        "host": node["host"],
        "supervisor": node["liveness"],
        "pid": (node["supervisor"] or {}).get("pid"),
        "t": node["t"],
        "memory": node["memory"],
        "memory_limit": node["memory_limit"],
        "gpus": [_typed(gpu, _GPU) for gpu in node["gpus"] or ()],
    }


def _ranks(node: Json, start_step: int) -> list[Json]:
    ranks = [rank for rank in (_typed(entry, _RANK) for entry in node["ranks"] or ()) if rank["rank"] is not None]
    for rank in ranks:
        # Only the node that saved a checkpoint knows how many steps it holds.
        rank["step"] = (rank["step"] or 0) - (node["start_step"] or 0) + max(start_step, node["start_step"] or 0)
        rank["host"] = node["host"]
    return ranks


def _findings(nodes: list[Json]) -> list[Json]:
    findings = (_typed(finding, _FINDING) for node in nodes for finding in node["findings"] or ())
    return list({(finding["kind"], finding["summary"]): finding for finding in findings}.values())
