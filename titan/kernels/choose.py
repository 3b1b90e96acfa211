"""Picks the attention and matmul kernels for the job and the device."""

import math

import torch
from torch.nn.attention import activate_flash_attention_impl

from titan.kernels import onednn
from titan.kernels.attention import seconds_per_pass
from titan.runtime.world import World
from titan.spec.check import check_gpu_kernels, needs_flex
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.layout import Layout
from titan.spec.shapes import DecoderShape


def choose_attention(config: JobConfig, shape: DecoderShape, layout: Layout, world: World, dtype: torch.dtype) -> str:
    """On a GPU, times each kernel on the job's own shapes."""
    asked = config.training.attention_backend
    if world.device.type == "cpu":
        if asked not in ("auto", "flash", "math"):
            raise ConfigError(f'training.attention_backend="{asked}" needs a GPU; use "auto", "flash" or "math"')
        return "flash" if asked == "auto" else asked
    check_gpu_kernels(config, shape)
    if needs_flex(config, shape):
        return "flex"
    if asked == "flash3":
        _activate_flash3()

    heads = shape.n_heads // (layout.tp * layout.cp)
    kv_heads = math.lcm(shape.n_kv_heads // layout.tp, layout.cp) // layout.cp
    rows = config.parallelism.pipeline_parallel_microbatch_size if layout.pp > 1 else layout.local_batch_size
    q, kv = (
        torch.randn(rows, layout.seq_len, n, shape.head_dim, device=world.device, dtype=dtype)
        for n in (heads, kv_heads)
    )
    candidates = ["flash", "efficient", "cudnn"] if asked == "auto" else [asked]
    by_rank = world.gather({name: seconds_per_pass(name, q, kv, repeats=5) for name in candidates})
    seconds = {name: max(times[name] for times in by_rank) for name in candidates}
    usable = [name for name in candidates if seconds[name] < math.inf]
    if not usable:
        raise ConfigError(
            f"training.attention_backend={asked!r} has no kernel for heads of width {shape.head_dim} in {dtype} "
            'on this GPU; use another backend ("math" takes any shape) or a head width that is a multiple of 8'
        )
    # Timings vary, so a run that must repeat takes the first kernel that works.
    return usable[0] if config.debug.deterministic else min(usable, key=seconds.__getitem__)


def _activate_flash3() -> None:
    """It replaces PyTorch's own flash kernel for the whole process, so "auto" does not try it."""
    try:
        activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError) as error:
        raise ConfigError(
            f'training.attention_backend="flash3" needs FlashAttention 3 ({error}); install it, or use "auto"'
        ) from None


def choose_matmul(asked: str, device: torch.device, dtype: torch.dtype, float8: bool, recomputation: str) -> str:
    fits = device.type == "cpu" and dtype == torch.float32 and not float8 and onednn.available()
    if asked == "onednn" and not fits:
        raise ConfigError(
            'training.matmul_backend="onednn" is for float32 on a CPU, without float8, in a torch build that has '
            'oneDNN; use "auto"'
        )
    # The memory budget weighs operators by their FLOPs, and knows those of PyTorch's own matmuls only.
    wanted = fits and onednn.beats_blas() and recomputation != "memory_budget"
    return asked if asked != "auto" else "onednn" if wanted else "blas"
