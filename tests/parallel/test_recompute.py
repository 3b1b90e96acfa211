import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from titan.models.decoder import FeedForward
from titan.parallel.recompute import apply_recompute
from titan.spec.config import ActivationCheckpoint
from titan.spec.shapes import DecoderShape


@pytest.mark.parametrize(("early_stop", "redone"), [(True, 2), (False, 3)])
def test_early_stop_spares_the_last_of_three_matmuls(early_stop, redone):
    block = FeedForward(DecoderShape(8, 1, 2, 2, 16, 4))
    apply_recompute({0: block}, ActivationCheckpoint(mode="full", early_stop=early_stop))
    loss = block(torch.ones(4, 8, requires_grad=True)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == (6 + redone) * 2 * 4 * 8 * 16
