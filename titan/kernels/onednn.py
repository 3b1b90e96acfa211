"""Float32 matmuls on the CPU through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same wheel,
does the same float32 arithmetic, and uses it.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from titan.torch_private import onednn_linear


def available() -> bool:
    return torch.backends.mkldnn.is_available() and onednn_linear is not None


def beats_blas() -> bool:
    """Whether oneDNN is the faster library here.

    This is a rule and not a timing, so that a machine always rounds the same way and a resumed run repeats exactly.
    """
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    return (
        amd
        and available()
        and torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


@torch.library.custom_op("titan::onednn_mm", mutates_args=(), device_types="cpu")
def mm(a: Tensor, b: Tensor) -> Tensor:
    # oneDNN's fast kernels need `b` dense, in row-major or column-major order.
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return onednn_linear(a, weight, None, "none", [], "")


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    """Each operand is needed only for the other's gradient."""
    a, b = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    # `b` is a transposed weight; this order gives the weight a gradient with its own strides.
    return None if b is None else mm(grad, b.T), None if a is None else mm(grad.T, a).T


mm.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
mm.register_autograd(_backward, setup_context=_save_inputs)
