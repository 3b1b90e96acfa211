"""With this folder on PYTHONPATH, one rank of `titan machine` gets the fault that FAULT describes as JSON."""

import json
import os
import runpy
import sys
import time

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
        if calls == FAULT["call"] and FAULT["fate"] == "out of memory":
            torch.ones(2**50)
        if calls == FAULT["call"] and FAULT["fate"] == "hang":
            time.sleep(600)
        if calls == FAULT["call"] and not os.path.exists(FAULT["once"]):
            open(FAULT["once"], "x").close()
            data = result.view(-1).view(torch.uint8)
            data[FAULT["bit"] // 8 % len(data)] ^= 1 << FAULT["bit"] % 8
        return result

    torch.mm = faulty


_is_rank = "titan.cli.worker" in sys.orig_argv or "--nproc=1" in sys.orig_argv  # a single rank has no launcher
_is_machine = _is_rank and "machine" in sys.orig_argv
_is_burn_in = any(word.startswith("--burn-in") for word in sys.orig_argv)
_stage = "burn_in" if _is_burn_in else "machine"
if _is_machine and FAULT and (os.environ.get("RANK", "0"), _stage) == (str(FAULT["rank"]), FAULT["stage"]):
    _break_matmul()
