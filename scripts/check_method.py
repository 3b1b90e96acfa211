"""Measures how often compare, history, bisect and tune are right. docs/performance.md holds the figures.

python scripts/check_method.py simulate [--trials 2000]   seeded simulations of the real code paths
python scripts/check_method.py gates [--trials 2000]      how often --fail-on worse passes an unchanged build
python scripts/check_method.py real                       three trials with the real trainer
python scripts/check_method.py loss --out DIR             what rounding and real changes do to a loss curve
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng

from titan.bench.bisect import Bisection
from titan.bench.interleave import compare_until_decided
from titan.bench.job import BenchJob
from titan.bench.measure import measure_job
from titan.bench.sweep import load_sweep
from titan.results.changes import MIN_CHANGE, find_changes
from titan.results.compare import Comparison, Rules, compare
from titan.results.groups import group_launches
from titan.results.history import Trend
from titan.results.history_verdict import judge_trends
from titan.results.loss import loss_gap
from titan.results.read import THROUGHPUT, TORCHBENCH, Launch, Results, load_results
from titan.spec.layout import Layout
from titan.spec.record import RunRecord
from titan.tune.results import Entry, Sample
from titan.tune.selection import select_winner

RESULTS = Path(__file__).parents[1] / "benchmarks/results"
NOISE = 0.02
METRICS = [f"m{index}" for index in range(10)]
HISTORIES = ("clean", "outliers", "coin", "sticky", "wander")
_RECORD = RunRecord(kind=TORCHBENCH, status="ok")


def noise(rng: Generator, shape: Any, outliers: float = 0) -> np.ndarray:
    """Returns lognormal noise, with a share of launches that are 1.1 to 1.6 times slower."""
    slow = np.where(rng.random(shape) < outliers, rng.uniform(1.1, 1.6, shape), 1)
    return np.exp(rng.normal(0, NOISE, shape)) * slow


def launches(rng: Generator, count: int, slowdown: float, outliers: float) -> Results:
    """Returns simulated results in which only the first metric is slowed."""
    times = noise(rng, (count, len(METRICS)), outliers)
    times[:, 0] *= 1 + slowdown
    return Results([Launch(Path(), _RECORD, dict(zip(METRICS, row, strict=True))) for row in times.tolist()])


def comparison_rate(trials: int, repeats: int | None, slowdown: float = 0, outliers: float = 0) -> float:
    """Returns the share of trials with any alarm, or with a slowdown the share that finds it.

    Without `repeats`, each trial runs until it is decided.
    """
    rng = default_rng(0)

    def once() -> Comparison:
        if repeats:
            return compare(launches(rng, repeats, 0, outliers), launches(rng, repeats, slowdown, outliers), Rules())
        a, b = (lambda: launches(rng, 1, 0, outliers)), (lambda: launches(rng, 1, slowdown, outliers))
        return compare_until_decided(a, b, Rules())

    verdicts = [[one.verdict for one in once().metrics.values()] for _ in range(trials)]
    return float(np.mean([row[0] == "worse" if slowdown else "worse" in row or "better" in row for row in verdicts]))


def advice_rates(
    trials: int, repeats: int, metrics: int, slowdown: float = 0, outliers: float = 0
) -> tuple[float, float, float]:
    """Returns the share of undecided comparisons that the advised launches decide, the share that half of them decide,
    and the median advice.
    """
    rng, outcomes, rules = default_rng(0), [], Rules(metrics=METRICS[:metrics])
    for _ in range(trials):
        sides = [(launches(rng, repeats, slower, outliers), slower) for slower in (0, slowdown)]
        if more := compare(sides[0][0], sides[1][0], rules).more_repeats:
            a, b = (side.launches + launches(rng, more, slower, outliers).launches for side, slower in sides)
            counts = (repeats + more, repeats + more // 2)
            decided = [not compare(Results(a[:count]), Results(b[:count]), rules).more_repeats for count in counts]
            outcomes.append((*decided, more))
    in_full, by_half, advice = np.transpose(outcomes)
    return in_full.mean(), by_half.mean(), float(np.median(advice))


def gate_passes(a: Results, b: Results) -> bool:
    return compare(a, b, Rules()).verdict(gate=True).exit_code == 0


def gate_rate(trials: int, repeats: int, outliers: float = 0) -> float:
    """Returns the share of unchanged builds that `compare --fail-on worse` passes."""
    rng = default_rng(0)
    sides = ([launches(rng, repeats, 0, outliers) for _ in "AB"] for _ in range(trials))
    return sum(gate_passes(a, b) for a, b in sides) / trials


def recorded_cases() -> list[list[Launch]]:
    """Returns the cases of benchmarks/results that have five launches, without their loss curves."""
    folders = sorted(folder for folder in RESULTS.iterdir() if any(folder.glob("run*.json")))
    groups = [group for folder in folders for group in group_launches(load_results(folder).launches)]
    for group in groups:
        group.record.windows = []
    return [group.launches for group in groups if len(group.launches) == 5]


def recorded_gate_rate(cases: list[list[Launch]]) -> tuple[int, int]:
    """Returns how many splits of a case's launches into two and three pass the gate, and how many splits there are."""
    passes = []
    for case in cases:
        for chosen in (chosen for size in (2, 3) for chosen in combinations(range(len(case)), size)):
            a, b = ([one for n, one in enumerate(case) if (n in chosen) == side] for side in (True, False))
            passes.append(gate_passes(Results(a), Results(b)))
    return sum(passes), len(passes)


