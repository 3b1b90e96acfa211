"""Real jobs in which one rank is slowed from outside the product. `scripts/straggler_trial.py` runs them too."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from tests.checkpoint.jobs import train_config_in
from tests.tiny import tiny_config
from titan.data.loader import TrainLoader
from titan.models.decoder import Decoder
from titan.optim.optimizer import ShardOptimizer
from titan.train.loop import Loop
from titan.train.trainer import Trainer

LAYOUTS = {
    "fsdp": {},
    "ddp": {"parallelism.data_parallel_replicate_degree": 2},  # HSDP on four ranks
    "tp": {"parallelism.tensor_parallel_degree": 2},
    "cp": {"parallelism.context_parallel_degree": 2},
    "pp": {"parallelism.pipeline_parallel_degree": 2},
    "interleaved": {
        "parallelism.pipeline_parallel_degree": 2,
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B",
        "model.n_layers": 4,
    },
    "heavy_head": {"parallelism.pipeline_parallel_degree": 2, "model.vocab_size": 8192},
    "compiled": {
        "parallelism.tensor_parallel_degree": 2,
        "compile.enable": True,
        "compile.backend": "aot_eager",
        "compile.components": "model",
    },
    "muon": {"optimizer.name": "Muon"},
    "saving": {"checkpoint.enable": True, "checkpoint.interval": 2, "checkpoint.async_mode": "async"},
}
CAUSES = {
    **dict.fromkeys(("forward", "backward", "optimizer", "between", "stopped"), "stalls"),
    "data": "data",
    "spin": "compute",
}
_STOPPER = """
import os, signal, sys, time
pid, pause = int(sys.argv[1]), float(sys.argv[2])
signal.signal(signal.SIGTERM, lambda *_: (os.kill(pid, signal.SIGCONT), os._exit(0)))
print(flush=True)
while True:
    os.kill(pid, signal.SIGSTOP), time.sleep(pause), os.kill(pid, signal.SIGCONT), time.sleep(0.01)
"""


class Trial(NamedTuple):
    layout: str
    fault: str | None = None
    rank: int = 0
    times: float = 2  # as long as the rank would take for its own work
    settings: tuple = ()


@contextmanager
def slowed(fault, times):
    """Once a step, adds a multiple of what the step before took of this rank's core. "stopped" does so every 10 ms."""
    owed, spun = [0.0], [0.0]

    def delay(*_):
        seconds, owed[0] = owed[0], 0.0
        if fault == "spin":
            end, spun[0] = time.thread_time() + seconds, spun[0] + seconds
            while time.thread_time() < end:
                pass
        elif seconds:
            time.sleep(seconds)

    def timed_step(*args):
        start = time.thread_time() - spun[0]
        result = train_step(*args)
        owed[0] = (times - 1) * (time.thread_time() - spun[0] - start)
        return result

    def delayed(*args, **kwargs):
        if fault != "backward":
            delay()
        result = original(*args, **kwargs)
        if fault == "backward" and result.requires_grad:
            result.register_hook(delay)
        return result

    def stopped_run(self):
        command = [sys.executable, "-S", "-c", _STOPPER, str(os.getpid()), str(0.01 * (times - 1))]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as stopper:
            try:
                stopper.stdout.readline()
                return run(self)
            finally:
                stopper.terminate()

    with ExitStack() as stack:
        if fault == "stopped":
            run = Loop.run
            stack.enter_context(mock.patch.object(Loop, "run", stopped_run))
        else:
            owner, name = {
                "optimizer": (ShardOptimizer, "step"),
                "between": (Loop, "_after_step"),
                "data": (TrainLoader, "__next__"),
            }.get(fault, (Decoder, "forward"))
            train_step, original = Trainer.train_step, getattr(owner, name)
            stack.enter_context(mock.patch.object(Trainer, "train_step", timed_step))
            stack.enter_context(mock.patch.object(owner, name, delayed))
        yield


def run_trials(world, trials, folder, settings):
    """For `run_cases`: each trial's record."""
    records = {}
    for trial in trials:
        torch._dynamo.reset()
        place = {"job.dump_folder": f"{folder}/{world.gather(time.time_ns())[0]}", "metrics.peak_tflops": 1}
        config = tiny_config(place, settings, LAYOUTS[trial.layout], dict(trial.settings))
        with ExitStack() as stack:
            if trial.fault and world.rank == trial.rank:
                stack.enter_context(slowed(trial.fault, trial.times))
            records[trial] = train_config_in(world, config)
    return records
