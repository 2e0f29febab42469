"""Where each node's supervisor keeps its live figures."""

from __future__ import annotations

from pathlib import Path

from rankwatch.report.run_folder import JOURNAL, NODES


def node_folders(run_dir: Path) -> list[Path]:
    """The first node writes in the run folder itself, and each other node in `nodes/NAME`."""
    try:
        return [run_dir, *sorted(folder for folder in (run_dir / NODES).iterdir() if folder.is_dir())]
    except OSError:
        return [run_dir]


def run_folder_of(node_folder: Path) -> Path:
    folder = node_folder.absolute()
    is_other_node = folder.parent.name == NODES and (folder.parent.parent / JOURNAL).exists()
    return folder.parent.parent if is_other_node else folder
