#!/bin/bash
# sbatch deploy/slurm/train.sbatch DATA --output RUN [more flags of `runner train`]
#SBATCH --job-name=tokenmill-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
# SIGTERM comes two minutes before the time limit. The run saves, and the same command resumes it.
#SBATCH --signal=TERM@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --kill-on-bad-exit torchrun \
    --nnodes="$SLURM_NNODES" \
    --nproc-per-node=gpu \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:29500" \
    -m runner train "$@"
