"""Shows when a rank waits for others. PyTorch has no hook for that, so the calls that wait are wrapped for a while.

On a CPU such a call blocks the thread. On a GPU it returns at once, and holds up the stream that computes.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from titan.torch_private import wait_op

Span = Callable[[], AbstractContextManager[None]]

_spans: list[Span] = [nullcontext]


def as_a_wait() -> AbstractContextManager[None]:
    """For work that is shared out unequally by design, and so says nothing about a rank."""
    return _spans[-1]()


def _wait_below(keys: Any, *args: Any) -> Any:
    """A kernel from `torch.library.get_kernel` would keep the interpreter lock, which gloo's threads may need."""
    return wait_op.default.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)


@contextmanager
def watching_waits(span: Span, device: torch.device) -> Iterator[None]:
    """Every wait of the calling thread, or on a GPU of its stream, then takes place within a `span()`."""
    thread, stream = threading.get_ident(), torch.cuda.current_stream(device) if device.type == "cuda" else None

    def holds_up_work(waiting: Any = None) -> bool:
        if stream is None:
            return threading.get_ident() == thread
        # A GPU's backward pass runs in a thread that Python did not start. The loader and saves have their own.
        training = threading.get_ident() == thread or threading.current_thread().name.startswith("Dummy-")
        return training and stream == (
            waiting if isinstance(waiting, torch.cuda.Stream) else torch.cuda.current_stream()
        )

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call)
        def within_span(*args: Any, **kwargs: Any) -> Any:
            with span() if holds_up_work(*args[:1]) else nullcontext():
                return call(*args, **kwargs)

        return within_span

    # NCCL runs a blocking collective on the caller's stream, with no `Work`. FSDP waits for its own streams.
    calls: list[tuple[Any, str]] = [(dist.Work, "wait"), (dist, "all_reduce"), (dist, "all_to_all_single")]
    with ExitStack() as undo:
        for owner, name in (*calls, (torch.cuda.Stream, "wait_event")):
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, watched(getattr(owner, name)))
        # Compiled code waits through this operator, which only the dispatcher sees.
        libraries = [torch.library.Library(wait_op.default.namespace, "IMPL")]
        undo.callback(libraries.clear)  # a library's kernels go with it
        libraries[0].impl(wait_op.default, watched(_wait_below), "BackendSelect", with_keyset=True)
        _spans.append(span)
        undo.callback(_spans.pop)
        yield
