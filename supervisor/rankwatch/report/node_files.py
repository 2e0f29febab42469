"""Find and read the files in which each node's supervisor keeps its live figures."""

from __future__ import annotations

import json
from pathlib import Path

from rankwatch.model import Json

STATUS_FILE = "status.json"
SERIES_FILE = "series.json"

_LARGEST_FILE = 16 << 20


def node_folders(run_dir: Path) -> list[Path]:
    """The first node writes in the run folder itself, and each other node in `nodes/NAME`."""
    try:
        return [run_dir, *sorted(folder for folder in (run_dir / "nodes").iterdir() if folder.is_dir())]
    except OSError:
        return [run_dir]


def run_folder_of(node_folder: Path) -> Path:
    folder = node_folder.absolute()
    is_other_node = folder.parent.name == "nodes" and (folder.parent.parent / "journal.jsonl").exists()
    return folder.parent.parent if is_other_node else folder


def read_json(path: Path) -> Json:
    """Empty if the file is missing or damaged: the live figures are never worth an error."""
    try:
        with open(path, "rb") as file:
            content = json.loads(file.read(_LARGEST_FILE), parse_constant=lambda name: None)
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
