"""Submit a training script through submitit, with each task under rankwatch.

python scripts/submitit_job.py --nodes 2 --gpus 4 train.py --epochs 90
"""

import argparse
import runpy
import shlex
import sys

import submitit


class Training(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable before the time limit; rankwatch then resumes it from its checkpoint."""

    def __call__(self, command: list[str]) -> None:
        submitit.helpers.TorchDistributedEnvironment().export()
        sys.argv = list(command)
        runpy.run_path(command[0], run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=4, help="a node; with 0, one task a node runs on the CPU")
    parser.add_argument("--cpus", type=int, default=8, help="a task")
    parser.add_argument("--minutes", type=int, default=24 * 60)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()

    # The only line that rankwatch needs: submitit starts each task with this in place of `python`.
    python = shlex.join([sys.executable, "-m", "rankwatch", "--", sys.executable])
    executor = submitit.AutoExecutor("submitit-logs", cluster="slurm", slurm_python=python, slurm_max_num_timeout=20)
    executor.update_parameters(
        nodes=args.nodes, tasks_per_node=max(args.gpus, 1), cpus_per_task=args.cpus, timeout_min=args.minutes
    )
    if args.gpus:
        executor.update_parameters(gpus_per_node=args.gpus)
    print(executor.submit(Training(), args.command).job_id)


if __name__ == "__main__":
    main()
