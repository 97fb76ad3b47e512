#!/usr/bin/env bash
# A job on Ray across SLURM nodes, from an environment that has swag-dist:
#   sbatch cluster/slurm.sh train CONFIG run.storage=/shared/runs scaling.workers=16
# The Ray processes end with the job. A requeued job resumes.
#SBATCH --job-name=swag-dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
set -euo pipefail

# Debian resolves a host's own name to 127.0.1.1, which no other node can reach.
addresses="$(hostname --ip-address) $(hostname --all-ip-addresses)"
head=$(tr ' ' '\n' <<<"$addresses" | grep -m1 -P '^(?!127\.)\d+\.' || echo 127.0.0.1)
port=$((6380 + SLURM_JOB_ID % 1000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
size=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --block)

trap 'jobs -p | xargs -r kill; wait' EXIT  # not every Slurm finds a job's processes by itself

# This script runs on the first node, so the head and the driver share it.
ray start --head --node-ip-address="$head" --port="$port" --include-dashboard=false "${size[@]}" &
for _ in $(seq 60); do
    ray health-check --address="$head:$port" 2>/dev/null && break
    sleep 2
done
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    # In Slurm 22.05 to 23.11, srun doesn't inherit --cpus-per-task, and would confine Ray to one CPU.
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --address="$head:$port" "${size[@]}" &
fi

RAY_ADDRESS="$head:$port" swag-dist "$@"  # waits for the nodes to join
