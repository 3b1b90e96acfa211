"""The forward and backward pass of a MoE layer's experts. A "row" is one (token, chosen expert) pair.

The experts run outside their block's compiled and checkpointed region, with a hand-written backward pass. So the number
of routed tokens is never a shape in a compiled graph, and `_ExpertPass` decides which activations are saved and which
matmuls overlap with the all-to-all.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from titan.kernels.swiglu import Rows
from titan.parallel.dispatch import Chunk, TokenDispatcher

if TYPE_CHECKING:
    from titan.models.moe import Experts

Deferred = list[Callable[[Tensor], Tensor]]  # for each trained weight, a function from it to its gradient


class Matrices(NamedTuple):
    """Each expert's matrix: `base`, and with LoRA also a multiple of `left @ right` (B @ A, or its transpose)."""

    base: Tensor
    left: Tensor | None = None
    right: Tensor | None = None

    def transposed(self) -> "Matrices":
        if self.left is None or self.right is None:
            return Matrices(self.base.mT)
        return Matrices(self.base.mT, self.right.mT, self.left.mT)


def run_experts(
    experts: "Experts",
    weights: Mapping[str, Tensor],
    residual: Tensor,
    x: Tensor,
    scores: Tensor,
    choices: Tensor,
    shared_experts: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Returns `residual` plus the results of the routed and the shared experts.

    The shared experts run between the two halves of the routed ones. So they overlap with the combine, and in the
    backward pass, which takes these steps in reverse, with the dispatch of the gradients.
    """
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    state = _PassState(experts, experts.options.dispatcher(choices, experts.n_experts), list(weights), trained)
    if experts.options.defers_weight_gradients and trained:
        deferring = _DeferredGradients.apply(state.deferred, *(weights[name] for name in trained))
        weights = {**weights, **dict(zip(trained, deferring, strict=True))}
    started = _ExpertPass.apply(state, x, scores.to(x.dtype), *weights.values())
    shared = [] if shared_experts is None else [shared_experts(x)]
    return _FinishCombine.apply(state, started, x.detach(), residual, *shared)


@dataclass
class _PassState:
    """What the two halves of one micro-batch's pass through the experts share."""

    experts: "Experts"
    dispatcher: TokenDispatcher
    names: list[str]  # of the experts' parameters
    trained: list[str]
    deferred: Deferred = field(default_factory=list)
    awaits_weight_gradients: bool = False  # the first half of a split backward pass has run
    in_flight: list[Any] = field(default_factory=list)  # one half starts a transfer, and the other takes it from here

    @property
    def needs_rows(self) -> bool:
        """Whether the backward pass reads the dispatched rows: for a gradient of `w13`, or to repeat its matmul."""
        return any(name.startswith("w13") for name in self.trained) or not self.experts.options.saves_gates

    def activation_inputs(self, gates: Tensor, scores: Tensor, chunk: Chunk) -> Rows:
        if self.experts.b13 is None:
            return Rows(gates, scores[chunk.rows], None)
        numbers = torch.arange(len(gates), dtype=torch.int32, device=gates.device)
        experts = torch.searchsorted(chunk.ends, numbers, right=True) + (chunk.experts.start or 0)
        return Rows(gates, scores[chunk.rows], experts)


class _DeferredGradients(torch.autograd.Function):
    """Passes the weights through unchanged. Autograd reaches it only in a pass that asks for weight gradients."""

    @staticmethod
    def forward(ctx: Any, deferred: Deferred, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.weights, ctx.deferred = weights, deferred
        return tuple(weight.view_as(weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *_: None) -> tuple[Tensor | None, ...]:
        return None, *(ctx.deferred.pop(0)(weight) for weight in ctx.weights)


class _ExpertPass(torch.autograd.Function):
    """Dispatch, expert matmuls and the start of the combine. Its empty result only links it to `_FinishCombine`.

    The router's scores are applied before the down projection, so the backward pass does not need the combined output.
    """

    @staticmethod
    def forward(ctx: Any, state: _PassState, x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        experts, dispatcher, options = state.experts, state.dispatcher, state.experts.options
        up, down, activation = experts.matrices(dict(zip(state.names, weights, strict=True)), x.dtype)
        scores = dispatcher.dispatch_scores(scores)
        [rows], arriving = dispatcher.dispatch(x)
        kept_gates = []

        def results() -> Iterator[Tensor]:
            for chunk in arriving:
                gates = experts.multiply(rows[chunk.rows], up.transposed(), chunk)
                if options.saves_gates:
                    kept_gates.append(gates)
                hidden = options.kernels.activate(
                    state.activation_inputs(gates, scores, chunk), activation, dispatcher.dynamic
                )
                del gates
                yield experts.multiply(hidden, down.transposed(), chunk)

        state.in_flight.append(dispatcher.combine(results()))
        ctx.state = state
        ctx.save_for_backward(*weights, scores, rows if options.saves_rows and state.needs_rows else None, *kept_gates)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        state: _PassState = ctx.state
        if state.awaits_weight_gradients:  # `_DeferredGradients` does the work
            return (None,) * (3 + len(state.names))
        experts, dispatcher, options = state.experts, state.dispatcher, state.experts.options
        saved = ctx.saved_tensors
        weights, (scores, rows, *kept_gates) = dict(zip(state.names, saved, strict=False)), saved[len(state.names) :]
        arrivals, arriving = state.in_flight.pop()
        row_grads = arrivals[-1]
        if rows is None and state.needs_rows:
            rows = arrivals[0]
        del arrivals
        up, down, activation = experts.matrices(weights, row_grads.dtype)
        widths = down.base.shape[2], up.base.shape[1]
        hidden, gate_grads = (row_grads.new_empty(len(row_grads), width) for width in widths)
        score_grads = torch.empty_like(scores)

        def input_grads() -> Iterator[Tensor]:
            for number, chunk in enumerate(arriving):
                at = chunk.rows
                gates = kept_gates[number] if kept_gates else experts.multiply(rows[at], up.transposed(), chunk)
                options.kernels.differentiate(
                    state.activation_inputs(gates, scores, chunk),
                    activation,
                    experts.multiply(row_grads[at], down, chunk),
                    (hidden[at], gate_grads[at], score_grads[at]),
                    dispatcher.dynamic,
                )
                del gates
                yield experts.multiply(gate_grads[at], up, chunk)

        returned, returned_scores = dispatcher.combine(input_grads()), dispatcher.combine_scores(score_grads)
        of_up, of_down = (up, gate_grads, rows), (down, row_grads, hidden)
        pending = [
            partial(experts.gradient, name, *(of_down if name.startswith("w2") else of_up), dispatcher.ends)
            for name in state.trained
        ]
        del of_up, of_down
        row_grads, hidden = torch.empty(0), torch.empty(0)  # each is freed once the gradients that need it are computed
        weight_grads: dict[str, Tensor | None] = dict.fromkeys(state.names)
        if options.defers_weight_gradients:
            state.deferred.extend(pending)
            state.awaits_weight_gradients = True
        else:  # the weight gradients are computed while the input gradients are being combined
            for name in reversed(state.trained):
                weight_grads[name] = pending.pop()(weights[name])
        return None, options.kernels.sum_rows(returned(), dispatcher.places), returned_scores(), *weight_grads.values()


class _FinishCombine(torch.autograd.Function):
    """Waits for the experts' results, and adds them to `others`. Its backward pass starts the gradients' dispatch."""

    @staticmethod
    def forward(ctx: Any, state: _PassState, _started: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        options = state.experts.options
        ctx.state, ctx.n_others = state, len(others)
        if state.needs_rows and not options.saves_rows:
            ctx.save_for_backward(x)
        return options.kernels.sum_rows(state.in_flight.pop()(), state.dispatcher.places, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.state.awaits_weight_gradients:
            return (None,) * (3 + ctx.n_others)
        if ctx.needs_input_grad[1]:  # not if the model's first adapter is on the shared experts
            ctx.state.in_flight.append(ctx.state.dispatcher.dispatch(*ctx.saved_tensors, grad))
        return None, grad.new_empty(0), None, *(grad,) * ctx.n_others
