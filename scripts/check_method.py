"""Measures how often compare, history and bisect are right. docs/statistics.md holds the figures.

python scripts/check_method.py simulate [--trials 2000]   seeded simulations of the real code paths
python scripts/check_method.py real                       three trials with the real trainer
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng

from titan.bench.bisect import Bisection
from titan.bench.interleave import compare_until_decided
from titan.results.changes import find_changes
from titan.results.compare import Comparison, Rules, compare
from titan.results.read import THROUGHPUT, TORCHBENCH, Launch, Results
from titan.spec.record import RunRecord

NOISE = 0.02
METRICS = [f"m{index}" for index in range(10)]
HISTORIES = ("clean", "outliers", "coin", "sticky", "wander")
_RECORD = RunRecord(kind=TORCHBENCH, status="ok")


def noise(rng: Generator, shape: Any, outliers: float = 0) -> np.ndarray:
    """Lognormal, with a share of launches that are 1.1 to 1.6 times slower."""
    slow = np.where(rng.random(shape) < outliers, rng.uniform(1.1, 1.6, shape), 1)
    return np.exp(rng.normal(0, NOISE, shape)) * slow


def launches(rng: Generator, count: int, slowdown: float, outliers: float) -> Results:
    """Only the first metric is slowed."""
    times = noise(rng, (count, len(METRICS)), outliers)
    times[:, 0] *= 1 + slowdown
    return Results([Launch(Path(), _RECORD, dict(zip(METRICS, row, strict=True))) for row in times.tolist()])


def comparison_rate(trials: int, repeats: int | None, slowdown: float = 0, outliers: float = 0) -> float:
    """The share with any alarm, or with a slowdown the share that finds it. No `repeats`: run until decided."""
    rng = default_rng(0)

    def once() -> Comparison:
        if repeats:
            return compare(launches(rng, repeats, 0, outliers), launches(rng, repeats, slowdown, outliers), Rules())
        a, b = (lambda: launches(rng, 1, 0, outliers)), (lambda: launches(rng, 1, slowdown, outliers))
        return compare_until_decided(a, b, Rules())

    verdicts = [[one.verdict for one in once().metrics.values()] for _ in range(trials)]
    return float(np.mean([row[0] == "worse" if slowdown else "worse" in row or "better" in row for row in verdicts]))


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
    """The share that alerts (with a shift: finds it within 3 points), and the share that is called flapping."""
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
    """Among 64 commits: the share that confirms the culprit, the share that confirms another, and the launches."""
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


def simulate(trials: int) -> int:
    for repeats in (3, 5, 10, None):
        for outliers in (0, 0.05):
            alarms, found = (comparison_rate(trials, repeats, slowdown, outliers) for slowdown in (0, 0.05))
            name = f"{repeats} a side" if repeats else "until decided"
            print(f"compare, {name}, {outliers:.0%} outliers: false alarms {alarms:.1%}, finds 5% {found:.1%}")
    for kind in HISTORIES:
        alarms, flapping = history_rates(trials, kind)
        found_by = ", ".join(f"{shift:.0%} {history_rates(trials, kind, shift)[0]:.1%}" for shift in (0.05, 0.1, 0.3))
        print(f"history, {kind}: false alarms {alarms:.1%}, called flapping {flapping:.1%}, finds {found_by}")
    for slowdown, outliers in ((0.1, 0), (0.1, 0.05), (0.05, 0)):
        found, wrong, calls = bisect_rates(trials, slowdown, outliers)
        name = f"{slowdown:.0%} culprit, {outliers:.0%} outliers"
        print(f"bisect, {name}: right {found:.1%}, wrong {wrong:.1%}, {calls:.0f} launches")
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
    """Sixteen commits of a busy loop. The twelfth makes it 40% longer, and the ninth does not run."""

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("simulate").add_argument("--trials", type=int, default=2000)
    parts.add_parser("real")
    args = parser.parse_args()
    sys.exit(simulate(args.trials) if args.part == "simulate" else real())
