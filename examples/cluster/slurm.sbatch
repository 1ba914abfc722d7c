#!/bin/bash
# Starts Ray on the allocation, and runs a sweep from its first node. Check the sizes against your cluster.
#
#   sbatch --gpus-per-node=4 slurm.sbatch sweep.yaml train.checkpoint_every=100 --out sweeps/first
#
# A job that is requeued resumes, and so does a new one with the same --out, which must be on a shared disk.
#SBATCH --job-name=orchestrate
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/ray-$UID}  # /tmp/ray may be another user's

address_of() {
    getent ahostsv4 "$(scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+')" | awk 'NR == 1 {print $1}'
}

# Ray picks its other ports itself, as another job may share the node.
start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --block --node-ip-address="$(address_of "$1")" \
        --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
        --object-store-memory=268435456 --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 "${@:2}" &
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="$(address_of "${nodes[0]}"):$port"

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
head=$!
until ray health-check --address "$address" 2>/dev/null; do
    kill -0 "$head" || exit 1
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done

# A later --out wins. The wait covers nodes that are still joining.
orchestrate sweep --out "sweeps/slurm-$SLURM_JOB_ID" "$@" ${SLURM_GPUS_ON_NODE:+device=cuda} \
    resources.wait=300 --address "$address"
