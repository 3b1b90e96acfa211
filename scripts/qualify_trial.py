"""Seeded trials of `titan qualify` on CPU ranks: it must name a planted fault, and pass only an idle, healthy host.

python scripts/qualify_trial.py [--trials N] [--keep FOLDER] [slow-rank slow-link flipped-bit healthy busy]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.qualify import broken

TRIALS = {"slow-rank": 10, "slow-link": 10, "flipped-bit": 10, "healthy": 20, "busy": 20}
# A small model and a short burn-in, which are noisier than the defaults.
SMALL = [
    "--job.device=cpu",
    "--model.n_layers=2",
    "--training.seq_len=64",
    "--training.dataset=synthetic",
    "--burn-in=5s",
]


def trial(kind: str, seed: int, folder: Path) -> tuple[str, list[int], dict[str, Any]]:
    """Runs one trial. Returns the injected fault, the ranks that it was injected into, and titan's result."""
    chance, words, variables = random.Random(f"{kind} {seed}"), [*SMALL, "--nproc=2"], {}
    planted, ranks = "nothing", [chance.randrange(2)] if kind in ("slow-rank", "flipped-bit") else []
    if kind == "slow-link":  # among two ranks, a link has no peer
        ranks, rate = sorted(chance.sample(range(4), 2)), chance.uniform(0.3e9, 1e9)
        words, variables = ["--job.device=cpu", "--nproc=4", "--only=machine"], broken.slow_link(folder, *ranks, rate)
        planted = f"a second more for each {rate / 1e9:.2f} GB"
    elif kind == "flipped-bit":
        call, bit = chance.randint(1, 500), chance.getrandbits(32)
        words, variables = (
            [*words, "--only=machine,burn-in"],
            broken.faulty_matmul(folder, ranks[0], "burn_in", call, bit),
        )
        planted = f"bit {bit % 32} of one value of the burn-in's matmul {call}"
    command = [sys.executable, "-m", "titan", "qualify", f"--out={folder}", "--json", *words]
    with ExitStack() as stack, (folder / "qualify.log").open("w") as log:
        if kind == "busy":
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
            planted = "nothing, beside a busy process"
        titan = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=log)
        if kind == "slow-rank":
            speed, period_s = chance.uniform(0.4, 0.65), chance.uniform(0.01, 0.04)
            stack.enter_context(broken.slowed_rank(titan.pid, ranks[0], speed, period_s))
            planted = f"{speed:.0%} of the speed"
        output = titan.communicate()[0]
    if not output:
        raise SystemExit(f"titan gave no verdict: {(folder / 'qualify.log').read_text()}")
    return planted, ranks, json.loads(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"some of {', '.join(TRIALS)}")
    parser.add_argument("--trials", type=int, help="of each kind (10 with a fault, 20 without)")
    parser.add_argument("--keep", type=Path, help="a new folder for the reports")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(TRIALS):
        parser.error(f"{unknown.pop()} is none of {', '.join(TRIALS)}")
    is_good = True
    with tempfile.TemporaryDirectory() as scratch:
        for kind in args.kinds or TRIALS:
            count, named, verdicts = args.trials or TRIALS[kind], 0, Counter[str]()
            for seed in range(count):
                (folder := Path(args.keep or scratch, f"{kind}-{seed}").absolute()).mkdir(parents=True)
                began, (planted, ranks, result) = time.monotonic(), trial(kind, seed, folder)
                verdicts[result["verdict"]] += 1
                named += bool(ranks) and result["ranks_at_fault"] == ranks  # those, and no other
                off = [f"{c['name']} {c['verdict']}" for c in result["checks"] if c["verdict"] in ("fail", "undecided")]
                print(
                    f"{kind} {seed}: planted {planted} {ranks}; {result['verdict']} {result['ranks_at_fault']} "
                    f"({', '.join(off)}) in {time.monotonic() - began:.0f} s",
                    flush=True,
                )
            print(f"{kind}: {count} trials, {dict(verdicts)}" + (f", named in {named}" if ranks else ""), flush=True)
            if ranks:
                is_good &= named >= 0.9 * count
            else:
                is_good &= verdicts["undecided" if kind == "busy" else "pass"] >= 0.95 * count
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
