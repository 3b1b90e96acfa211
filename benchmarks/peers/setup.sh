#!/usr/bin/env bash
# Builds the peers' own environment: venv/ has torchtitan 0.4.0, transformers, TRL and PEFT, and each pkgs/VERSION
# puts an older torchtitan in front of it when it is on PYTHONPATH.
set -euo pipefail

home=${TITAN_PEER_DIR:-$HOME/.cache/titan-peer}
# The stamp follows this file, so a changed pin is installed and an interrupted run is finished.
stamp=$(cksum <"${BASH_SOURCE[0]}")
if [[ -f $home/installed && $(<"$home/installed") == "$stamp" ]]; then
    exit 0
fi

install() { "$home/venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }

[[ -x $home/venv/bin/pip ]] || python3 -m venv "$home/venv"
install torch==2.13.0 transformers==5.17.0 datasets==4.7.0 grain==0.2.18 renderers==0.1.12 torchdata==0.11.0 \
    trl==1.20.0 peft==0.22.0 accelerate==1.16.0 'pyarrow<26' 'tokenizers<1' \
    einops pillow safetensors tensorboard tomli tyro
# Resolving these packages' requirements would replace the pinned torch.
install --no-deps torchtitan==0.4.0 attn_gym==0.0.17 spmd_types==0.3.1 torch_checkpointing==0.1.1 torch_remat==0.2.2
install --no-deps --upgrade --target "$home/pkgs/0.3.0" torchtitan==0.3.0 spmd_types==0.2.3
install --no-deps --upgrade --target "$home/pkgs/0.2.2" torchtitan==0.2.2
echo "$stamp" >"$home/installed"
