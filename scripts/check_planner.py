"""Measures what the planner predicts, and writes it to benchmarks/planner/ for docs/performance.md.

    python scripts/check_planner.py small       tensor memory of small jobs on real gloo ranks
    python scripts/check_planner.py inductor    the allocator's own peak for compiled jobs
    python scripts/check_planner.py large       8B and 70B on fake tensors
    python scripts/check_planner.py shapes      step times of shapes outside the calibration, on a quiet machine
    python scripts/check_planner.py choices     step times of the planner's candidates, likewise
    python scripts/check_planner.py calibration DIR    copies DIR's machine.json and cpu_calibration records

Then run scripts/update_performance.py.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from scripts.planner_tables import DATA, cpu_cluster
from tests.plan.cases import LARGE, SMALL, fake_peak, small_settings, tracked_peaks
from tests.ranks import run_ranks
from titan.bench.runner import slug
from titan.kernels.allocator import use_allocator
from titan.plan.records import read_measurements
from titan.plan.search import Search
from titan.results.read import case_of
from titan.runtime.world import World
from titan.spec.files import write_atomically
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.spec.record import RunRecord
from titan.train.build import build_trainer

Case = dict[str, Any]
WARMUP, ROUNDS = 2, 11


def cpu_job(dim: int, layers: int, ffn: int, vocabulary: int, seq_len: int, rows: int, **more: Any) -> Case:
    sizes = {"dim": dim, "n_layers": layers, "ffn_dim": ffn, "vocab_size": vocabulary}
    training = {"dataset": "synthetic", "seq_len": seq_len, "local_batch_size": rows, "loss_chunks": 2}
    settings = {f"model.{k}": v for k, v in sizes.items()} | {f"training.{k}": v for k, v in training.items()}
    settings |= {"job.device": "cpu", "activation_checkpoint.mode": "none"}
    return settings | {key.replace("__", "."): value for key, value in more.items()}


# The first of each is the reference, a case of the calibration's kind.
SHAPES = {
    1: {
        "reference": cpu_job(256, 4, 768, 2048, 256, 2),
        "width 896": cpu_job(896, 2, 2560, 3000, 160, 2),
        "deep and narrow": cpu_job(160, 14, 448, 1500, 192, 3),
        "sequence 1,280": cpu_job(320, 2, 896, 2500, 1280, 1),
        "plain loss, 24,000 ids": cpu_job(224, 3, 640, 24000, 192, 3, training__loss_chunks=0),
        "recomputed, 2 parts": cpu_job(
            288, 3, 832, 3500, 224, 2, activation_checkpoint__mode="full", training__global_batch_size=4
        ),
    },
    2: {
        "reference": cpu_job(256, 4, 768, 2048, 256, 2),
        "FSDP2": cpu_job(416, 3, 1152, 3000, 448, 1),
        "DDP": cpu_job(288, 5, 768, 5000, 160, 3, parallelism__data_parallel_replicate_degree=2),
        "TP": cpu_job(480, 2, 1344, 7000, 320, 2, parallelism__tensor_parallel_degree=2),
        "CP": cpu_job(352, 3, 960, 2500, 896, 1, parallelism__context_parallel_degree=2),
        "PP": cpu_job(352, 5, 960, 2500, 160, 4, parallelism__pipeline_parallel_degree=2),
    },
}
CHOOSING = cpu_job(352, 4, 960, 5120, 256, 2, training__global_batch_size=4)


def interleaved_times(world: World, cases: list[Case]) -> list[list[float]]:
    """Returns each case's step times. The cases take turns, so that a drifting machine favours none."""
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // world.size))
    use_allocator("auto")
    trainers = [build_trainer(load_config(None, case), world) for case in cases]
    times: list[list[float]] = [[] for _ in cases]
    for round_number in range(-WARMUP, ROUNDS):
        for trainer, own in list(zip(trainers, times, strict=True))[:: 1 if round_number % 2 else -1]:
            batch = next(trainer.loader)
            world.barrier()
            began = time.perf_counter()
            trainer.train_step(batch)
            world.barrier()
            own += [round(time.perf_counter() - began, 4)] * (round_number >= 0)
    for trainer in trainers:
        trainer.loader.close()
    return times


