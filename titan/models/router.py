"""The MoE router: it picks each token's top-k experts and computes the auxiliary (load-balancing) loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from titan.spec.layers import LayerSpec


class Routing(NamedTuple):
    """What the router decided for this rank's tokens."""

    choices: Tensor  # [tokens, active]: the chosen experts
    auxiliary_loss: Tensor  # summed over the tokens
    tokens_per_expert: Tensor  # [experts], without padding


class TokenSplit(NamedTuple):
    """Which tokens this rank has. Context parallelism cuts each sequence, and tensor parallelism then cuts the
    flattened batch.
    """

    cp_rank: int = 0
    cp_degree: int = 1
    tp_rank: int = 0
    tp_degree: int = 1


class Router(nn.Module):
    balancing_bias: Tensor | None  # see `titan.models.balancing_bias`

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.n_experts, spec.dim))
        self.bias = nn.Parameter(torch.empty(spec.n_experts)) if spec.moe_bias else None
        self.register_buffer("balancing_bias", torch.zeros(spec.n_experts) if spec.has_balancing_bias else None)
        self.n_experts, self.top_k = spec.n_experts, spec.n_active_experts
        self.n_groups, self.top_groups = spec.n_expert_groups, spec.n_active_groups
        self.uses_sigmoid = spec.moe_score_function == "sigmoid"
        self.renormalize, self.route_scale = spec.moe_renormalize, spec.moe_route_scale
        self.force_load_balance = False  # for benchmarks: assigns experts round-robin, whatever the logits are
        # For `titan verify`: [tokens, experts], multiplied into the affinities for the top-k choice only.
        self.choice_preference: Tensor | None = None
        # Set by parallelism: this rank's tokens, and an all-reduce over the ranks that share their sequences.
        self.token_split = TokenSplit()
        self.all_reduce_counts: nn.Module = nn.Identity()

    def forward(self, x: Tensor, seq: int, padding_mask: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Takes tokens [tokens, dim], and returns the scores of their chosen experts [tokens, active] and the routing.

        `seq` is the length of this context-parallel rank's part of a sequence, and `padding_mask` is [rows, seq].
        Padding is routed round-robin, since it would otherwise all go to the same experts. No count or loss has it.
        """
        affinities = self._affinities(x)
        indices = torch.arange(len(x), device=x.device) + self.token_split.tp_rank * len(x)  # in the flattened batch
        choices = self._round_robin(indices, seq) if self.force_load_balance else self._choose(affinities.detach())
        is_token = None if padding_mask is None else ~padding_mask.flatten()[indices, None]
        if is_token is not None:
            choices = torch.where(is_token, choices, self._round_robin(indices, seq))
        scores = affinities.gather(1, choices)
        if self.renormalize:
            scores = _normalized(scores)
        if self.route_scale != 1:
            scores = scores * self.route_scale

        counts = self._count(choices, indices, seq, is_token)
        probabilities, demand = affinities, counts
        if self.uses_sigmoid:  # DeepSeek-V3's loss counts the experts that would be chosen without the bias and groups
            probabilities = _normalized(affinities)
            if not self.force_load_balance:
                demand = self._count(affinities.detach().topk(self.top_k).indices, indices, seq, is_token)
        return scores, Routing(
            choices, self._auxiliary_loss(probabilities, demand, indices, seq, is_token), counts.sum(0)
        )

    def _affinities(self, x: Tensor) -> Tensor:
        """Returns how well each expert suits each token: [tokens, experts], in at least float32."""
        logits = _Float32Logits.apply(x, self.weight) if x.dtype == torch.bfloat16 else x @ self.weight.T
        if self.bias is not None:
            logits = logits + self.bias
        return logits.sigmoid() if self.uses_sigmoid else logits.softmax(1)

    def _choose(self, affinities: Tensor) -> Tensor:
        """Returns each token's best experts, from among its best groups. A group is as good as its two best experts."""
        if self.choice_preference is not None:
            affinities = affinities * self.choice_preference
        if self.balancing_bias is not None:
            affinities = affinities + self.balancing_bias
        if self.top_groups < self.n_groups:
            by_group = affinities.unflatten(1, (self.n_groups, -1))
            best = by_group.topk(2).values.sum(2).topk(self.top_groups).indices
            is_best = (best[:, :, None] == torch.arange(self.n_groups, device=best.device)).any(1)
            affinities = torch.where(is_best[:, :, None], by_group, -torch.inf).flatten(1)
        return affinities.topk(self.top_k).indices

    def _count(self, choices: Tensor, indices: Tensor, seq: int, is_token: Tensor | None) -> Tensor:
        """Returns how many of this rank's tokens chose each expert: [sequences, experts]."""
        bins = (indices[:, None] // seq * self.n_experts + choices).flatten()
        counts = bins.new_zeros(len(choices) * self.token_split.tp_degree // seq * self.n_experts)
        ones = torch.ones_like(bins) if is_token is None else is_token.expand_as(choices).flatten().long()
        return counts.scatter_add(0, bins, ones).view(-1, self.n_experts)

    def _auxiliary_loss(
        self, probabilities: Tensor, counts: Tensor, indices: Tensor, seq: int, is_token: Tensor | None
    ) -> Tensor:
        """The loss is computed for each sequence. For a whole batch it would depend on which sequences share a rank."""
        load = self.all_reduce_counts(counts).to(probabilities.dtype)
        if is_token is None:
            load = load / (seq * self.token_split.cp_degree)
        else:
            load = load * self.top_k / load.sum(1, keepdim=True).clamp(min=1)
            probabilities = probabilities * is_token
        return self.n_experts * (load[indices // seq] * probabilities).sum()

    def _round_robin(self, indices: Tensor, seq: int) -> Tensor:
        positions = indices % seq + self.token_split.cp_rank * seq
        return (positions[:, None] * self.top_k + torch.arange(self.top_k, device=indices.device)) % self.n_experts


def _normalized(scores: Tensor) -> Tensor:
    return scores / scores.sum(1, keepdim=True).clamp(min=torch.finfo(scores.dtype).tiny)


class _Float32Logits(torch.autograd.Function):
    """Multiplies bfloat16 inputs into float32 logits. Tensor cores accumulate in float32, so a GPU casts nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight, None if x is None else grad.T @ x


def force_load_balance(model: nn.Module, enable: bool) -> None:
    """Applies `debug.moe_force_load_balance` to every router of the model."""
    for module in model.modules():
        if isinstance(module, Router):
            module.force_load_balance = enable
