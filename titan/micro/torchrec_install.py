"""Checks that TorchRec is installed, and says how to install it. Its FBGEMM kernels are built for one torch release."""

import importlib.metadata
import importlib.util

from titan.spec.errors import InputError


def release_for(torch: str) -> str:
    """Returns the release of FBGEMM and TorchRec for a torch version, as a pip pattern: 1.8 for 2.13, 1.9 for 2.14."""
    return f"1.{int(torch.split('.')[1]) - 5}.*"


def how_to_install() -> str:
    release = release_for(torch := importlib.metadata.version("torch"))
    return (
        f"in a checkout of titan, run scripts/install_torchrec.sh; or, for torch {torch} with a GPU, "
        f"`pip install 'torchrec=={release}' 'fbgemm-gpu=={release}'`, and without one "
        f"`pip install 'fbgemm-gpu-cpu=={release}' tensordict torchmetrics==1.0.3 pyre-extensions && "
        f"pip install --no-deps 'torchrec=={release}'`"
    )


def check_torchrec() -> None:
    for package in ("torchrec", "fbgemm_gpu"):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"the embedding benchmark needs {package} (the `embeddings` extra); {how_to_install()}")
