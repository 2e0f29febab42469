"""What the installed torchrun really prints."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rankwatch.diagnose.logs import read_logs

slow = pytest.mark.slow


def run(folder, fault, *options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / "job.log").open("wb") as log:
        command = [*torchrun, "--nproc-per-node=3", *options, Path(__file__).with_name("faulty_job.py"), fault]
        subprocess.run(command, stdout=log, stderr=log, cwd=folder, env={**os.environ, **settings})
    return read_logs([str(folder / "job.log")])


@pytest.mark.parametrize(
    ("fault", "cause", "function"),
    [
        ("exception", "user_exception", "fail"),
        pytest.param("segfault", "segfault", "fail", marks=slow),
        pytest.param("killed", "killed", None, marks=slow),
        pytest.param("leaves", "rank_exited_early", "main", marks=slow),
        pytest.param("late", "collective_timeout", "main", marks=slow),
    ],
)
def test_rank_1_is_named(tmp_path, fault, cause, function):
    verdict = run(tmp_path, fault).verdict
    assert (verdict.cause, verdict.ranks, verdict.frame and verdict.frame.function) == (cause, [1], function)


@slow
def test_the_log_dir_alone_names_the_sample(tmp_path):
    run(tmp_path, "bad_sample", "--log-dir=logs", "--redirects=3")
    verdict = read_logs([str(tmp_path / "logs")]).verdict
    assert (verdict.cause, verdict.ranks, verdict.sample["path"]) == ("dataloader_error", [1], "images/0004.jpg")


@slow
def test_torchruns_own_restart_is_a_second_attempt(tmp_path):
    report = run(tmp_path, "first_time", "--max-restarts=1")
    assert [attempt.verdict.cause for attempt in report.attempts] == ["user_exception", "none"]
