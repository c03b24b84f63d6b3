#!/usr/bin/env bash
# One torchrun on each node. Adapt the lines below to your cluster, then, from the checkout or with k3train on PATH:
#   sbatch --nodes 4 launch/slurm.sh recipe=k3_1b data.path=/data/store parallel.ep=8
# Every node must see the run folder and the token store. A requeued job resumes from its newest checkpoint.
#SBATCH --job-name k3train
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal TERM@300
set -euo pipefail
export PATH=$PWD/.venv/bin:$PATH

# Slurm sends that signal five minutes before the time limit. torchrun would give the ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300

# Gives each restart a new store. In torchrun's own, the ranks would find the addresses of the attempt before.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
exec srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "${hosts%%$'\n'*}:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m k3train pretrain "$@"
