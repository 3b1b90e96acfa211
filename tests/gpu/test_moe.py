"""The kernels of the expert layer on one GPU. A CPU runs the same bodies."""

import pytest
import torch
from torch.testing import assert_close

from tests.moe.test_layer import randomized, spec_of, through
from titan.kernels.grouped import grouped_mm, grouped_outer
from titan.models.moe import MoE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("counts", [(3, 5), (8, 0, 0, 0), (0, 130, 0, 1), (0, 0)])
def test_bfloat16_groups_of_any_size_match_a_loop_in_memory_that_held_nan(counts, device):
    torch.manual_seed(0)
    # Small whole numbers, whose products and sums are exact in bfloat16.
    rows, weights, grad = (
        torch.randint(-1, 2, size, device=device).bfloat16().requires_grad_()
        for size in ((sum(counts), 64), (len(counts), 32, 64), (sum(counts), 32))
    )
    expected = torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), weights, strict=True)])
    expected_grads = torch.autograd.grad(expected, (rows, weights), grad)
    for _ in range(2):
        for like in (rows, weights, grad):
            torch.full_like(like, torch.nan)
        how = torch.tensor(counts, device=device).cumsum(0).int(), False, False
        with torch.no_grad():
            out, grads = (
                grouped_mm(rows, weights.mT, *how),
                (grouped_mm(grad, weights, *how), grouped_outer(grad, rows, *how)),
            )
        assert_close((out, grads), (expected, expected_grads), rtol=0, atol=0)


def test_eight_experts_a_token_give_the_same_bits_twice_and_never_stop_the_host(device, request):
    layer = randomized(MoE(spec_of(32, 8, dim=64, ffn_dim=32))).to(device, torch.bfloat16)
    x = torch.randn(4096 if device == "cuda" else 64, 64).to(device, torch.bfloat16).requires_grad_()

    def run():
        out, (_, balance, _) = through(layer, x, 32)
        return out, balance, torch.autograd.grad(out.square().sum() + balance, [x, *layer.parameters()])

    first = run()
    if device == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10):  # elsewhere PyTorch loops on the host
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
        torch.cuda.set_sync_debug_mode("error")
    second = run()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert_close(first, second, rtol=0, atol=0)
