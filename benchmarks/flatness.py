"""Trains a config for ten times its steps on CPU, and checks that memory and step time stay flat.

    python benchmarks/flatness.py benchmarks/configs/cpu_small.toml [--section.key value ...]      (or under torchrun)

A fixed matmul follows each step. Step times are counted in its time, so that a drifting machine cancels out.
"""

import argparse
import sys
import time
from statistics import median

import torch

from titan.kernels.allocator import use_allocator
from titan.metrics.memory import take_peak
from titan.runtime.world import join_world
from titan.spec.load import load_config, with_overrides
from titan.spec.overrides import parse_overrides
from titan.train.build import build_trainer

MOST_GROWTH = 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    args, overrides = parser.parse_known_args()
    config = load_config(args.config, parse_overrides(overrides))
    short, warmup = config.training.steps, config.metrics.warmup_steps or 2
    use_allocator(config.job.cpu_allocator)
    world = join_world("cpu", config.comm.init_timeout_seconds)
    trainer = build_trainer(with_overrides(config, {"training.steps": 10 * short}), world)
    square, product = torch.randn(1024, 1024), torch.empty(1024, 1024)
    costs, peaks = [], []
    for _ in range(10 * short):
        began = time.perf_counter()
        trainer.train_step(next(trainer.loader))
        stepped = time.perf_counter()
        for _ in range(30):
            torch.mm(square, square, out=product)
        costs.append((stepped - began) / (time.perf_counter() - stepped))
        peaks.append(world.max(take_peak(world.device).peak_bytes) / 2**20)
    trainer.loader.close()
    world.close()

    third = (len(costs) - warmup) // 3
    slowdown, growth = median(costs[-third:]) / median(costs[warmup:][:third]), peaks[-1] / peaks[short - 1]
    if world.rank == 0:
        print(f"peak memory: {peaks[short - 1]:,.0f} MiB after {short} steps, {peaks[-1]:,.0f} after {len(peaks)}")
        print(f"step time, the last {third} steps over the first {third} steady ones: {slowdown:.3f}")
    return int(max(slowdown, growth) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
