"""torch.compile, a block at a time: all blocks share one graph, and FSDP's hooks stay outside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from titan.spec.config import Compile


def compiler(settings: Compile, inductor_options: dict[str, Any] | None = None) -> Callable[[Any], Any]:
    options = inductor_options if settings.backend == "inductor" else None
    # With fullgraph, a graph break or too many recompilations is an error rather than a quiet return to eager mode.
    return partial(torch.compile, backend=settings.backend, fullgraph=True, dynamic=False, options=options or None)
