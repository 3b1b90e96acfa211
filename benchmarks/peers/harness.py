"""What the workers of all other trainers share: the job, random batches, the clock and the result.

It does not import titan.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

RANK = int(os.environ["RANK"])


def read_job() -> Any:
    """Reads the JSON file named on the command line, and returns it with its keys as attributes."""
    return json.loads(Path(sys.argv[1]).read_text(), object_hook=lambda table: SimpleNamespace(**table))


def random_batches(job: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields tokens and labels, [local batch, seq]. Tensor-parallel ranks draw the same ones."""
    generator = torch.Generator().manual_seed(RANK // job.layout.tp)
    while True:
        size = (job.layout.local_batch_size, job.layout.seq_len + 1)
        rows = torch.randint(job.shape.vocab_size, size, generator=generator)
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def say_built(job: Any, trainer: str, parameters: int, trained_parameters: int | None = None, **settings: Any) -> None:
    """`settings` are the trainer's `recomputation`, `loss_chunks`, `reshard_after_forward` and `compiled` parts.

    A trainer with adapters also gives `trained_parameters`, and the setting `lora`.
    """
    asked = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF"))
    allocator = {"cuda_allocator": asked} if job.device == "cuda" else {"cpu_allocator": "system"}
    built = {
        "applied": {"trainer": trainer, **settings, **allocator},
        "environment": {"torch": torch.__version__, "threads": torch.get_num_threads()},
        "parameters": parameters,
        "trained_parameters": trained_parameters,
    }
    Path(job.folder, f"rank{RANK}.built").write_text(json.dumps(built))


def say_step(number: int) -> None:
    os.write(sys.stdout.fileno(), b"\nstep %d\n" % number)  # one write, as the ranks share the output


def measure(job: Any, step: Callable[[], None], trainer: str, parameters: int, **settings: Any) -> None:
    """Says what was built, then times the steps after the warm-up as one stretch, as titan does.

    A duel times the printed lines instead, and ends the process before its last step.
    """
    on_gpu = job.device == "cuda"
    say_built(job, trainer, parameters, **settings)

    def time_after(steps: range) -> float:
        for number in steps:
            step()
            say_step(number + 1)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = time_after(range(job.warmup_steps))
    seconds = time_after(range(job.warmup_steps, job.steps)) - start
    if on_gpu:
        peak = torch.cuda.max_memory_reserved()
    else:
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    result = {"step_time_s": seconds / (job.steps - job.warmup_steps), "peak_memory_bytes": peak}
    Path(job.folder, f"rank{RANK}.result").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