def history_passes(values: np.ndarray) -> bool:
    """Whether `history --fail-on worse` passes these times."""
    nights = [Launch(Path(str(night)), _RECORD, {"m": value}) for night, value in enumerate(values.tolist())]
    trend = Trend("m", [[one] for one in nights], list(range(len(nights))), values.tolist(), find_changes(values))
    return judge_trends({"m": trend}, MIN_CHANGE).exit_code == 0


def gates(trials: int) -> int:
    for repeats in (2, 3, 5, 10):
        clean, disturbed = (gate_rate(trials, repeats, outliers) for outliers in (0, 0.05))
        print(f"compare, {repeats} a side: passes {clean:.1%}, and with 5% outliers {disturbed:.1%}", flush=True)
    cases = recorded_cases()
    print("compare, {} recorded cases: passes {} of {} splits".format(len(cases), *recorded_gate_rate(cases)))
    speeds = [[one.metrics.get(THROUGHPUT) for one in case] for case in cases]
    recorded = np.concatenate([np.median(one) / np.array(one) for one in speeds if all(one)])
    for points in (12, 50):
        for kind in (*HISTORIES, "recorded"):
            rng = default_rng(0)
            series = (
                rng.choice(recorded, points) if kind == "recorded" else history(rng, kind, points)
                for _ in range(trials)
            )
            print(
                f"history, {points} points, {kind}: passes {sum(map(history_passes, series)) / trials:.1%}", flush=True
            )
    return 0


def history(rng: Generator, kind: str, points: int = 50) -> np.ndarray:
    values = noise(rng, points, 0.05 if kind == "outliers" else 0)
    if kind == "wander":
        for index in range(1, points):
            values[index] = values[index - 1] ** 0.6 * values[index] ** 0.8
    if kind in ("coin", "sticky"):
        switches = np.cumsum(rng.random(points) < (0.5 if kind == "coin" else 0.15))
        values *= rng.uniform(1.45, 1.8) ** ((switches + rng.integers(2)) % 2)
    return values


def history_rates(trials: int, kind: str, shift: float = 0) -> tuple[float, float]:
    """Returns the share of series that alert (with a shift: within 3 points of it), and the share called flapping."""
    rng, outcomes = default_rng(0), []
    for _ in range(trials):
        values, start = history(rng, kind), rng.integers(30, 41)
        values[start:] *= 1 + shift
        found = find_changes(values)
        hits = [
            change for change in found.changes if not shift or (abs(change.index - start) <= 3 and change.ratio > 1)
        ]
        outcomes.append((bool(hits), found.flap_ratio is not None))
    alerts, flapping = np.mean(outcomes, axis=0)
    return alerts, flapping


def bisect_rates(trials: int, slowdown: float, outliers: float = 0) -> tuple[float, float, float]:
    """Bisects 64 commits. Returns the share that confirms the culprit, the share that confirms another, and the
    launches.
    """
    rng, outcomes = default_rng(0), []
    for _ in range(trials):
        culprit, calls = rng.integers(1, 65), []

        def measure(commit: str, culprit: int = culprit, calls: list[str] = calls) -> float:
            calls.append(commit)
            return float(noise(rng, 1, outliers)[0]) * (1 + slowdown * (int(commit) >= culprit))

        outcome = Bisection([str(index) for index in range(65)], measure).run()
        confirmed, right = outcome.status == "confirmed", outcome.suspects == [str(culprit)]
        outcomes.append((confirmed and right, confirmed and not right, len(calls)))
    found, wrong, calls_made = np.mean(outcomes, axis=0)
    return found, wrong, calls_made


