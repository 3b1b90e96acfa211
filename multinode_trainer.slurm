#!/usr/bin/env bash
# From the checkout:  CONFIG_FILE=llama_70b sbatch --nodes 8 multinode_trainer.slurm [command] [options]
# It sets up .venv, and then runs the script that `titan slurm` prints. Every node must see the checkout.
#SBATCH --job-name=titan
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

source "${SLURM_SUBMIT_DIR:?submit this script with sbatch}/scripts/environment.sh"
use_environment

TITAN_PYTHON=$python exec bash "$titan_root/titan/runtime/nodes.slurm" "$@"
