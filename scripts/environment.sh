# Sourced by the launch scripts. `use_environment [EXTRAS]` sets $python to an interpreter that can run titan:
# the one that TITAN_PYTHON names, or else that of .venv, which it creates and keeps in step with the pins.

titan_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# With ==, pip would prefer 2.14.1+cpu wherever it is also given PyTorch's index of CPU builds.
cuda_torch='torch===2.14.1'

refuse() {
    echo "titan: error: $*" >&2
    exit 2
}

use_environment() {
    export PYTHONPATH="$titan_root${PYTHONPATH:+:$PYTHONPATH}"
    if [[ -n ${TITAN_PYTHON:-} ]]; then
        python=$TITAN_PYTHON
        [[ ! -d $python ]] || python=$python/bin/python
        command -v "$python" >/dev/null ||
            refuse "TITAN_PYTHON=$TITAN_PYTHON is no Python interpreter or environment; correct or unset it"
        local missing
        missing=$("$python" -c 'import importlib.util as u, sys
zstd = sys.version_info >= (3, 14) or (u.find_spec("backports") and u.find_spec("backports.zstd"))
print(*[n for n in sys.argv[1:] if not u.find_spec(n)], *["backports.zstd"] * (not zstd))' \
            torch torchdata pydantic psutil numpy rich filelock tqdm sentencepiece tensorboard xxhash safetensors tomli tomli_w)
        [[ -z $missing ]] || refuse "TITAN_PYTHON=$TITAN_PYTHON lacks $missing; run: $python -m pip install '$titan_root'"
        return
    fi

    local venv=$titan_root/.venv extras=${1:-} pins
    python=$venv/bin/python
    pins=$(cat "$titan_root/pyproject.toml" "$titan_root/constraints.txt" | cksum)
    [[ $(cat "$venv/installed-$extras" 2>/dev/null) != "$pins" ]] || return 0
    create_environment "$venv"
    echo "Installing titan and its dependencies into $venv" >&2
    "$python" -m pip install --quiet --constraint "$titan_root/constraints.txt" --editable "$titan_root${extras:+[$extras]}" >&2 ||
        refuse "the installation failed, see above; without a network, name a prepared environment in TITAN_PYTHON"
    if [[ $extras == dev ]] && ! install_torchrec; then
        echo "warning: TorchRec did not install, so its tests are skipped; scripts/install_torchrec.sh tries again" >&2
    fi
    echo "$pins" | tee "$venv/installed-" >"$venv/installed-$extras"
}

# As use_environment, with the CUDA build of torch that the stand-in GPU runs: that of .venv-cuda, or TITAN_PYTHON's.
use_cuda_environment() {
    if [[ -n ${TITAN_PYTHON:-} ]]; then
        use_environment
        return
    fi
    export PYTHONPATH="$titan_root${PYTHONPATH:+:$PYTHONPATH}"
    local venv=$titan_root/.venv-cuda pins
    python=$venv/bin/python
    pins="$cuda_torch $(cat "$titan_root/pyproject.toml" "$titan_root/constraints.txt" | cksum)"
    [[ $(cat "$venv/installed" 2>/dev/null) != "$pins" ]] || return 0
    create_environment "$venv"
    echo "Installing titan and the CUDA build of torch (about 6 GB) into $venv" >&2
    grep -v '^torch==' "$titan_root/constraints.txt" >"$venv/constraints.txt"
    "$python" -m pip install --quiet --constraint "$venv/constraints.txt" "$cuda_torch" --editable "$titan_root[float8,mlperf]" >&2 ||
        refuse "the installation failed, see above; without a network, name a prepared environment in TITAN_PYTHON"
    echo "$pins" >"$venv/installed"
}

create_environment() {
    ! "$1/bin/python" -m pip --version >/dev/null 2>&1 || return 0
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        refuse "titan needs Python 3.11 or later as python3; install it, or name an environment in TITAN_PYTHON"
    python3 -m venv "$1" ||
        refuse "could not create $1; install Python's venv module (Debian: apt-get install python3-venv)"
}

# Installs the release of TorchRec that goes with $python's torch, which stays as it is: the CPU build without a GPU.
install_torchrec() {
    local found version gpu release pip pins=()
    found=$("$python" -c 'import torch; from titan.micro.torchrec_install import release_for
print(torch.__version__, torch.cuda.is_available(), release_for(torch.__version__))') || return
    read -r version gpu release <<<"$found"
    if grep -qx "torch==${version%+*}" "$titan_root/constraints.txt"; then
        pins=(--constraint "$titan_root/constraints.txt")
    fi
    pip=("$python" -m pip install --quiet "${pins[@]}")
    if [[ $gpu == True ]]; then
        "${pip[@]}" "torch==$version" "torchrec==$release" "fbgemm-gpu==$release" >&2
    else
        # TorchRec asks for FBGEMM's CUDA build by name, so here its dependencies are given by hand.
        "${pip[@]}" "torch==$version" "fbgemm-gpu-cpu==$release" tensordict torchmetrics==1.0.3 pyre-extensions >&2 &&
            "${pip[@]}" --no-deps "torchrec==$release" >&2
    fi
}
