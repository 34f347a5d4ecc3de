#!/usr/bin/env bash
# Run a command on a Ray cluster made of this job's nodes, with `shardstep` and `ray` on PATH. See docs/cluster.md.
#
#   sbatch --nodes 2 --gpus-per-node 4 infra/deploy/slurm.sbatch shardstep batch in.jsonl out.jsonl --tp 4 --replicas 2
#
#SBATCH --job-name=shardstep
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --propagate=NONE
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${SLURM_JOB_NUM_NODES:?Submit this with sbatch.}" "${1:?Give the command to run.}"

# --propagate=NONE keeps the nodes' own limits: a login node's limit on locked memory is too low for InfiniBand.

# Slurm runs this script on the first node. The other nodes use the interface by which they reach it.
head_ip=${HEAD_IP:-$(hostname -I | cut -d' ' -f1)}
port=${HEAD_PORT:-6379}
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$head_ip:$port
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}

# In /tmp, since the paths of Ray's sockets must be short. Slurm ends Ray's processes with the job.
work=$(mktemp -d /tmp/ray-XXXXXX)
trap 'rm -rf "$work"' EXIT
node=(--num-cpus "$SLURM_CPUS_ON_NODE" --object-store-memory 200000000)

# With this file in its HOME, the head does not ask the cloud metadata addresses.
echo '{}' >"$work/ray_bootstrap_config.yaml"
HOME=$work ray start --head --node-ip-address "$head_ip" --port "$port" --temp-dir "$work" \
  --include-dashboard false "${node[@]}" >&2

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  # The pool outlives a lost node, so the step must too.
  srun --nodes "$others" --ntasks "$others" --cpus-per-task "$SLURM_CPUS_ON_NODE" --exclude "$SLURMD_NODENAME" \
    --propagate=NONE --no-kill --kill-on-bad-exit=0 --wait=0 \
    ray start --address "$RAY_ADDRESS" --block "${node[@]}" >&2 &
fi

# A pool chooses its device and its ranks' cores by the nodes that have joined when it starts.
python3 - <<'PYTHON'
import os, sys, time, ray

ray.init(logging_level="error")
wanted, deadline = int(os.environ["SLURM_JOB_NUM_NODES"]), time.monotonic() + 300
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"{joined} of {wanted} nodes joined {os.environ['RAY_ADDRESS']}. HEAD_IP sets another address.")
    time.sleep(1)
PYTHON

"$@"
