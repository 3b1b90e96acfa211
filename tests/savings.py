"""What every run does once, and which takes longer than a tiny run's steps."""

import gc
from functools import cache

_freeze = gc.freeze


def spare_what_exists():
    """No collection in this process or its forks walks today's objects again. Later ones are collected as ever."""
    gc.collect()
    _freeze()
    gc.freeze = gc.unfreeze = lambda: None  # the end of a run would thaw them all


def measure_once():
    """Runs in this process and its forks share the matmul ceiling, and the counts of a built-in shape."""
    from titan.metrics import ceiling
    from titan.workloads import choose, counting

    counts = cache(lambda shape, seq_len: counting.checked_counts(shape, choose.plain_model(shape)[0], seq_len))
    choose.checked_counts = lambda shape, _model, seq_len: counts(shape, seq_len)
    ceiling.matmul_flops_per_s = cache(ceiling.matmul_flops_per_s)
