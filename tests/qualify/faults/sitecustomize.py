"""On PYTHONPATH, it gives one rank of `titan machine` the fault that FAULT describes as JSON."""

import json
import os
import runpy
import sys

# Python runs only the first sitecustomize on its path, and this one hides that of run_tests.sh.
_STARTUP = os.path.realpath(os.path.join(__file__, "../../../startup"))
if _STARTUP in map(os.path.realpath, sys.path):
    runpy.run_path(os.path.join(_STARTUP, "sitecustomize.py"))

FAULT = json.loads(os.environ.get("FAULT", "{}"))


def _break_matmul():
    import torch

    multiply, calls = torch.mm, 0

    def faulty(*args):
        nonlocal calls
        result, calls = multiply(*args), calls + 1
        if calls == FAULT["call"] and FAULT["fate"] == "raise":
            raise RuntimeError("uncorrectable ECC error")
        if calls == FAULT["call"] and not os.path.exists(FAULT["once"]):
            open(FAULT["once"], "x").close()
            data = result.view(-1).view(torch.uint8)
            data[FAULT["bit"] // 8 % len(data)] ^= 1 << FAULT["bit"] % 8
        return result

    torch.mm = faulty


_words = " ".join(sys.orig_argv)
_stage = "machine" if '"burn_in": null' in _words else "burn_in" if '"burn_in": ' in _words else None
if FAULT and (os.environ.get("RANK"), _stage) == (str(FAULT["rank"]), FAULT["stage"]):
    _break_matmul()
