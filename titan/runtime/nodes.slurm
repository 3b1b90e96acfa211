#!/usr/bin/env bash
# sbatch --nodes 8 THIS_FILE qualify --out DIR     or train, verify or machine, with that command's options
# Without a command it trains CONFIG_FILE. With checkpoint.enable, training saves five minutes before its time runs out
# and when it is pre-empted; submitting it again resumes. NGPU is the ranks a node, by default one a GPU.
#SBATCH --job-name=titan
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
set -euo pipefail

python=${TITAN_PYTHON:-python3}
[[ ${1:--} != -* ]] || set -- train --config "${CONFIG_FILE:-llama_8b}" "$@"
command=$1
shift

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
endpoint=$first_node:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Slurm signals the batch shell too; it must stay until the ranks have saved.
trap : TERM USR1
# A node that fails ends the others. In a qualification the others must stay alive, to name the failed node.
ends_all=1
[[ $command != qualify ]] || ends_all=0
# SLURM_NODEID differs on each node, so the inner shell expands it.
srun --cpu-bind=none --kill-on-bad-exit="$ends_all" bash -c 'exec "$@" --node-rank "$SLURM_NODEID"' titan \
    "$python" -m titan "$command" --nproc "${NGPU:-auto}" \
    --nnodes "$SLURM_JOB_NUM_NODES" --rdzv-endpoint "$endpoint" "$@"
