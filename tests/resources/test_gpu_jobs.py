"""Whole jobs: on the stand-in's eight GPUs, and, marked `gpu`, on a real one."""

import json
import sys
from pathlib import Path

import pynvml
import pytest

import nvml_stand_in
from harness import Run, run
from rankwatch.watch import nvml

JOB = Path(__file__).parent / "jobs/device_job.py"

# Looks to the probe as a rank on the GPU of its first argument does, and then fails as a rank on a broken GPU does.
PRETENDER = """
import os, sys, time, types
from _rankwatch_probe import device, rank, link, state
sys.modules["torch.cuda"] = types.SimpleNamespace(_initialized=True)
device.install()
device._devices = ["cuda:" + sys.argv[1]]
rank.become_rank()
link.emit("first_step")
while not os.path.exists("stop"):
    state.steps += 1
    time.sleep(0.05)
raise RuntimeError("CUDA error: unspecified launch failure")
"""


def on_eight_gpus(tmp_path, gpus, *arguments, **env):
    write_state(tmp_path, gpus)
    env = {"NVML_STATE": tmp_path / "nvml.json", "CUDA_VISIBLE_DEVICES": "2,3", **env}
    return Run(tmp_path, *arguments, program=(sys.executable, nvml_stand_in.__file__), env=env)


def write_state(tmp_path, gpus):
    (tmp_path / "new.json").write_text(json.dumps(gpus))
    (tmp_path / "new.json").rename(tmp_path / "nvml.json")


def gpus_by_rank(job):
    status = run(job.folder, "status", job.run_dir, "--json", name="status")
    return [rank["gpus"] for rank in json.loads(status.stdout)["ranks"]] if status.stdout else None


def test_a_job_on_the_cpu_beside_idle_gpus_is_warned_and_finishes(tmp_path):
    with on_eight_gpus(tmp_path, nvml_stand_in.eight_gpus(), "--", sys.executable, JOB, "cpu") as job:
        job.wait_for(lambda: "gpu_unused" in job.stderr, "the warning")
        (tmp_path / "stop").touch()
        assert job.wait() == 0
    (finding,) = job.report["findings"]
    assert (finding["ranks"], finding["summary"]) == ([0], "Rank 0 computes on the CPU, while GPUs 2-3 are idle.")
    assert job.stdout == "CUDA was started: False\n"


def test_a_gpu_that_falls_off_the_bus_is_the_cause_and_is_not_tried_again(tmp_path):
    gpus = nvml_stand_in.eight_gpus()
    gpus[3].update(nvml_stand_in.TRAINING, processes=[(70001, 30 << 30)])
    (tmp_path / "job.py").write_text(PRETENDER)
    with on_eight_gpus(tmp_path, gpus, "--", sys.executable, "job.py", "0", CUDA_VISIBLE_DEVICES="3") as job:
        job.wait_for(lambda: gpus_by_rank(job) == [[3]], "the rank to be seen on its GPU")
        gpus[3].update(xids=[79], error=pynvml.NVML_ERROR_GPU_IS_LOST)
        write_state(tmp_path, gpus)
        job.wait_for(lambda: "gpu_hardware" in job.stderr, "the warning")
        (tmp_path / "stop").touch()
        assert job.wait() != 0
    assert job.verdicts == [("gpu_hardware", [0])]
    assert "unspecified launch failure" in str(job.report["evidence"])


def test_an_nvml_call_that_never_returns_does_not_hold_up_the_job_or_its_end(tmp_path):
    gpus = nvml_stand_in.eight_gpus()
    gpus[0]["hangs"] = True
    (tmp_path / "job.py").write_text(PRETENDER)
    (tmp_path / "stop").touch()
    with on_eight_gpus(tmp_path, gpus, "--max-restarts=0", "--", sys.executable, "job.py", "0") as job:
        assert job.wait() != 0
    assert job.verdicts == [("cuda_error", [0])]


@pytest.fixture
def real_gpus():
    survey = nvml.survey_gpus(deadline=60)
    if not survey.gpus:
        pytest.skip(survey.problem or "no GPU is visible")
    return survey.gpus


@pytest.mark.gpu
def test_real_nvml_gives_plausible_readings_and_no_errors(real_gpus):
    gpu = real_gpus[0]
    assert gpu.uuid.startswith(("GPU-", "MIG-")) and gpu.name and not gpu.lost
    assert 0 <= gpu.memory_used < gpu.memory_total
    session = nvml.Nvml()
    session.listen_for_xids()
    assert session.new_xids() == []
    session.close()


@pytest.mark.gpu
def test_real_nccl_ranks_on_one_gpu_are_mapped_to_it(tmp_path, real_gpus):
    env = {"CUDA_VISIBLE_DEVICES": real_gpus[0].uuid}
    with Run(tmp_path, "--standalone", "--nproc-per-node=2", JOB, "nccl", env=env) as job:
        job.wait_for(lambda: gpus_by_rank(job) == [[real_gpus[0].index]] * 2, "both ranks on the GPU")
        (tmp_path / "stop").touch()
        assert job.wait() == 0
    assert job.report["findings"] == []


@pytest.mark.gpu
def test_a_real_cpu_job_beside_an_idle_gpu_never_starts_cuda(tmp_path, real_gpus):
    if real_gpus[0].processes:
        pytest.skip("the GPU is not idle")
    with Run(tmp_path, "--", sys.executable, JOB, "cpu", env={"CUDA_VISIBLE_DEVICES": real_gpus[0].uuid}) as job:
        job.wait_for(lambda: "gpu_unused" in job.stderr, "the warning")
        assert not nvml.survey_gpus(deadline=60).gpus[0].processes
        (tmp_path / "stop").touch()
        assert job.wait() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("place", "cause"), [("overflow", "cuda_oom"), ("illegal", "cuda_error")])
def test_a_real_programs_fault_is_not_blamed_on_the_hardware(tmp_path, real_gpus, place, cause):
    (tmp_path / "stop").touch()
    assert run(tmp_path, "--max-restarts=0", "--", sys.executable, JOB, place).verdicts == [(cause, [0])]
