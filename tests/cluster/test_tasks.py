"""Tasks that srun starts with no launcher, under its variables but with no SLURM to ask."""

import sys

from harness import Run, free_port

TRIAL = """
import os, pathlib, time
while not pathlib.Path("go").exists():
    time.sleep(0.02)
assert os.environ["SLURM_PROCID"] != "1", "this trial fails"
"""


def test_a_failing_task_does_not_fail_tasks_that_have_nothing_to_do_with_it(tmp_path):
    (tmp_path / "trial.py").write_text(TRIAL)
    allocation = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
    allocation |= {"SLURM_JOB_NODELIST": "localhost", "SLURM_STEP_NODELIST": "localhost", "SLURM_NODEID": 0}
    allocation |= {"PATH": tmp_path, "RANKWATCH_STORE_PORT": free_port()}  # so that no scontrol is found

    def start(index):
        env = {**allocation, "SLURM_PROCID": index, "SLURM_LOCALID": index, "SLURM_STEP_TASKS_PER_NODE": 2}
        return Run(tmp_path, "--", sys.executable, "trial.py", name=f"task{index}", env=env)

    with start(0) as first, start(1) as second:
        second.wait_for(lambda: first.events("team_joined") and second.events("team_joined"), "they have met")
        (tmp_path / "go").touch()
        assert (first.wait(), second.wait()) == (0, 1)
    assert first.verdicts == [("none", [])]
    assert (second.report["cause"], second.report["notes"]) == ("user_exception", [])
