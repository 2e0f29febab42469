"""`rankwatch demo`: a real two-rank job on the CPU survives a crash and a hang."""

from __future__ import annotations

import argparse
import filecmp
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rankwatch.errors import RankwatchError
from rankwatch.report.run_folder import load_report, new_run_folder

_SCRIPT = Path(__file__).parent.parent / "demo" / "train.py"
_EXPECTED = [("segfault", [1]), ("hang", [0]), ("none", [])]


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="rankwatch demo", description=__doc__).parse_args(argv)
    if importlib.util.find_spec("torch") is None:
        raise RankwatchError("the demo needs torch: pip install torch")
    run_dir = new_run_folder().absolute()
    launch = ["--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2", "train.py"]
    ours = [sys.executable, "-m", "rankwatch", f"--run-dir={run_dir}", "--hang-timeout=5"]
    with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as name:
        folder = Path(name)
        shutil.copy(_SCRIPT, folder)
        _announce("1 of 2: the job under plain torchrun, undisturbed")
        if _run([sys.executable, "-m", "torch.distributed.run", *launch, "--out=plain"], folder):
            raise RankwatchError("torchrun itself does not work here; try `rankwatch doctor`")
        _announce("2 of 2: the same script under rankwatch. Rank 1 will crash, and later rank 0 will hang")
        status = _run([*ours, *launch, "--out=watched", "--crash-at=25", "--hang-at=47"], folder)
        same = status == 0 and filecmp.cmp(folder / "plain/weights.txt", folder / "watched/weights.txt", shallow=False)
    verdicts = [(attempt.verdict.cause, attempt.verdict.ranks) for attempt in load_report(run_dir).attempts]
    _announce(f"verdicts: {'right' if verdicts == _EXPECTED else f'WRONG: {verdicts}'}")
    _announce(f"final weights: {'equal to' if same else 'NOT equal to'} the undisturbed run's")
    _announce("see it again with `rankwatch report`, or `rankwatch report --html run.html`")
    return 0 if same and verdicts == _EXPECTED else 1


def _run(command: list[str], folder: Path) -> int:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RANKWATCH_", "PET_"))}
    # Both runs must use this interpreter's torch, whatever is first on PATH.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="ignore:Failed to initialize NumPy")
    with subprocess.Popen(command, cwd=folder, env=env) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


def _announce(text: str) -> None:
    print(f"== {text}", flush=True)
