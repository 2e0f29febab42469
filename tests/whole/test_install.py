"""Installed outside the checkout, from a wheel and from git."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import run


def install(folder, requirement):
    """A new environment that borrows this one's dependencies, but not its editable rankwatch."""
    venv.create(folder / "env")
    (site,) = folder.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", requirement], check=True)
    where = subprocess.check_output(
        [python, "-c", "import rankwatch; print(rankwatch.__file__)"], cwd=folder, text=True
    )
    assert Path(where.strip()).is_relative_to(site)
    assert (site / "rankwatch_probe.pth").exists()
    return folder / "env/bin"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_demo(tmp_path, pytestconfig, source):
    requirement = f"git+file://{pytestconfig.rootpath}"
    if source == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, pytestconfig.rootpath]
        subprocess.run(build, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    programs = install(tmp_path, requirement)
    options = {"program": [programs / "rankwatch"], "env": {"PATH": "/usr/bin:/bin", "RANKWATCH_RUN_DIR": ""}}
    demo = run(tmp_path, "demo", **options)

    assert demo.status == 0, demo.stdout + demo.stderr
    assert "== verdicts: right\n== final weights: equal to the undisturbed run's" in demo.stdout
    assert "in decode_image" in demo.stderr
    assert "in flush_metrics" in demo.stderr
    assert "finished after 2 restarts" in run(tmp_path, "report", name="report", **options).stdout
    assert run(tmp_path, "report", "--html", "run.html", name="html", **options).status == 0
    assert "SIGSEGV" in run(tmp_path, "explain", "segfault", name="explain", **options).stdout
