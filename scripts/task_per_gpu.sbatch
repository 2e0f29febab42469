#!/bin/bash
# One task for each GPU and no launcher, for scripts that take their rank from SLURM, as Lightning and mmcv do.
#
#     sbatch scripts/task_per_gpu.sbatch train.py --epochs 90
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

# After scancel or a preemption, stay until srun has passed on rankwatch's last lines.
trap : TERM

# The key for the supervisors' messages. Where the nodes share the home or the run folder, one is made without this.
RANKWATCH_SECRET=$(head -c 24 /dev/urandom | base64)
export RANKWATCH_SECRET

# Each task has its own rankwatch, and they restart together. No --signal is needed: before the time limit, rankwatch
# sends SIGUSR1 to a script that handles it. If the script then requeues the job, as Lightning does, rankwatch does not.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" rankwatch -- python "$@"
