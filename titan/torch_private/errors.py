"""Recognizes PyTorch's out-of-memory errors, some of which have no type of their own."""

import torch

# The CPU allocator, cuBLAS, NCCL and Triton raise a plain RuntimeError with no error code, so only its text tells.
_UNTYPED_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, also if a pipeline stage or the compiler has wrapped the error in its own."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if any(phrase in str(error) for phrase in _UNTYPED_OUT_OF_MEMORY):
            return True
        error = error.__cause__
    return False
