"""Where each rank is, and how much work its place in the layout gives it."""

import socket

from titan.metrics.straggler import Seat
from titan.spec.shapes import DecoderShape
from titan.train.trainer import Trainer

_HEAD_COST = 2  # of one of its weights, at most, beside one of a block: the loss comes on top of its matmuls


def gather_seats(trainer: Trainer) -> list[Seat]:
    return trainer.world.gather(Seat(socket.gethostname(), _work(trainer)))


def _work(trainer: Trainer) -> tuple[float, ...]:
    """A cost may be fixed, or grow with the layers, the stored weights, or the weights that multiply."""
    if (stages := trainer.layout.pp) == 1:
        return (1,)
    own = trainer.workload.stages[trainer.model.mesh.pp_rank :: stages]
    shape = trainer.workload.shape
    assert isinstance(shape, DecoderShape)
    table = shape.vocab_size * shape.dim
    weights = sum(shard.shape.numel() for shard in trainer.model.shards)
    multiplying = weights + table * ((_HEAD_COST - 1) * own[-1].last - own[0].first)
    return (1, sum(len(stage.layers) for stage in own), weights, multiplying)
