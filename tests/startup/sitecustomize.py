"""run_tests.sh puts this folder on PYTHONPATH, so every Python that the tests start runs this first."""

import atexit
import gc
import sys

# At the default of 700, importing torch searches its modules for garbage again and again.
gc.set_threshold(50_000)
gc.real_freeze = gc.freeze  # for tests/savings.py too


def _is_loading(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _spare_torch(phase, _details):
    """No collection walks what exists while torch loads. Later objects are collected as ever."""
    if phase == "start" and (_is_loading("torch") or _is_loading("torch._dynamo")):
        gc.real_freeze()
        gc.freeze = gc.unfreeze = lambda: None  # the end of a run would thaw them all


gc.callbacks.append(_spare_torch)


@atexit.register
def _collect_once():
    """The program's garbage is finalized. Taking all of torch's modules apart after that would cost a second."""
    gc.callbacks.remove(_spare_torch)
    gc.collect()
    gc.real_freeze()
