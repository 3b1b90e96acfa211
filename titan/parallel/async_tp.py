"""Asynchronous TP: inductor cuts a collective and its matmul into pieces that overlap.

Where it cannot, it leaves the collective alone with no error, so the compiled graphs are counted.
"""

import warnings
from typing import Any

import torch.distributed as dist
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed import _symmetric_memory

from titan.spec.errors import TitanError

_PLAIN = ("_c10d_functional.all_gather_into_tensor.", "_c10d_functional.reduce_scatter_tensor.")


class AsyncTP(CustomGraphPass):
    """Inductor calls it with each graph, after its own passes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._fused = self._plain = 0
        self.counts: dict[str, int] | None = None  # of the graphs of the first training pass
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # deprecated, yet inductor asks for it
            if enable := getattr(_symmetric_memory, "enable_symm_mem_for_group", None):
                enable(group.group_name)

    @property
    def inductor_options(self) -> dict[str, Any]:
        # A graph from the cache would not be counted.
        return {"_micro_pipeline_tp": True, "post_grad_custom_post_pass": self, "fx_graph_cache": False}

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
