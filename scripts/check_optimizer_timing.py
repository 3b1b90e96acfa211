"""Checks the optimizer benchmark's time for AdamW against torch.utils.benchmark, in fresh processes that take turns.

Exits 0 if the interval of their ratio holds 1. The reference shares only the parameter shapes with the benchmark.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from titan.bench.interleave import in_turn
from titan.bench.job import BenchJob
from titan.bench.measure import measure_job, only_value
from titan.micro.optimizer import parameter_shapes
from titan.results.read import STEP_TIME
from titan.results.stats import ratio_in_turns
from titan.runtime.world import device_type
from titan.spec.model import model_shape

REFERENCE = """
import json, sys, torch
from torch.utils.benchmark import Timer

shapes, arguments, device, seconds = json.loads(sys.argv[1])
weights = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
for weight in weights:
    weight.grad = torch.rand_like(weight)
optimizer = torch.optim.AdamW(weights, **arguments)
optimizer.step()
timer = Timer("optimizer.step()", globals={"optimizer": optimizer}, num_threads=torch.get_num_threads())
print(timer.blocked_autorange(min_run_time=seconds).mean)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="debug_model", help="the job whose model to take (debug_model)")
    parser.add_argument("--flags", default="default", help="as optimizer.flags")
    parser.add_argument("--rounds", type=int, default=6, help="launches of each side (6)")
    args = parser.parse_args()
    job = BenchJob(args.config, {"optimizer.flags": args.flags, "timing.seconds": 1}, benchmark="optimizer")
    config = job.check()
    shapes = list(parameter_shapes(model_shape(config.model)).values())
    task = json.dumps([shapes, config.optimizer.arguments, device_type("auto"), config.timing.seconds])

    def ours() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return only_value(measure_job(job, "titan", Path(folder), 3600), STEP_TIME)

    def reference() -> float:
        return float(subprocess.check_output([sys.executable, "-c", REFERENCE, task]))

    times: dict[object, list[float]] = {reference: [], ours: []}
    for turn in range(args.rounds):
        for side in in_turn([reference, ours], turn):
            times[side].append(side())
    for name, seconds in zip(("torch.utils.benchmark", "titan"), times.values(), strict=True):
        print(f"{name}: median {1e3 * median(seconds):.2f} ms of", *(f"{1e3 * one:.2f}" for one in seconds))
    change = ratio_in_turns(times[reference], times[ours])
    low, high = change.interval
    print(f"titan / torch.utils.benchmark: {change.value:.3f} (95% interval {low:.3f} to {high:.3f})")
    return 0 if low <= 1 <= high else 1


if __name__ == "__main__":
    sys.exit(main())
