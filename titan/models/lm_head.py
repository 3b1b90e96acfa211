"""The output projection and the loss. Logits never leave this file."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titan.torch_private import keeps_graph


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def row_statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """[2, tokens]: each row's log-sum-exp, and its label's logit (0 if that is not among these columns)."""
    here = (columns >= 0) & (columns < logits.shape[1])
    picked = logits.gather(1, torch.where(here, columns, 0)[:, None])[:, 0]
    return torch.stack([_widen(logits).logsumexp(1), torch.where(here, _widen(picked), 0)])


def overwrite_with_gradient(logits: Tensor, log_sum: Tensor, columns: Tensor, real: Tensor) -> None:
    """Turns the logits into the loss's gradient: the softmax, less one at the label."""
    is_label = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32) == columns.int()[:, None]
    softmax = (_widen(logits) - log_sum[:, None]).exp()
    logits.copy_(torch.where(real[:, None], softmax - is_label.to(softmax.dtype), 0))


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(_widen(logits), labels, reduction="sum")


def add_product(total: Tensor | None, a: Tensor, b: Tensor, mm: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """total + a @ b, summed in at least float32 so that the number of chunks costs no precision."""
    if a.is_cuda and a.dtype == torch.bfloat16:
        if total is None:
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    if total is None and mm is torch.mm and a.dtype != torch.bfloat16:
        return a @ b
    if total is None:
        total = a.new_zeros(len(a), b.shape[1], dtype=torch.promote_types(a.dtype, torch.float32))
    if mm is torch.mm and total.dtype == a.dtype:
        return total.addmm_(a, b)
    # With no kernel that adds as it multiplies, blocks of rows keep the temporaries in the cache.
    for total_rows, a_rows in zip(total.split(1024), a.split(1024), strict=True):
        total_rows.add_(mm(a_rows, b))
    return total


class LMHead(nn.Module):
    """Hidden states [tokens, dim] and labels [tokens] -> the summed loss. A label of -100 is skipped.

    With `chunks` > 0, one chunk's logits exist at a time, and its gradients are taken on the spot,
    so that nothing is computed twice. A tied head has no weight; it is handed the embedding's.
    """

    def __init__(self, dim: int, vocab_size: int, chunks: int, tied: bool) -> None:
        super().__init__()
        self.weight = None if tied else nn.Parameter(torch.empty(vocab_size, dim))
        self.chunks = chunks
        self.skips_unlabelled = False
        self.mm: Callable[[Tensor, Tensor], Tensor] = torch.mm
        # For a weight that holds only some rows of the vocabulary: the first of them, and a function
        # from these rows' statistics to those of all rows.
        self.first_row = 0
        self.merge: Callable[[Tensor], Tensor] | None = None
        self.row_statistics, self.overwrite_with_gradient = row_statistics, overwrite_with_gradient
        self.plain_loss = plain_loss

    @property
    def is_plain(self) -> bool:
        """Otherwise the forward pass takes the gradients, and the backward pass does not read the weight."""
        return self.chunks == 0 and self.merge is None

    def compile_kernels(self, compiler: Callable[[Any], Any]) -> None:
        self.row_statistics = compiler(row_statistics)
        self.overwrite_with_gradient = compiler(overwrite_with_gradient)
        self.plain_loss = compiler(plain_loss)

    def forward(self, hidden: Tensor, labels: Tensor, embedding: Tensor | None = None) -> Tensor:
        weight = embedding if self.weight is None else self.weight
        assert weight is not None
        with torch.profiler.record_function("titan::loss"):
            if self.is_plain:
                return self.plain_loss(self.mm(hidden, weight.T), labels)
            size = -(-len(labels) // max(self.chunks, 1))
            if self.skips_unlabelled and self.chunks > 1:
                # Whole chunks, so that compiled kernels keep their shapes. For the count, the host has to wait.
                chunks = max(-(-int((labels >= 0).sum()) // size), 1)
                kept = (labels < 0).int().argsort(stable=True)[: chunks * size]
                hidden, labels = hidden.index_select(0, kept), labels[kept]
            return _ChunkedLoss.apply(hidden, weight, labels, self, size, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: LMHead, size: int, training: bool
    ) -> Tensor:
        losses, hidden_grads, weight_grad = [], [], None
        for rows, wanted in zip(hidden.detach().split(size), labels.split(size), strict=True):
            real, columns = wanted >= 0, wanted - head.first_row
            logits = head.mm(rows, weight.T)
            statistics = head.row_statistics(logits, columns)
            log_sum, picked = statistics if head.merge is None else head.merge(statistics)
            losses.append(torch.where(real, log_sum - picked, 0))
            if training:
                head.overwrite_with_gradient(logits, log_sum, columns, real)
                hidden_grads.append(head.mm(logits, weight))
                weight_grad = add_product(weight_grad, logits.T, rows, head.mm)
            del logits  # before the next chunk's are made
        if training:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        dtype = ctx.saved_tensors[0].dtype
        # A zero-bubble schedule keeps the graph and comes through here twice.
        spent = not keeps_graph()
        # A 1-element vector, unlike a scalar tensor, keeps its precision in the product.
        scaled = [
            torch.mul(g, scale.reshape(1), out=g if spent and g.dtype == dtype else torch.empty_like(g, dtype=dtype))
            for g in ctx.saved_tensors
        ]
        return *scaled, None, None, None, None
