"""The peak FLOP/s that MFU is computed against: the user's figure, the datasheet's, or a measured matmul rate."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from titan.metrics.cores import CoreSeconds, computing_threads
from titan.spec.hardware import find_device
from titan.torch_private import onednn_linear

_DISTURBED_SHARE, _DISTURBED_S = 0.2, 0.01  # a measurement with more run-queue delay than both is disturbed
_TRIES = 3


@dataclass(frozen=True)
class Peak:
    flops_per_s: float
    source: str  # "user", "table" or "measured"
    float8_flops_per_s: float | None = None
    disturbed: bool = False  # measured while other work used the cores, so it may be far too low


def matmul_seconds(device: torch.device, dtype: torch.dtype, size: int, repeats: int, onednn: bool = False) -> float:
    """Returns the best time to multiply two random square matrices. Zeros would run faster than real data."""
    a = torch.randn(size, size, generator=torch.Generator(device), device=device).to(dtype)
    queued = 8 if device.type == "cuda" else 1  # hides the launch of each kernel
    best = float("inf")
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(queued):
            if onednn:
                onednn_linear(a, a, None, "none", [], "")
            else:
                torch.mm(a, a.T)
        synchronize(device)
        best = min(best, (time.perf_counter() - start) / queued)
    return best


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_flops_per_s(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best rate of any available library, over growing sizes up to one that takes 5 ms."""
    has_onednn = device.type == "cpu" and dtype == torch.float32 and onednn_linear is not None
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        seconds = min(matmul_seconds(device, dtype, size, 8, onednn) for onednn in {False, has_onednn})
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.005:
            break
    return best


def measured_peak(device: torch.device, dtype: torch.dtype) -> Peak:
    if device.type != "cpu":
        return Peak(matmul_flops_per_s(device, dtype), "measured")
    threads, best = torch.get_num_threads(), 0.0
    torch.mm(torch.ones(256, 256), torch.ones(256, 256))  # starts OpenMP's threads
    # One thread always finds a quiet moment. Several wait for each other, and can be a hundred times slower.
    for _ in range(_TRIES if threads > 1 else 1):
        with closing(
            CoreSeconds({threading.get_native_id(), *(computing_threads() if threads > 1 else ())})
        ) as no_core:
            start = time.perf_counter()
            best = max(best, matmul_flops_per_s(device, dtype))
            if no_core.seconds() < max(_DISTURBED_SHARE * (time.perf_counter() - start), _DISTURBED_S):
                return Peak(best, "measured")
    return Peak(best, "measured", disturbed=True)


def find_peak(
    device: torch.device, dtype: torch.dtype, user_tflops: float | None, gather: Callable[[Any], list[Any]]
) -> Peak:
    known = None
    if device.type == "cuda" and dtype == torch.bfloat16:  # the table's tensor-core peaks do not apply to float32
        known = find_device(torch.cuda.get_device_name(device))
    if user_tflops is not None:
        peak = Peak(user_tflops * 1e12, "user")
    elif known is not None:
        peak = Peak(known.bf16_tflops * 1e12, "table", known.fp8_tflops and known.fp8_tflops * 1e12)
    else:
        peak = measured_peak(device, dtype)
    peaks = gather(peak)
    best = max(peaks, key=lambda each: each.flops_per_s)
    return replace(best, disturbed=all(each.disturbed for each in peaks))
