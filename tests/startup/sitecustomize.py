"""run_tests.sh puts this folder on PYTHONPATH, so every Python that the tests start runs this first."""

import atexit
import gc

# At the default of 700, importing torch searches its modules for garbage again and again.
gc.set_threshold(50_000)


@atexit.register
def _collect_once():
    """The program's garbage is finalized. Taking all of torch's modules apart after that would cost a second."""
    gc.collect()
    gc.freeze()
