#!/bin/bash
# One rankwatch for the whole job, around srun. It sees the first node's ranks and every node's output, and restarts
# the whole step. Prefer task_per_gpu.sbatch, which sees every rank.
#
#     sbatch scripts/around_srun.sbatch train.py --epochs 90
#
# Options on sbatch's command line override these.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#
# After a requeue this script runs again from the top. So keep it safe to run twice, and keep the earlier output.
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, SLURM's signals to the job script reach rankwatch. --kill-on-bad-exit ends the step when a task fails on a
# node that rankwatch cannot see, and --label says which task printed each line.
exec rankwatch -- srun --kill-on-bad-exit --label --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
