#!/usr/bin/env bash
# Starts Ray on the allocation and runs a command on it. From a workspace, with actorlab's Python 3.14 environment active:
#   sbatch --nodes=2 --gpus-per-node=4 slurm.sbatch actorlab run
#SBATCH --job-name=actorlab
#SBATCH --time=24:00:00
# Whole nodes, since Ray takes fixed ports and counts all of a node's cores and memory as its own.
#SBATCH --exclusive
#SBATCH --mem=0
# A job that is preempted, loses a node or runs out of time starts again, and resumes from its checkpoint.
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "Give the command to run, as in: sbatch slurm.sbatch actorlab run" >&2
    exit 2
fi

# A token for this job alone. It travels in the environment, so it is in no file and no command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true DVC_NO_ANALYTICS=1
# Without this file, a Ray head asks three clouds' metadata services where it is, even with usage statistics off.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
ray start --head --block --node-ip-address="$head" --port=6379 --include-dashboard=false &
export RAY_ADDRESS=$head:6379

if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=$others --ntasks=$others --ntasks-per-node=1 --exclude="$SLURMD_NODENAME" \
        --cpu-bind=none --export=ALL ray start --block --address="$RAY_ADDRESS" &
fi

# A command sizes itself by the nodes that it finds, so it must not start before they have all joined.
timeout 600 python - <<'PYTHON' || { echo "Ray did not start on every node; its messages are above." >&2; exit 1; }
import os, time, ray

ray.init(logging_level="WARNING")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

# In the background, since bash runs no trap while it waits for a command in the foreground.
"$@" &
wait $!