def timed(cases: dict[str, Case], ranks: int) -> list[Case]:
    times = run_ranks(interleaved_times, ranks, list(cases.values()))[0]
    print(*(f"{name}: {statistics.median(own):.3f} s" for name, own in zip(cases, times, strict=True)), sep="\n")
    return [
        {"name": name, "ranks": ranks, "settings": case, "step_times_s": own}
        for (name, case), own in zip(cases.items(), times, strict=True)
    ]


def shapes() -> list[Case]:
    return [row for ranks, cases in SHAPES.items() for row in timed(cases, ranks)]


def choices() -> list[Case]:
    """Returns the planner's three best candidates, and its best of every other layout."""
    config = load_config(None, CHOOSING)
    ranked = Search(config, flavor_shape(config.model), cpu_cluster(), 2).best(100)
    layouts = [(one.prediction.job.layout.describe(), one.prediction.job.schedule) for one in ranked]
    chosen = [n for n, layout in enumerate(layouts) if n < 3 or layout not in layouts[:n]]
    return timed({f"choice {n + 1}": CHOOSING | ranked[n].settings for n in chosen} | {"as configured": CHOOSING}, 2)


def small() -> list[Case]:
    rows = []
    for ranks, cases in SMALL.items():
        settings = [small_settings(case) for case in cases.values()]
        peaks = [max(by_rank) for by_rank in zip(*run_ranks(tracked_peaks, ranks, settings), strict=True)]
        rows += [
            {"name": name, "ranks": ranks, "settings": own, "bytes": peak}
            for name, own, peak in zip(cases, settings, peaks, strict=True)
        ]
    return rows


def allocator_peak(world: World, settings: Case) -> int:
    """Returns the CPU allocator's peak bytes as the profiler sees them. That includes inductor's kernels."""
    trainer = build_trainer(load_config(None, settings), world)
    batch = next(trainer.loader)
    trainer.train_step(batch)
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.train_step(batch)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = peak = 0
    for event in events:
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, live)
    trainer.loader.close()
    return peak + 12 * trainer.workload.shape.parameters  # the weights and both moments were there before


def inductor() -> list[Case]:
    compiled = cpu_job(256, 6, 896, 8192, 512, 2, compile__enable=True, training__loss_chunks=4)
    per_op = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
    cases = {"compiled": compiled, "compiled, per-op recomputation": compiled | per_op}
    return [
        {"name": name, "ranks": 1, "settings": case, "bytes": run_ranks(allocator_peak, 1, case)[0]}
        for name, case in cases.items()
    ]


def large() -> list[Case]:
    return [
        {"name": name, "config": preset, "ranks": ranks, "settings": case, "bytes": fake_peak(preset, ranks, case)}
        for name, (preset, ranks, case) in LARGE.items()
    ]


def copy_calibration(source: Path) -> None:
    """Copies the launch with the median speed of each case."""
    cases: dict[str, list[RunRecord]] = {}
    for record in read_measurements(source):
        cases.setdefault(f"run-{slug(case_of(record))}" if record.kind == "train" else "machine", []).append(record)
    for old in (DATA / "calibration").glob("*.json"):
        old.unlink()
    for name, launches in cases.items():
        record = sorted(launches, key=lambda one: one.summary.get("step_time_s", 0))[len(launches) // 2]
        record.windows, record.command = [], []
        if record.kind == "machine":
            record.summary["ranks"] = [rank | {"host": "node"} for rank in record.summary["ranks"]]
        else:
            settings = load_config(None, record.config | {"job": {"device": "cpu"}})
            record.config = settings.model_dump(mode="json", exclude_defaults=True)
        write_atomically(DATA / "calibration" / f"{name}.json", record.model_dump_json() + "\n")


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (small, inductor, large, shapes, choices)}
    match sys.argv[1:]:
        case ["calibration", folder]:
            copy_calibration(Path(folder))
        case [name] if name in trials:
            lines = ",\n".join(f"  {json.dumps(row)}" for row in trials[name]())
            write_atomically(DATA / f"{name}.json", f"[\n{lines}\n]\n")
        case _:
            sys.exit(__doc__)