def tune_rates(trials: int, gain: float, spread: float = 0.05) -> tuple[float, float, float]:
    """Simulates eight candidates, one of which is `gain` faster than the rest and than the current settings.

    Returns the share that claims a gain, the share whose interval holds the finalist's true gain, and the measured gain
    over the true one.
    """
    rng, outcomes, layout = default_rng(0), [], Layout(1, 1, 1, 1, 1, 1, 1, 1)

    def measure(entry: Entry) -> Sample:
        speed = entry.settings["speed"] * rng.lognormal(0, spread)
        return Sample(speed, speed * (1 + spread), 1)

    for _ in range(trials):
        current, *others = (Entry(str(n), {"speed": 1 + gain * (n == 4)}, layout, "none") for n in range(9))
        tuning = select_winner(current, others, len(others), measure, max_repeats=8)
        assert tuning.finalist and tuning.gain and tuning.gain.interval
        (low, high), true = tuning.gain.interval, tuning.finalist.settings["speed"]
        outcomes.append((tuning.winner is not current, low <= true <= high, tuning.gain.value / true))
    claimed, covered, ratio = np.mean(outcomes, axis=0)
    return claimed, covered, ratio


def advise(trials: int) -> None:
    for repeats in (3, 5, 10):
        for metrics, slowdown, outliers in ((1, 0, 0), (1, 0.02, 0), (10, 0, 0), (10, 0.02, 0.05)):
            in_full, by_half, advice = advice_rates(trials // 4, repeats, metrics, slowdown, outliers)
            name = f"{repeats} a side, {metrics} metrics, {slowdown:.0%} slower, {outliers:.0%} outliers"
            print(
                f"advice, {name}: median {advice:.0f} more, which decide {in_full:.1%}, and half as many {by_half:.1%}"
            )


def simulate(trials: int) -> int:
    for repeats in (3, 5, 10, None):
        for outliers in (0, 0.05):
            alarms, found = (comparison_rate(trials, repeats, slowdown, outliers) for slowdown in (0, 0.05))
            name = f"{repeats} a side" if repeats else "until decided"
            print(f"compare, {name}, {outliers:.0%} outliers: false alarms {alarms:.1%}, finds 5% {found:.1%}")
    advise(trials)
    for kind in HISTORIES:
        alarms, flapping = history_rates(trials, kind)
        found_by = ", ".join(f"{shift:.0%} {history_rates(trials, kind, shift)[0]:.1%}" for shift in (0.05, 0.1, 0.3))
        print(f"history, {kind}: false alarms {alarms:.1%}, called flapping {flapping:.1%}, finds {found_by}")
    for slowdown, outliers in ((0.1, 0), (0.1, 0.05), (0.05, 0)):
        found, wrong, calls = bisect_rates(trials, slowdown, outliers)
        name = f"{slowdown:.0%} culprit, {outliers:.0%} outliers"
        print(f"bisect, {name}: right {found:.1%}, wrong {wrong:.1%}, {calls:.0f} launches")
    for gain in (0, 0.1, 0.2):
        claimed, covered, ratio = tune_rates(trials, gain)
        print(
            f"tune, {gain:.0%} to gain: claims one {claimed:.1%}, interval holds {covered:.1%}, bias {ratio - 1:+.1%}"
        )
    return 0


SMALL_JOB = """
model = { dim = 128, n_layers = 4, n_heads = 4, n_kv_heads = 2, ffn_dim = 384, vocab_size = 256 }
training = { dataset = "synthetic", seq_len = 128, local_batch_size = 4, steps = 16 }
activation_checkpoint = { mode = "none" }
metrics = { log_freq = 2, peak_tflops = 1 }
"""
PROGRAM = "total = 0\nfor number in range({count}):\n    total += number * number\n"


def titan(folder: Path, *arguments: str) -> Any:
    command = [sys.executable, "-m", "titan", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)


def plant_slowdown(repository: Path) -> str:
    """Makes sixteen commits of a busy loop. The twelfth makes it 40% longer, and the ninth does not run."""

    def git(*arguments: str) -> str:
        identity = ["-c", "user.name=trial", "-c", "user.email=trial@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True).strip()

    repository.mkdir()
    git("init", "--quiet")
    for index in range(17):
        count = "" if index == 8 else 2_100_000 if index >= 11 else 1_500_000
        (repository / "work.py").write_text(f"# version {index}\n{PROGRAM.format(count=count)}")
        git("add", "work.py")
        git("commit", "--quiet", "-m", f"Version {index}")
    return git("rev-parse", "HEAD~5")


def real() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.toml").write_text(SMALL_JOB)
        both = ["compare", "job.toml", "job.toml", "--run", "configs", "--metric", THROUGHPUT]
        same = titan(folder, *both, "--max-repeats", "8")["metrics"][THROUGHPUT]
        print(f"a config against itself: {same}", flush=True)
        full = titan(folder, *both, "--set-b", "activation_checkpoint.mode=full")["metrics"][THROUGHPUT]
        print(f"full activation checkpointing against none: {full}", flush=True)
        culprit = plant_slowdown(folder / "repository")
        command = shlex.join([sys.executable, "work.py"])
        search = titan(folder / "repository", "bisect", "--good", "HEAD~16", "--command", command)
        print(f"bisect, with {culprit} planted: {search}")
    passed = same["verdict"] in ("same", "inconclusive") and full["verdict"] == "worse"
    return 0 if passed and search["culprit"] == culprit else 1


_ACCUMULATED = {"training.local_batch_size": 2, "training.loss_chunks": 4}
_TP, _COMPILED = {"parallelism.tensor_parallel_degree": 2}, {"compile.enable": True}
_HOT, _MIXED = {"optimizer.lr": 2e-2}, {"training.mixed_precision_param": "bfloat16"}
_PURE, _MUON = {"training.dtype": "bfloat16"}, {"optimizer.name": "Muon"}
# The settings of both sides, those of B alone, and whether they change what is learnt.
CURVES: list[tuple[dict[str, Any], dict[str, Any], bool]] = [
    ({}, _ACCUMULATED, False),
    ({}, _COMPILED, False),
    (_MUON, _ACCUMULATED, False),
    (_HOT, _ACCUMULATED, False),
    ({}, _MIXED, False),
    (_MIXED, _TP, False),
    (_MIXED, _COMPILED, False),
    (_MIXED | _HOT, _ACCUMULATED, False),
    (_PURE, _ACCUMULATED, False),
    ({}, {"optimizer.weight_decay": 0}, True),
    ({}, {"optimizer.lr": 2.2e-3}, True),
    ({}, {"optimizer.lr": 4e-3}, True),
    (_MIXED, {"optimizer.lr": 4e-3}, True),
]


def curve_name(settings: dict[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in settings.items()) or "plain"


def loss(out: Path) -> int:
    """Measures loss differences on the model of the sweep `loss_curves`. Runs that are already in `out` are not
    repeated.
    """
    base, wrong = load_sweep("loss_curves", {}, {"metrics.log_freq": 1})[1][0].job, 0

    def trained(settings: dict[str, Any]) -> RunRecord:
        name, ranks = curve_name(settings), settings.get("parallelism.tensor_parallel_degree", 1)
        if not (out / name).exists():
            measure_job(BenchJob(base.config, {**base.overrides, **settings}, ranks), name, out, 3600)
        return load_results(out / name).launches[0].record

    for shared, own, changes in CURVES:
        a, b = trained(shared), trained(shared | own)
        parts = [abs(y["loss"] / x["loss"] - 1) for x, y in zip(a.windows, b.windows, strict=True)]
        gap = loss_gap([a], [b])
        wrong += gap.changed != changes
        print(
            f"{curve_name(shared)}, with {curve_name(own)}: up to {max(parts[:20]):.0e} in 20 steps and "
            f"{max(parts):.0e} in {len(parts)}; {gap.share:.2g} of the allowance ({gap.describe()})",
            flush=True,
        )
    return int(wrong > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    for part in ("simulate", "gates"):
        parts.add_parser(part).add_argument("--trials", type=int, default=2000)
    parts.add_parser("real")
    parts.add_parser("loss").add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if args.part in ("simulate", "gates"):
        sys.exit((simulate if args.part == "simulate" else gates)(args.trials))
    sys.exit(loss(args.out) if args.part == "loss" else real())
