"""Recognizes the stand-in GPU of tools/stand_in_gpu, which runs the CUDA code path but computes nothing.

Its times and values are meaningless, so they must never be reported.
"""

import ctypes
from typing import TypeVar, cast

from titan.spec.record_fields import Summary, WindowRow

Figures = TypeVar("Figures", Summary, WindowRow)

NOTICE = "the stand-in GPU computes nothing, so no speed or loss is reported"
REMEDY = "run it on a real GPU"

# The figures of a summary or a window that depend on no clock and no computed value. Any other is dropped, so that
# a figure which is added later cannot pass for a measurement.
_COUNTS = frozenset(
    {
        *("step", "steps", "steady", "steady_steps", "lr", "tokens_seen", "padding", "lost_outputs"),
        *("parameters", "active_parameters", "trained_parameters", "tensors", "state_bytes", "bytes_per_step"),
        *("flops_per_token", "flops_per_token_causal", "flops_per_token_counted", "flops_source"),
        *("peak_memory_bytes", "peak_memory_rank", "peak_memory_bytes_by_rank", "active_memory_bytes"),
        *("memory_capacity_bytes", "alloc_retries", "ooms"),
    }
)


def is_stand_in(device_type: str) -> bool:
    """Whether a device of this type is the stand-in. Its driver is preloaded, so this does not start CUDA."""
    return device_type == "cuda" and hasattr(ctypes.CDLL(None), "stand_in_launches")


def only_counts(figures: Figures) -> Figures:
    """Returns those figures of a summary or a window that are true on the stand-in GPU."""
    return cast(Figures, {key: value for key, value in figures.items() if key in _COUNTS})
