"""Injects faults into real ranks from outside titan. The tests and scripts/qualify_trial.py share them."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

FAULTS = Path(__file__).with_name("faults")


def faulty_matmul(folder, rank, stage, call, bit=0, fate="flip"):
    """Returns variables that break a rank's `call`-th matmul in a stage.

    The `fate` "flip" flips one bit, only once. "raise", "out of memory" and "hang" happen in every launch.
    """
    fault = {"rank": rank, "stage": stage, "call": call, "bit": bit, "fate": fate, "once": str(folder / "flipped")}
    paths = [str(FAULTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"FAULT": json.dumps(fault), "PYTHONPATH": os.pathsep.join(paths)}


def slow_link(folder, a, b, bytes_per_s):
    """Returns variables that slow down the link between two ranks to `bytes_per_s`."""
    library, ends = folder / "slow_link.so", folder / "ends"
    ends.mkdir(parents=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, FAULTS / "slow_link.c", "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "SLOW_LINK": f"{a} {b} {bytes_per_s} {ends}"}


@contextmanager
def slowed_rank(launcher, rank, speed, period_s):
    """Stops and continues that rank of every launch below the process `launcher`, so that it runs at `speed`."""
    done = threading.Event()

    def find():
        for process in psutil.Process(launcher).children(recursive=True):
            if "titan.runtime.launch" in process.cmdline() and process.environ().get("RANK") == str(rank):
                return process

    def throttle():
        while not done.wait(0.2):
            with suppress(psutil.Error):
                process = find()
                while process and not done.wait(period_s * speed):
                    process.send_signal(signal.SIGSTOP)
                    time.sleep(period_s * (1 - speed))
                    process.send_signal(signal.SIGCONT)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
