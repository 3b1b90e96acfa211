"""Async tensor parallelism: inductor splits a collective and its matmul into pieces that overlap.

Where inductor cannot do that, it leaves the collective as it is without an error. So titan counts the fused collectives
in the compiled graphs.
"""

import warnings
from typing import Any

import torch.distributed as dist
from torch import fx

from titan.spec.errors import TitanError
from titan.spec.record_fields import AsyncTPCounts
from titan.torch_private import (
    ASYNC_TP_OPTION,
    CustomGraphPass,
    all_gather_op,
    enable_symmetric_memory,
    reduce_scatter_op,
)

_PLAIN = (f"{all_gather_op}.", f"{reduce_scatter_op}.")


class AsyncTP(CustomGraphPass):
    """A graph pass that counts fused and plain collectives. Inductor calls it after its own passes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._fused = self._plain = 0
        self.counts: AsyncTPCounts | None = None  # in the graphs of the first training pass
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # deprecated, but inductor needs it
            if enable_symmetric_memory:
                enable_symmetric_memory(group.group_name)

    @property
    def inductor_options(self) -> dict[str, Any]:
        # A graph from the cache would not be counted.
        return {ASYNC_TP_OPTION: True, "post_grad_custom_post_pass": self, "fx_graph_cache": False}

    def __call__(self, graph: fx.Graph) -> None:
        called = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        self._fused += sum(name.startswith("symm_mem.fused_") for name in called)
        self._plain += sum(name.startswith(_PLAIN) for name in called)

    def uuid(self) -> None:
        return None

    def after_training_pass(self) -> None:
        self.counts = self.counts or {"fused": self._fused, "collectives": self._fused + self._plain}
        if not self.counts["fused"]:
            raise TitanError(
                f"parallelism.enable_async_tensor_parallel fused none of a block's {self._plain} collectives: this "
                "torch does not support it with these matmuls; turn it off"
            )
