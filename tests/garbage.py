"""A run collects garbage, and walking all of torch's objects for that takes longer than a tiny run's steps."""

import gc

_freeze = gc.freeze


def spare_what_exists():
    """No collection in this process or its forks walks today's objects again. Later ones are collected as ever."""
    gc.collect()
    _freeze()
    gc.freeze = gc.unfreeze = lambda: None  # the end of a run would thaw them all
