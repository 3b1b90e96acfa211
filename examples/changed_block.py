"""titan's decoder with another feed-forward part: two matrices around a squared ReLU, in place of SwiGLU's three.

From the repository's root:

    titan train --nproc 2 --model.name examples.changed_block:build --model.args.expansion 4
"""

import torch
from torch import Tensor, nn

import titan


class SquaredReLU(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(dim, width, bias=False)
        self.w2 = nn.Linear(width, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(self.w1(x).relu().square())


def build(config: titan.JobConfig) -> nn.Module:
    model = titan.build_decoder(config)
    dim = model.shape.dim
    # On the meta device the new weights take no memory here, and each rank draws only its own shard of them.
    with torch.device("meta"):
        for block in model.layers.values():
            block.feed_forward = SquaredReLU(dim, config.model.args.get("expansion", 4) * dim)
    return model
