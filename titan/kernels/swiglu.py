"""The elementwise kernels between the MoE experts' matmuls. When compiled, each is one pass over its tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titan import torch_private

# By default inductor unrolls only sums of fewer than 8 terms, so top-8 routing would get a slow, narrow reduction.
INDUCTOR_OPTIONS = {"unroll_reductions_threshold": 17}


def _activate(gates: Tensor, scores: Tensor) -> Tensor:
    gate, up = gates.chunk(2, 1)
    return F.silu(gate) * up * scores[:, None]


def _differentiate(
    gates: Tensor, scores: Tensor, grad: Tensor, hidden: Tensor, gate_grads: Tensor, score_grads: Tensor
) -> None:
    gate, up = gates.chunk(2, 1)
    activation = F.silu(gate)
    score_grads.copy_((grad * activation * up).sum(1))
    hidden.copy_(activation * up * scores[:, None])
    grad = grad * scores[:, None]
    gate_grads.copy_(torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * activation], 1))


def _sum_rows(rows: Tensor, places: Tensor, start: Tensor | None) -> Tensor:
    sums = rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)
    return sums if start is None else start + sums


class RowKernels:
    """Runs those kernels, compiled or not. With `dynamic`, one compiled kernel serves any number of rows."""

    def __init__(self, compiler: Callable[[Any], Any] | None = None) -> None:
        self._compiled = {one: compiler(one) for one in (_activate, _differentiate, _sum_rows)} if compiler else {}

    def activate(self, gates: Tensor, scores: Tensor, dynamic: bool) -> Tensor:
        """Returns SwiGLU times the scores. `gates` is [rows, 2 * width]: the gate, then the up projection."""
        return self._run(_activate, dynamic, gates, scores)

    def differentiate(
        self, gates: Tensor, scores: Tensor, grad: Tensor, out: tuple[Tensor, Tensor, Tensor], dynamic: bool
    ) -> None:
        """The backward pass of `activate`. It writes the recomputed result and both inputs' gradients to `out`."""
        self._run(_differentiate, dynamic, gates, scores, grad, *out)

    def sum_rows(self, rows: Tensor, places: Tensor, start: Tensor | None) -> Tensor:
        """Returns `start` plus the sum of each token's rows, whose indices are `places` [tokens, active]."""
        return self._run(_sum_rows, False, rows, places, start)

    def _run(self, function: Callable[..., Any], dynamic: bool, rows: Tensor, *others: Tensor | None) -> Any:
        if not self._compiled or len(rows) < 2:  # sizes of 0 and 1 would each get a graph of their own
            return function(rows, *others)
        # Detach slices, or the compiled graph would be specialized to the size of the tensor that they come from.
        tensors = [one if one is None else one.detach() for one in (rows, *others)]
        for tensor in tensors if dynamic else ():
            torch_private.mark_dynamic(tensor, 0)
        return self._compiled[function](*tensors)
