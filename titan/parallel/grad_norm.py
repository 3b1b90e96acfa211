"""The whole model's gradient norm, for clipping, computed from every rank's shards."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from titan.parallel.shards import Shard
from titan.runtime.world import World
from titan.torch_private import foreach_norm


def _norm(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Returns the norm in `dtype`. `get_total_norm` would return it in bfloat16 for bfloat16 gradients."""
    return torch.linalg.vector_norm(torch.stack(foreach_norm(tensors, 2, dtype=dtype)))


def total_grad_norm(shards: Sequence[Shard], world: World, dtype: torch.dtype = torch.float32) -> Tensor:
    """Sums in `dtype`, and returns float32."""
    by_copies = defaultdict(list)
    for shard in shards:
        grad = shard.grad
        # The CPU kernel sums a whole tensor in one float32 accumulator, which drifts; rows are short enough.
        rows = grad if grad.is_cuda else torch.linalg.vector_norm(grad, dim=-1, dtype=dtype)
        by_copies[shard.copies].append(rows)
    squares = [_norm(grads, dtype).square() / copies for copies, grads in by_copies.items()]
    # Under LoRA, a pipeline stage may train nothing.
    total = (
        torch.stack(squares).sum().to(world.device) if squares else torch.zeros((), dtype=dtype, device=world.device)
    )
    if world.size > 1:
        dist.all_reduce(total)
    return total.sqrt().float()
