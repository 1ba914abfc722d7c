#!/bin/bash
# NOT RUN: this project's tests have no Slurm. Check the sizes against your cluster.
#
#   sbatch slurm.sbatch sweep.yaml --out sweeps/first
#
# Starts Ray on the allocation and runs the sweep from its first node. The same --out again resumes.
#SBATCH --job-name=orchestrate
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=02:00:00
set -euo pipefail

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"
options=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE")

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --head --port="$port" "${options[@]}" &
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$address" "${options[@]}" &
done
until ray health-check --address "$address" 2>/dev/null; do sleep 5; done

# The wait covers nodes that are still joining.
orchestrate sweep "$@" device=cuda resources.wait=300 --address "$address"
