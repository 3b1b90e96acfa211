"""Trains on real ranks, with one of them slowed or with none, and counts whom `summary.straggler` names.

    python scripts/straggler_trial.py --nproc 2 --slowed 28 --healthy 20 --busy 1

Exits with 0 if at least 9 of 10 slowed ranks are named, and no healthy rank is.
"""

import argparse
import contextlib
import io
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.ranks import run_cases
from tests.train.slow_ranks import CAUSES, LAYOUTS, Trial, run_trials

JOB = {"model.dim": 128, "model.ffn_dim": 384, "training.seq_len": 128, "training.steps": 20}
JOB |= {"comm.train_timeout_seconds": 30}


def draw_trials(options: argparse.Namespace) -> list[Trial]:
    """Returns trials that cycle through the faults and layouts, so that a short series has each of them."""
    draw, trials = random.Random(options.seed), []
    layouts = draw.sample(options.layouts, len(options.layouts))
    for number in range(options.slowed + options.healthy):
        fault = options.faults[number % len(options.faults)] if number < options.slowed else None
        settings = (("metrics.log_freq", draw.choice([1, 3, 10, 100])), ("debug.seed", number))
        trials.append(
            Trial(layouts[number % len(layouts)], fault, draw.randrange(options.nproc), options.times, settings)
        )
    return trials


def quietly(*args: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return run_trials(*args)


def report(trial: Trial, summary: dict[str, Any]) -> str:
    """Prints the trial's line, and returns its outcome."""
    named, own = summary["straggler"], " ".join(f"{1e3 * seconds:.1f}" for seconds in summary["own_time_s"])
    right = bool(trial.fault) and named is not None and named["rank"] == trial.rank
    outcome = "found" if right else "WRONG" if named else "MISSED" if trial.fault else "quiet"
    fault = f"{trial.fault} on rank {trial.rank}" if trial.fault else "healthy"
    said = f"; named rank {named['rank']}, {named['ratio']:.2f} times ({named['cause']})" if named else ""
    print(f"{outcome:6} {trial.layout:11} {fault:19} own ms {own}{said}", flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nproc", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--slowed", type=int, default=28, help="trials with a slowed rank")
    parser.add_argument("--healthy", type=int, default=20, help="trials without one")
    parser.add_argument("--times", type=float, default=2, help="how many times slower that rank is")
    parser.add_argument("--busy", type=int, default=0, help="processes that spin meanwhile")
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--faults", nargs="+", choices=list(CAUSES), default=list(CAUSES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        for _ in range(options.busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trials = draw_trials(options)
        for start in range(0, len(trials), 8):
            records = run_cases(quietly, options.nproc, trials[start : start + 8], folder, JOB)[0]
            counts.update(report(trial, record["summary"]) for trial, record in records.items())
    print(
        f"named {counts['found']} of {options.slowed} slowed ranks; left {counts['quiet']} of {options.healthy} "
        f"healthy jobs alone; named a healthy rank {counts['WRONG']} times"
    )
    return int(counts["WRONG"] > 0 or counts["found"] < 0.9 * options.slowed)


if __name__ == "__main__":
    sys.exit(main())
