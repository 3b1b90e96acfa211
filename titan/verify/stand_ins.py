"""Replacements for the kernels that a dry run on fake tensors cannot execute.

They allocate what the real ones would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from titan.torch_private import aot_autograd, inductor_decompositions, min_cut_partition
from titan.torch_private.patches import takes_a_list
from titan.verify.tracker import TensorTracker

_aten, _prims = torch.ops.aten, torch.ops.prims
_ALSO_GENERATED = {_aten.copy, _aten.copy_, _aten.flip, _aten.full, _aten.gather, _aten.scatter, _aten.index}
_ALSO_GENERATED |= {_aten.cat, _prims.convert_element_type, _prims.iota, _prims.rev}


class FusedNorm(nn.RMSNorm):
    """Allocates like CUDA's RMSNorm, which saves its input and one number per row. The CPU's saves float32 copies."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if torch.compiler.is_compiling() else _NormAllocations.apply(x, self.weight)


class _NormAllocations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


def inductor_without_kernels(tracker: TensorTracker) -> Callable[..., Any]:
    """Returns a compile backend that saves what inductor would save, and does not count results that it would fuse."""

    def compile_graph(graph: fx.GraphModule, _inputs: Any) -> Callable[[list[Any]], Any]:
        fused = _fused_away(graph.graph)
        return takes_a_list(lambda inputs: _FusingInterpreter(graph, fused, tracker).boxed_run(inputs))

    return aot_autograd(
        fw_compiler=compile_graph,
        decompositions=inductor_decompositions(),
        partition_fn=partial(min_cut_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )


def _fused_away(graph: fx.Graph) -> set[fx.Node]:
    """Returns the pointwise results that only other generated kernels read, directly or through views."""

    def has(node: fx.Node, *tags: torch.Tag) -> bool:
        return any(tag in getattr(node.target, "tags", ()) for tag in tags)

    def generated(node: fx.Node) -> bool:
        untagged = getattr(node.target, "overloadpacket", None) in _ALSO_GENERATED
        return untagged or has(node, torch.Tag.pointwise, torch.Tag.reduction)

    def stays_inside(node: fx.Node) -> bool:
        return all(
            stays_inside(user) if getattr(user.target, "is_view", False) else generated(user) for user in node.users
        )

    return {node for node in graph.nodes if generated(node) and stays_inside(node)}


class _FusingInterpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, fused: set[fx.Node], tracker: TensorTracker) -> None:
        super().__init__(graph)
        self._fused, self._tracker = fused, tracker

    def run_node(self, node: fx.Node) -> Any:
        if node not in self._fused:
            return super().run_node(node)
        with self._tracker.not_counting():
            result = super().run_node(node)
        if node.target is not _aten.copy_.default:
            # The kernel that needs this result reads its inputs, so they live as long as it does.
            result.untyped_storage().inputs = self.fetch_args_kwargs_from_env(node)
        return result
