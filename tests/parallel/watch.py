"""Records a step's collectives, and the functions that read a tensor's values on the host (host syncs)."""

import threading
import traceback
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tiny import ROOT

KINDS = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}


class Traffic:
    """Calls and bytes, by group and kind. A collective's bytes are those of its larger buffer."""

    def __init__(self):
        self.calls, self.bytes = Counter(), Counter()

    def add(self, group, kind, size, times=1):
        self.calls[group, kind] += times
        self.bytes[group, kind] += times * size

    def table(self):
        return {key: (calls, self.bytes[key]) for key, calls in self.calls.items() if calls}


class Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.traffic, self.readers = Traffic(), set()
        self._patches = ExitStack()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or compiled blocks would run eagerly

    def __enter__(self):
        thread = threading.current_thread()

        def watched(method):
            def read(tensor, *args, **kwargs):
                if threading.current_thread() is thread:
                    self._note_read()
                return method(tensor, *args, **kwargs)

            return read

        for name in ("tolist", "numpy", "cpu"):  # on a CPU, these call no operator
            self._patches.enter_context(mock.patch.object(torch.Tensor, name, watched(getattr(torch.Tensor, name))))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _note_read(self):
        ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(ROOT / "titan"))]
        named = [frame.name for frame in ours if not frame.name.startswith("<")]  # not a comprehension
        self.readers.add(named[-1] if named else "outside titan")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, torch.distributed.tensor.DTensor) for kind in types):
            return NotImplemented  # it comes back with plain tensors
        result = func(*args, **(kwargs or {}))
        if isinstance(func, torch._ops.HigherOrderOperator):
            return result
        masked = func is not torch.ops.aten.index.Tensor or any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if masked and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            self._note_read()
        name = func.__name__.split(".")[0].replace("_", "")
        if func.namespace in ("c10d", "_c10d_functional") and name not in ("waittensor", "wraptensorautograd"):
            boxed = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
            group = dist.ProcessGroup.unbox(boxed[0]) if boxed else _resolve_process_group(args[-1])
            size = max(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
            kind = next((kind for key, kind in KINDS.items() if name.startswith(key)), name)
            self.traffic.add(group.group_desc, kind, size)
        return result
