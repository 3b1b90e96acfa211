"""Times how long a rank waits for other ranks, by wrapping the PyTorch calls that wait.

Straggler detection needs this, and PyTorch has no hook for it. A process group's hooks and CUDA events tell when a
collective ran, but not how long the computing thread or stream was blocked by it. The wrappers are in place only during
the training loop of a job with several ranks. `metrics.enable_straggler_detection = false` leaves PyTorch unpatched.

On a CPU, such a call blocks the thread. On a GPU it returns at once, and blocks the stream that computes.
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
    """Counts the block as a wait. It is for work that is uneven by design, and so must not make a rank look slow."""
    return _spans[-1]()


def _wait_below(keys: Any, *args: Any) -> Any:
    """Calls the real operator. One from `torch.library.get_kernel` would hold the GIL, which gloo's threads need."""
    return wait_op.default.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)


@contextmanager
def watching_waits(span: Span, device: torch.device) -> Iterator[None]:
    """Runs every wait of the calling thread inside a `span()`. On a GPU, it is every wait of the current stream."""
    thread, stream = threading.get_ident(), torch.cuda.current_stream(device) if device.type == "cuda" else None

    def holds_up_work(waiting: Any = None) -> bool:
        if stream is None:
            return threading.get_ident() == thread
        # A GPU's backward pass runs in a thread that Python did not start. The loader and the saver have their own.
        is_training = threading.get_ident() == thread or threading.current_thread().name.startswith("Dummy-")
        if not is_training:
            return False
        return stream == (waiting if isinstance(waiting, torch.cuda.Stream) else torch.cuda.current_stream())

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
