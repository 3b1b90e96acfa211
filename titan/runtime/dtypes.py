"""Chooses the dtype that a job computes in on this device."""

import torch

from titan.spec.config import Training
from titan.spec.errors import ConfigError


def compute_dtype(training: Training, device: str) -> torch.dtype:
    native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    name = training.compute_dtype(native)
    if name == "bfloat16" and device == "cuda" and not native:
        raise ConfigError('this GPU has no bfloat16; set training.dtype and mixed_precision_param to "float32"')
    return getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
