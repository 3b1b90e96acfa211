"""The output projection and the cross-entropy loss, computed in chunks so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titan.torch_private import keeps_graph

_MATMUL_ROWS = 32  # a matmul gets a multiple of this, as oneDNN generates a kernel for each shape


def _rounded_up(count: int, unit: int) -> int:
    return max(-(-count // unit), 1) * unit


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def row_statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """Returns [2, tokens]: each row's log-sum-exp, and its label's logit (0 if another rank has that column)."""
    here = (columns >= 0) & (columns < logits.shape[1])
    picked = logits.gather(1, torch.where(here, columns, 0)[:, None])[:, 0]
    return torch.stack([_widen(logits).logsumexp(1), torch.where(here, _widen(picked), 0)])


def overwrite_with_gradient(logits: Tensor, log_sum: Tensor, columns: Tensor, has_label: Tensor) -> None:
    """Turns the logits into the loss's gradient, in place: the softmax, minus one at the label."""
    is_label = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32) == columns.int()[:, None]
    softmax = (_widen(logits) - log_sum[:, None]).exp()
    logits.copy_(torch.where(has_label[:, None], softmax - is_label.to(softmax.dtype), 0))


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(_widen(logits), labels, reduction="sum")


def add_product(total: Tensor | None, a: Tensor, b: Tensor, mm: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Returns total + a @ b, accumulated in at least float32 so that the number of chunks costs no precision."""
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
    # No kernel multiplies and accumulates here, so work in blocks of rows whose temporaries fit in the cache.
    for total_rows, a_rows in zip(total.split(1024), a.split(1024), strict=True):
        total_rows.add_(mm(a_rows, b))
    return total


def _product(
    a: Tensor, rows: int, b: Tensor, mm: Callable[[Tensor, Tensor], Tensor], out: Tensor | None = None
) -> Tensor:
    """Returns a @ b for the first `rows` rows of `a`, and zeros for any others."""
    if out is None and rows >= len(a):
        return mm(a, b)
    if out is None:
        out = a.new_empty(len(a), b.shape[1])
    if mm is torch.mm:
        torch.mm(a[:rows], b, out=out[:rows])
    else:
        out[:rows] = mm(a[:rows], b)
    if rows < len(a):
        out[rows:] = 0
    return out


class LMHead(nn.Module):
    """Takes hidden states [tokens, dim] and labels [tokens], and returns the summed loss. Labels of -100 are ignored.

    With `chunks` > 0, the logits are computed a chunk at a time and at once turned into their gradients, so nothing is
    computed twice. With tied embeddings the head has no weight, and `forward` is given the embedding's.
    """

    def __init__(self, dim: int, vocab_size: int, chunks: int, tied: bool) -> None:
        super().__init__()
        self.weight = None if tied else nn.Parameter(torch.empty(vocab_size, dim))
        self.chunks = chunks
        self.mm: Callable[[Tensor, Tensor], Tensor] = torch.mm
        # For loss parallelism, where the weight holds only some rows of the vocabulary: the first of those rows, and
        # a function that merges this rank's `row_statistics` with those of the other ranks.
        self.first_row = 0
        self.merge: Callable[[Tensor], Tensor] | None = None
        self.row_statistics, self.overwrite_with_gradient = row_statistics, overwrite_with_gradient
        self.plain_loss = plain_loss
        # While this is a list, each forward pass adds its tokens' losses to it, for the log of each data source.
        self.token_losses: list[Tensor] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it uses autograd's cross-entropy. Otherwise the backward pass does not read the weight."""
        return self.chunks == 0 and self.merge is None

    def compile_kernels(self, compiler: Callable[[Any], Any]) -> None:
        self.row_statistics = compiler(row_statistics)
        self.overwrite_with_gradient = compiler(overwrite_with_gradient)
        self.plain_loss = compiler(plain_loss)

    def forward(
        self, hidden: Tensor, labels: Tensor, embedding: Tensor | None = None, max_loss_tokens: int | None = None
    ) -> Tensor:
        """Given `max_loss_tokens`, it moves the tokens with a label to the front, and skips the others."""
        weight = embedding if self.weight is None else self.weight
        assert weight is not None
        with torch.profiler.record_function("titan::loss"):
            if self.is_plain:
                logits = self.mm(hidden, weight.T)
                if self.token_losses is not None:
                    log_sum, picked = self.row_statistics(logits.detach(), labels)
                    self.token_losses.append(torch.where(labels >= 0, log_sum - picked, 0))
                return self.plain_loss(logits, labels)
            size = -(-len(labels) // max(self.chunks, 1))
            needed = len(labels)
            if max_loss_tokens is not None:
                needed = min(_rounded_up(max_loss_tokens, unit) for unit in (_MATMUL_ROWS, size))
            options = self, size, needed, torch.is_grad_enabled()
            if needed >= len(labels):
                return _ChunkedLoss.apply(hidden, weight, labels, *options)
            # Keep whole chunks, so that compiled kernels always see the same shapes. Only the matmuls stop earlier.
            kept = (labels < 0).int().argsort(stable=True)[: _rounded_up(needed, size)]
            loss = _ChunkedLoss.apply(hidden.index_select(0, kept), weight, labels[kept], *options)
            if self.token_losses is not None:  # back to their tokens' places
                losses = self.token_losses.pop()
                self.token_losses.append(losses.new_zeros(len(labels)).index_copy_(0, kept, losses))
            return loss


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: LMHead, size: int, needed: int, training: bool
    ) -> Tensor:
        """The chunks have `size` tokens. Only the first `needed` tokens may have a label."""
        losses, hidden_grads, weight_grad = [], [], None
        # If all the logits take no more memory than a float32 weight gradient, save the logits' gradients instead.
        # One matmul in the backward pass then gives the weight gradient, already scaled and in the weight's dtype.
        trains_weight = training and ctx.needs_input_grad[1]
        saves_logits = trains_weight and len(labels) * hidden.element_size() <= 4 * weight.shape[1]
        kept, ctx.mm = hidden.new_empty(len(labels) if saves_logits else 0, len(weight)), head.mm
        for number, (rows, wanted) in enumerate(zip(hidden.detach().split(size), labels.split(size), strict=True)):
            has_label, columns = wanted >= 0, wanted - head.first_row
            live = needed - number * size
            logits = _product(
                rows, live, weight.T, head.mm, kept[number * size :][:size].detach() if saves_logits else None
            )
            statistics = head.row_statistics(logits, columns)
            log_sum, picked = statistics if head.merge is None else head.merge(statistics)
            losses.append(torch.where(has_label, log_sum - picked, 0))
            if training:
                head.overwrite_with_gradient(logits, log_sum, columns, has_label)
                hidden_grads.append(_product(logits, live, weight, head.mm))
            if trains_weight:
                weight_grad = kept if saves_logits else add_product(weight_grad, logits[:live].T, rows[:live], head.mm)
            del logits  # free them before the next chunk's are computed
        if training:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad, hidden[:needed] if saves_logits else None)
        token_losses = torch.cat(losses)
        if head.token_losses is not None:
            head.token_losses.append(token_losses)
        return token_losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad, hidden = ctx.saved_tensors
        # A zero-bubble schedule keeps the graph and comes through here twice.
        spent, dtype = not keeps_graph(), hidden_grad.dtype

        def scaled(x: Tensor, in_place: bool) -> Tensor:
            out = x if in_place and x.dtype == dtype else torch.empty_like(x, dtype=dtype)
            return torch.mul(x, scale.reshape(1), out=out)  # unlike a scalar, a vector keeps its precision

        if hidden is not None:
            weight_grad = ctx.mm(weight_grad[: len(hidden)].T, scaled(hidden, False))
        elif weight_grad is not None:  # a frozen weight has none
            weight_grad = scaled(weight_grad, spent)
        return scaled(hidden_grad, spent), weight_grad, None, None, None, None, None
