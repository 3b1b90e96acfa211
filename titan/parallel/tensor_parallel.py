"""Tensor parallelism: slicing weights, and the vocabulary-parallel embedding and loss.

A rank holds a plain slice of each weight, not a DTensor. The linear layers are in `column_row_parallel.py`.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from titan.parallel.collectives import Collective, all_gather, reduce_scatter
from titan.parallel.shards import split_range


def keep_slice(module: nn.Module, name: str, dim: int, group: dist.ProcessGroup) -> None:
    """Shrinks the parameter `name`, still on the meta device, to this rank's slice along `dim`."""
    owner_name, _, leaf = name.rpartition(".")
    owner = module.get_submodule(owner_name)
    whole = owner.get_parameter(leaf)
    size = list(whole.shape)
    size[dim] = len(split_range(range(size[dim]), group.size(), group.rank()))
    setattr(owner, leaf, nn.Parameter(whole.new_empty(size), whole.requires_grad))
    if isinstance(owner, nn.Linear) and leaf == "weight":
        owner.out_features, owner.in_features = size


class VocabParallelEmbedding(nn.Module):
    """Takes all tokens, and returns the embeddings of this rank's slice of them.

    The rank's weight holds the rows of the vocabulary that start at `first_row`.
    """

    def __init__(self, weight: nn.Parameter, first_row: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight, self.first_row = weight, first_row
        self.scatter = Collective(reduce_scatter, group)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.first_row
        here = (rows >= 0) & (rows < len(self.weight))
        return self.scatter(F.embedding(rows * here, self.weight) * here[:, None])


def merge_vocabulary_statistics(statistics: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Merges each rank's [log-sum-exp, label logit] over its part of the vocabulary into those over all of it."""
    log_sums, picked = all_gather(statistics[None], group.size(), group.group_name).unbind(1)
    return torch.stack([log_sums.logsumexp(0), picked.sum(0)])


def take_own_tokens(module: nn.Module, argument: int, group: dist.ProcessGroup) -> None:
    """Makes `module` see only this rank's slice of one positional argument."""

    def cut(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (*args[:argument], args[argument].chunk(group.size())[group.rank()], *args[argument + 1 :])

    module.register_forward_pre_hook(cut)
