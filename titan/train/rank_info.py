"""Gathers each rank's host and amount of work, for straggler detection."""

import socket

from titan.metrics.straggler import RankInfo
from titan.spec.shapes import DecoderShape
from titan.train.trainer import Trainer

_HEAD_COST = 2  # the most that an output-projection weight costs, relative to a block's: it also computes the loss


def gather_rank_info(trainer: Trainer) -> list[RankInfo]:
    return trainer.world.gather(RankInfo(socket.gethostname(), _work(trainer)))


def _work(trainer: Trainer) -> tuple[float, ...]:
    """Returns what a stage's cost may grow with: a constant, its layers, its stored weights and its matmul weights."""
    if (stages := trainer.layout.pp) == 1:
        return (1,)
    own = trainer.workload.stages[trainer.model.mesh.pp_rank :: stages]
    shape = trainer.workload.shape
    assert isinstance(shape, DecoderShape)
    table = shape.vocab_size * shape.dim
    weights = sum(shard.shape.numel() for shard in trainer.model.shards)
    multiplying = weights + table * ((_HEAD_COST - 1) * own[-1].last - own[0].first)
    return (1, sum(len(stage.layers) for stage in own), weights, multiplying)
