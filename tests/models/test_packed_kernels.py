"""The two shortcuts for packed conversations, against autograd on the whole, masked computation."""

import random

import pytest
import torch
import torch.nn.functional as F

from titan.kernels import onednn
from titan.kernels.documents import document_attention
from titan.models.lm_head import LMHead


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("seed", range(4))
def test_attention_in_long_and_short_documents_has_the_gradients_of_a_dense_mask(seed):
    torch.manual_seed(seed)
    starts = torch.tensor([[1, 200, 201], random.Random(seed).choices(range(600), k=3)])
    documents = (torch.arange(600)[:, None] >= starts[:, None]).sum(2)
    q, k, v, grad = (torch.randn(2, 600, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (6, 3, 3, 6))
    visible = (documents[:, :, None] == documents[:, None]).tril()[:, None]
    dense = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), visible, scale=0.3, enable_gqa=True)
    results = document_attention(q, k, v, documents, 0.3)[0], dense.transpose(1, 2)
    torch.testing.assert_close(*((one, *torch.autograd.grad(one, (q, k, v), grad)) for one in results))


@pytest.mark.parametrize("seed", range(24))
def test_the_head_skips_unlabelled_tokens_and_keeps_its_gradients(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    dim, is_frozen = draw.choice([8, 160]), draw.random() < 0.3  # a wide head saves its logits for the backward pass
    head = LMHead(dim, 50, chunks=draw.randint(1, 5), tied=True)
    head.mm = draw.choice([torch.mm, onednn.mm])
    hidden, weight = torch.randn(150, dim, requires_grad=True), (torch.randn(50, dim) / 8).requires_grad_(not is_frozen)
    labels = torch.randint(50, (150,)).masked_fill(torch.rand(150) > draw.random(), -100)
    losses = [
        head(hidden, labels, weight, int((labels >= 0).sum())),
        F.cross_entropy(hidden @ weight.T, labels, reduction="sum"),
    ]
    trained = [hidden] if is_frozen else [hidden, weight]
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(3 * loss, trained)) for loss in losses), atol=5e-5, rtol=1e-5
    )
