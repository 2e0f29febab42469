#!/bin/bash
# One rankwatch a node, in place of torchrun.
#
#     sbatch scripts/torchrun.sbatch train.py --epochs 90
#
# Options on sbatch's command line override these.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#
# Before the time limit rankwatch requeues the job, and this script runs again from the top. So keep it safe to run
# twice, and keep the earlier output.
#SBATCH --requeue
#SBATCH --open-mode=append

# After scancel or a preemption, stay until srun has passed on rankwatch's last lines.
trap : TERM

# The key for the supervisors' messages. Where the nodes share the home or the run folder, one is made without this.
RANKWATCH_SECRET=$(head -c 24 /dev/urandom | base64)
export RANKWATCH_SECRET

# The nodes, each one's rank, the address, the port and the number of GPUs come from the allocation.
# Some SLURM versions do not pass --cpus-per-task from sbatch to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" rankwatch "$@"
