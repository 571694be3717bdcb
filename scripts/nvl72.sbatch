#!/usr/bin/env bash
# Measures a whole NVL72 rack: 18 nodes of 4 GPUs, one process a GPU.
# Usage: sbatch [--partition P] [--account A] scripts/nvl72.sbatch [CONFIG] [FLAG]...
#SBATCH --job-name=rstar
#SBATCH --nodes=18
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=01:00:00
# Keeps all nodes in one NVLink domain. It needs Slurm's block topology; without that, name a rack with --nodelist.
#SBATCH --segment=18
set -euo pipefail

# Every node must see this file: build it on an aarch64 node with `make dist`.
rstar=${RSTAR:-$PWD/dist/rstar}

# Each task sees all four GPUs of its node, as peer memory needs, and takes the one of its local rank.
srun --gpu-bind=none --kill-on-bad-exit=1 --wait=0 "$rstar" run "${@:-standard}" --out "rstar-results/nvl72-$SLURM_JOB_ID"
