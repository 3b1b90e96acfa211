#!/usr/bin/env bash
# Runs the tests of private names, parity, traffic, conversations and users' models on each supported torch release, each in an
# environment of its own. That includes the cases marked thorough, which the default suite leaves out.
#   scripts/torch_matrix.sh [VERSION or ENVIRONMENT ...]      default: 2.11.0 2.13.0 2.16.0
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ $# -gt 0 ]] || set -- 2.11.0 2.13.0 2.16.0

failed=()
for version in "$@"; do
    venv=$version
    if [[ ! -d $venv ]]; then
        venv=${TITAN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/titan}/torch-$version
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet "torch==$version" --editable ".[float8]" hypothesis pytest pytest-timeout transformers
    fi
    "$venv/bin/python" -c 'import torch; print("torch", torch.__version__)'
    "$venv/bin/python" -m pytest -q --thorough tests/torch_private tests/custom/test_{counts,layouts}.py \
        tests/parallel/test_{parity,traffic}.py tests/chat/test_{packing,training,validate}.py || failed+=("$version")
done
[[ ${#failed[@]} == 0 ]] || { echo "failed on: ${failed[*]}" >&2; exit 1; }
