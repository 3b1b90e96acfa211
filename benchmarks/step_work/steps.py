"""Wraps a trainer's step function to count its work. Every trainer's worker uses it."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from counter import StepCounter

FOLDER = str(Path(tempfile.gettempdir(), "titan-step-work"))  # for what the trainers write
STEPS = 4  # of the job. The first compiles, the second gives the memory, and the third is counted. It logs nothing.


def counted(step: Callable[..., Any], out: Path, facts: dict[str, Any]) -> Callable[..., Any]:
    """Wraps a trainer's function for one step. After the third, it writes the counts and ends the process."""
    found: dict[str, Any] = facts | {"torch": str(torch.__version__)}

    def second(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = step(*args, **kwargs)
        found["device"] = torch.cuda.get_device_name()
        found["allocated_bytes"] = torch.cuda.max_memory_allocated()
        found["reserved_bytes"] = torch.cuda.max_memory_reserved()
        return result

    def third(*args: Any, **kwargs: Any) -> Any:
        counter = StepCounter()
        with counter.counting():
            step(*args, **kwargs)
        out.write_text(json.dumps(found | counter.counts(), indent=1) + "\n")
        os._exit(0)  # a trainer would go on to log speeds, which mean nothing here

    turns = iter([step, second, third])
    return lambda *args, **kwargs: next(turns)(*args, **kwargs)
