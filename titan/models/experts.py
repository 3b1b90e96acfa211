"""A feed-forward part of experts, which drops no token.

Each of a token's choices is a row. Rows only ever move by gathers, in the backward pass too, so no sum depends on the
order in which a GPU's threads arrive.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titan.kernels.grouped import grouped_mm
from titan.spec.shapes import DecoderShape, Shape, has_experts

# Of this rank's tokens: their experts [tokens, active], their summed balance loss, and their rows for each expert.
Routing = tuple[Tensor, Tensor, Tensor]


class Router(nn.Module):
    """Tokens [tokens, dim] -> the weights of their experts, [tokens, active], and the `Routing`."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.n_experts, shape.dim))
        self.active, self.renormalize = shape.n_active_experts, shape.moe_renormalize
        self.forced = False  # the experts take turns, whatever the router says
        self.favour: Tensor | None = None  # [tokens, experts]: scales the probabilities, for the choice alone
        # Where ranks share sequences: this rank's (number, count) among those that cut each one, and among those that
        # cut the tokens laid end to end; and a sum over them all.
        self.context_share, self.tensor_share = (0, 1), (0, 1)
        self.sum_over_shares: nn.Module = nn.Identity()

    def forward(self, x: Tensor, seq: int, real: Tensor | None = None) -> tuple[Tensor, Routing]:
        """`seq` is the length of a sequence's context share. What is not `real` of those shares is padding, which the
        experts take in turns, since it would all go to the same ones, and which no count or loss includes.
        """
        tokens, experts = len(x), len(self.weight)
        wide = torch.promote_types(x.dtype, torch.float32)
        probabilities = (x.to(wide) @ self.weight.to(wide).T).softmax(1)
        places = torch.arange(tokens, device=x.device) + self.tensor_share[0] * tokens
        if self.forced:
            choices = self._in_turns(places, seq)
        else:
            scores = probabilities.detach()
            choices = (scores if self.favour is None else scores * self.favour).topk(self.active).indices
        if real is not None:
            real = real[places, None]
            choices = torch.where(real, choices, self._in_turns(places, seq))
        weights = probabilities.gather(1, choices)
        if self.renormalize:
            weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(wide).tiny)

        sequences = places // seq
        bins = (sequences[:, None] * experts + choices).flatten()
        counts = bins.new_zeros(tokens * self.tensor_share[1] // seq * experts)
        ones = torch.ones_like(bins) if real is None else real.expand_as(choices).flatten().long()
        counts = counts.scatter_add(0, bins, ones).view(-1, experts)
        # Shares of whole sequences: those of a batch would depend on which sequences meet on a rank.
        shares = self.sum_over_shares(counts).to(wide)
        if real is None:
            shares = shares / (seq * self.context_share[1])
        else:
            shares, probabilities = (
                shares * self.active / shares.sum(1, keepdim=True).clamp(min=1),
                probabilities * real,
            )
        return weights, (choices, experts * (shares[sequences] * probabilities).sum(), counts.sum(0))

    def _in_turns(self, places: Tensor, seq: int) -> Tensor:
        positions = places % seq + self.context_share[0] * seq
        return (positions[:, None] * self.active + torch.arange(self.active, device=places.device)) % len(self.weight)


class Experts(nn.Module):
    """SwiGLU on rows that are sorted by expert.

    The experts' matrices lie one below the other, each gate above its up projection. So they are split, sharded and
    saved as any other weight is, also over more ranks than there are experts.
    """

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.w13 = nn.Parameter(torch.empty(shape.n_experts * 2 * shape.ffn_dim, shape.dim))
        self.w2 = nn.Parameter(torch.empty(shape.n_experts * shape.dim, shape.ffn_dim))
        self.use_onednn = self.uneven = False

    def forward(self, block: Callable[..., Any], *inputs: Any) -> Any:
        """Runs the whole block, so that FSDP's hooks on this module stay outside what is compiled and recomputed."""
        return block(*inputs)

    def compute(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """The router's `weights` act before the last matmul, so the backward pass needs nothing that comes after it."""
        ends = counts.cumsum(0).int()
        w13, w2 = (weight.unflatten(0, (len(counts), -1)).mT for weight in (self.w13, self.w2))
        gate, up = grouped_mm(rows, w13, ends, self.use_onednn, self.uneven).chunk(2, 1)
        return grouped_mm(F.silu(gate) * up * weights, w2, ends, self.use_onednn, self.uneven)


class RoundTrip(nn.Module):
    """The rows' way to their experts and back, which expert parallelism replaces."""

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor, compute: Callable[..., Tensor]) -> Tensor:
        return compute(rows, weights, counts)


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.router = Router(shape)
        self.experts = Experts(shape)
        self.round_trip: nn.Module = RoundTrip()

    def forward(self, x: Tensor, seq: int, real: Tensor | None = None) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x, seq, real)
        choices, _, counts = routing
        if real is not None:  # padding travels too
            counts = torch.zeros_like(counts).scatter_add(0, choices.flatten(), torch.ones_like(choices.flatten()))
        order = choices.flatten().sort(stable=True).indices
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        of_tokens = order // choices.shape[1], places.view_as(choices)
        weights = _Spread.apply(weights.to(x.dtype).view(-1, 1), order, places[:, None])
        results = self.round_trip(_Spread.apply(x, *of_tokens), weights, counts, self.experts.compute)
        return _Collect.apply(results, *of_tokens), routing


def force_balance(model: nn.Module, forced: bool) -> None:
    for module in model.modules():
        if isinstance(module, Router):
            module.forced = forced


def stacked_matrices(shape: Shape, name: str) -> int:
    """How many matrices lie one below the other in a parameter of `Experts`; 0 for any other."""
    per_expert = {"w13": 2, "w2": 1}.get(name.rpartition(".experts.")[2], 0)
    return shape.n_experts * per_expert if has_experts(shape) else 0


class _Spread(torch.autograd.Function):
    """`x[sources]`, given also the `places` [len(x), copies] where each row of `x` lands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_of_copies(grad, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """The way back: for each source, the sum of its rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.sources = sources  # were it saved, recomputation would run all the way to here
        return _sum_of_copies(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.sources), None, None


def _sum_of_copies(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


class _WithSideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        ctx.loss_dtype = loss.dtype
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=ctx.loss_dtype)


def with_side_loss(x: Tensor, loss: Tensor) -> Tensor:
    """`x`, whose backward pass also takes the gradient of `loss`."""
    return _WithSideLoss.apply(x, loss)
