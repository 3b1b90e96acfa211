"""Counts the work that one training step gives the stand-in GPU, for any trainer. docs/method.md has the rules."""

import ctypes
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from overlap import Collective, Streams
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"}
# These allocate, or describe memory in a new way, and start no kernel.
NO_KERNEL = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "empty_permuted", "resize_"}
NO_KERNEL |= {"record_stream", "set_", "_unsafe_view", "unsafe_split", "is_pinned", "_reinterpret_tensor"}
# These overwrite their first argument, or take only its shape.
NOT_READ = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "zeros_like", "ones_like", "full_like"}
NOT_READ |= {"new_zeros", "new_ones", "new_full"}
COLLECTIVES = {
    "all_gather": ("allgather", "all_gather"),
    "reduce_scatter": ("reduce_scatter",),
    "all_reduce": ("allreduce", "all_reduce"),
    "all_to_all": ("alltoall", "all_to_all"),
    "send": ("send", "recv"),
}


def driver_count(name: str) -> int:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"stand_in_{name}").value


def device_bytes(values: Any) -> int:
    """Returns the bytes of the GPU tensors among `values`. Elements repeated by a stride of zero count once."""
    return sum(
        one.element_size() * math.prod(size for size, step in zip(one.shape, one.stride(), strict=True) if step)
        for one in tree_leaves(values)
        if isinstance(one, Tensor) and one.is_cuda
    )


def eager_bytes(op: OpOverload, given: dict[str, Any], result: Any) -> int:
    """Returns the bytes that an operator reads and writes. A tensor that it updates in place counts for both."""
    arguments, name = op._schema.arguments, op.overloadpacket.__name__
    written = [given.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write]
    read = [given.get(one.name) for one in arguments[name in NOT_READ :] if not one.is_out]
    return device_bytes(read) + device_bytes(written or result)


class StepCounter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()  # by kernel
        self.streams = Streams()
        self._in_flight: dict[Any, Collective] = {}  # by its work, or by the address of its result
        self._launches = self._host_waits = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def counting(self) -> Iterator[None]:
        run, wait = CachingAutotuner.run, FakeWork.wait

        def counted_run(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
            self._count_compiled(kernel.fn.__name__, zip(kernel.fn.arg_names, args, strict=False))
            return run(kernel, *args, **kwargs)

        def counted_wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
            self._finish(work)
            return wait(work, *args, **kwargs)

        self._launches -= driver_count("launches")
        self._host_waits -= driver_count("syncs")
        with (
            mock.patch.object(CachingAutotuner, "run", counted_run),
            mock.patch.object(FakeWork, "wait", counted_wait),
            self.streams.following_events(),
            self,
        ):
            yield
        self._launches += driver_count("launches")
        self._host_waits += driver_count("syncs")

    def counts(self) -> dict[str, Any]:
        sent: Counter[str] = Counter()
        exposed: Counter[str] = Counter()
        for collective in self.streams.collectives:
            sent[collective.kind] += collective.bytes
            exposed[collective.kind] += collective.bytes * collective.exposed
        return {
            "bytes": self.bytes.total(),
            "launches": self._launches,
            "host_waits": self._host_waits,
            "collective_bytes": dict(sent),
            "exposed_bytes": dict(exposed),
            "bytes_by_kernel": {name: size for name, size in self.bytes.most_common() if size},
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or FakeTensor in types:  # DTensor tries operators on fake tensors
            return func(*args, **kwargs)
        if any(kind is not Tensor for kind in types):  # a wrapper comes back with the tensors inside it
            return NotImplemented
        if func.namespace in ("c10d", "_c10d_functional"):
            return self._run_collective(func, args, kwargs)
        if func.namespace not in ("aten", "prims", "inductor") and device_bytes((args, kwargs)):
            with self:  # a trainer's own operator is counted by what it runs
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        waits = driver_count("syncs")
        result = func(*args, **kwargs)
        if driver_count("syncs") > waits:
            self.streams.wait_on_host()
        self._count_eager(func, _by_name(func, args, kwargs), result)
        return result

    def _count_eager(self, op: OpOverload, given: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__
        if name in MATMULS or "attention" in name:
            self.streams.launch_matmul()
            if "add" in name:  # what it adds to is read on top of a plain matmul's work
                self.bytes[name] += device_bytes(given["self"])
        elif not op.is_view and name not in NO_KERNEL:
            self.bytes[name] += eager_bytes(op, given, result)

    def _count_compiled(self, name: str, arguments: Iterable[tuple[str, Any]]) -> None:
        if name.startswith("triton_tem_"):  # from a template: a matmul, or FlexAttention
            self.streams.launch_matmul()
        else:
            self.bytes[name] += sum(device_bytes(one) * (1 + key.startswith("in_out_")) for key, one in arguments)

    def _run_collective(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        launches, name = driver_count("launches"), op.overloadpacket.__name__
        result = op(*args, **kwargs)
        self._launches -= driver_count("launches") - launches  # what the group without peers does in NCCL's place
        if name == "wait_tensor":
            self._finish(args[0].data_ptr())
        elif kind := next((kind for kind, words in COLLECTIVES.items() if any(one in name for one in words)), None):
            self._launches += 1
            collective = self.streams.start(kind, max(map(device_bytes, tree_leaves((args, result)))))
            if op.namespace == "_c10d_functional":
                self._in_flight[tree_leaves(result)[0].data_ptr()] = collective
            elif _by_name(op, args, kwargs).get("async_op", True):
                self._in_flight[dist.Work.unbox(tree_leaves(result)[-1])] = collective
            else:
                self.streams.wait_for(collective)
        return result

    def _finish(self, key: Any) -> None:
        if collective := self._in_flight.pop(key, None):
            self.streams.wait_for(collective)


def _by_name(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
