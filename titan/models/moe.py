"""A mixture-of-experts (MoE) layer and its experts' weights. The layer is dropless: no token is ever left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from titan.kernels.grouped import grouped_mm, grouped_outer, grouped_sum
from titan.kernels.swiglu import Activation, RowKernels
from titan.models.expert_pass import Matrices, run_experts
from titan.models.feed_forward import FeedForward
from titan.models.router import Router
from titan.parallel.dispatch import Chunk, TokenDispatcher
from titan.spec.layers import LayerSpec
from titan.spec.lora import is_factor
from titan.spec.shapes import Shape, has_experts


class MoE(nn.Module):
    """Holds the router and the experts. `MoEBlock` calls them one after the other."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.router = Router(spec)
        self.experts = Experts(spec)
        self.shared_experts = (
            FeedForward(spec.dim, spec.n_shared_experts * spec.ffn_dim) if spec.n_shared_experts else None
        )
        self.b2 = nn.Parameter(torch.empty(spec.n_experts * spec.dim)) if spec.moe_bias else None

    def add_output_biases(self, residual: Tensor, scores: Tensor, choices: Tensor) -> Tensor:
        """Adds the biases of the chosen experts' down projections, weighted by their scores.

        They do not depend on what the experts compute. So one small matmul here saves several passes over their rows.
        """
        if self.b2 is None:
            return residual
        all_scores = scores.new_zeros(len(scores), self.router.n_experts).scatter(1, choices, scores)
        return residual.addmm(all_scores.to(residual.dtype), self.b2.view(self.router.n_experts, -1))


@dataclass(frozen=True)
class ExpertOptions:
    """How the experts compute. None of these changes the result."""

    dispatcher: Callable[[Tensor, int], TokenDispatcher] = TokenDispatcher  # expert parallelism has its own
    kernels: RowKernels = field(default_factory=RowKernels)
    use_onednn: bool = False
    uneven_load: bool = False  # ranks get different numbers of rows, which must not make one look like a straggler
    # Activation checkpointing. The backward pass dispatches the rows again, or repeats the first matmul, if not saved.
    saves_rows: bool = True
    saves_gates: bool = True
    # Weights that FSDP does not manage are cast here: once a step if this is set, and otherwise in each pass.
    caches_casts: bool = False
    # A zero-bubble pipeline runs the backward pass in two halves: first for the inputs, and later for the weights.
    defers_weight_gradients: bool = False


class Experts(nn.Module):
    """Runs each token through its chosen SwiGLU experts, and adds their weighted sum to the residual stream.

    The experts' matrices are stacked along dimension 0, each gate projection before its up projection. So they are
    split, sharded and saved like any other 2-D weight, even over more ranks than there are experts.
    """

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.w13 = nn.Parameter(torch.empty(spec.n_experts * 2 * spec.ffn_dim, spec.dim))
        self.w2 = nn.Parameter(torch.empty(spec.n_experts * spec.dim, spec.ffn_dim))
        self.b13 = nn.Parameter(torch.empty(len(self.w13))) if spec.moe_bias else None
        self.n_experts, self.dim = spec.n_experts, spec.dim
        self.activation = Activation(None, spec.swiglu_limit, spec.swiglu_alpha)
        self.options = ExpertOptions()
        self.lora_scale = 1.0
        self._casts: dict[str, Tensor] = {}

    def add_adapter(self, matrix: str, rank: int, scale: float) -> None:
        """Gives every expert its own LoRA factors for "w13" or "w2". They are stacked as the matrices are."""
        outputs, inputs = self.get_parameter(matrix).shape
        self.register_parameter(f"{matrix}_lora_a", nn.Parameter(torch.empty(self.n_experts * rank, inputs)))
        self.register_parameter(f"{matrix}_lora_b", nn.Parameter(torch.empty(outputs, rank)))
        self.lora_scale = scale

    def forward(
        self,
        residual: Tensor,
        x: Tensor,
        scores: Tensor,
        choices: Tensor,
        shared_experts: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`residual` and `x` are [tokens, dim]; `scores` and `choices` are [tokens, active]."""
        weights: dict[str, Tensor] = dict(self.named_parameters())
        for weight in weights.values():
            if weight.dtype != x.dtype:  # otherwise autograd would upcast each gradient in an extra pass
                weight.grad_dtype = None
        return run_experts(self, weights, residual, x, scores, choices, shared_experts)

    def drop_copies(self) -> None:
        self._casts = {}

    def matrices(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[Matrices, Matrices, Activation]:
        """Returns both matrices in `dtype`, as [experts, out, in], and the activation with its bias."""
        experts = len(weights["w2"]) // self.dim
        casts = self._casts or {name: w.detach().to(dtype).unflatten(0, (experts, -1)) for name, w in weights.items()}
        is_cast = any(weight.dtype != dtype for weight in weights.values())
        self._casts = casts if self.options.caches_casts and is_cast else {}
        up, down = (
            Matrices(casts[name], casts.get(f"{name}_lora_b"), casts.get(f"{name}_lora_a")) for name in ("w13", "w2")
        )
        return up, down, self.activation._replace(bias=casts.get("b13"))

    def multiply(self, rows: Tensor, matrices: Matrices, chunk: Chunk) -> Tensor:
        product = self._grouped_mm(rows, matrices.base, chunk)
        if matrices.left is not None and matrices.right is not None:
            narrow = self._grouped_mm(rows, matrices.left, chunk)
            product.add_(self._grouped_mm(narrow, matrices.right, chunk), alpha=self.lora_scale)
        return product

    def _grouped_mm(self, rows: Tensor, matrices: Tensor, chunk: Chunk) -> Tensor:
        return grouped_mm(rows, matrices[chunk.experts], chunk.ends, self.options.use_onednn, self.options.uneven_load)

    def gradient(
        self, name: str, matrices: Matrices, outputs: Tensor, inputs: Tensor, ends: Tensor, weight: Tensor
    ) -> Tensor:
        """Returns the gradient of one of the parameters of `matrices`, given their inputs and their outputs' gradient.

        The first of a step starts the accumulation, so it gets the weight's dtype.
        """
        if matrices.left is not None and matrices.right is not None:
            all_rows = Chunk(slice(None), slice(None), ends)
            if name.endswith("lora_a"):
                outputs = self._grouped_mm(outputs, matrices.left, all_rows) * self.lora_scale
            else:
                inputs = self._grouped_mm(inputs, matrices.right.mT, all_rows) * self.lora_scale
        if name == "b13":
            grad = grouped_sum(outputs, ends).flatten()
        else:
            grad = grouped_outer(outputs, inputs, ends, self.options.use_onednn, self.options.uneven_load).flatten(0, 1)
        return grad if grad.dtype == weight.dtype or weight.grad is not None else grad.to(weight.dtype)


def stacked_matrices(shape: Shape, name: str) -> int:
    """Returns how many matrices or biases are stacked in a parameter of `Experts`, and 0 for any other parameter."""
    leaf = name.rpartition(".experts.")[2]
    per_expert = {"w13": 2, "b13": 2, "w2": 1}.get(leaf, int(leaf != name and is_factor(leaf)))
    return shape.n_experts * per_expert if has_experts(shape) else 0
