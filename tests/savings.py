"""What every run does once, and which takes longer than a tiny run's steps."""

import gc
from functools import cache

_freeze = getattr(gc, "real_freeze", gc.freeze)  # tests/startup may have replaced it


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


def name_builtin_text_once():
    """Opening the builtin text hashes all of it, to find its tokens in the cache. A rank does so for its first trainer."""
    from titan.data.store import token_cache

    fingerprint_of, remembered = token_cache.fingerprint_of, cache(token_cache.fingerprint_of)
    token_cache.fingerprint_of = lambda *parts: (remembered if isinstance(parts[-1], tuple) else fingerprint_of)(*parts)
