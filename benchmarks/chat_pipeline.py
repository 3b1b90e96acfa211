"""Measures `titan prepare` on SFT conversations of mixed length: its padding, its memory, and its time against TRL's.

    python benchmarks/chat_pipeline.py --out outputs/chat_pipeline.json

Every run starts with an empty cache. The time of the same command on a few conversations is subtracted for each tool,
so that imports count for neither. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from contestants import HERE, PEERS
from conversations import TEMPLATE, write_conversations
from measured import run_measured

from titan.bench.interleave import in_turn
from titan.cli.arguments import at_least
from titan.runtime.cores import usable_cores
from titan.spec.files import write_atomically

SEQ_LENS = (2048, 4096)
FEW = 10

Figures = dict[str, Any]


def prepare(path: Path, tokenizer: str, seq_len: int = SEQ_LENS[0]) -> Figures:
    command = [sys.executable, "-m", "titan", "prepare", str(path), "--tokenizer", tokenizer, "--json"]
    command += ["--training.dataset_format=chat", f"--training.chat_template={TEMPLATE}"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TITAN_CACHE"] = cache
        done = run_measured([*command, f"--training.seq_len={seq_len}"])
    [result] = json.loads(done.output)["prepared"]
    counts = {key: result[key] for key in ("documents", "tokens", "trained_tokens", "rows", "padding", "too_long")}
    return {"seq_len": seq_len, **counts, "seconds": done.seconds, "peak_memory_bytes": done.peak_memory_bytes}


def prepare_in_trl(path: Path, tokenizer: str, python: str, processes: int) -> Figures:
    words = [python, HERE / "peers/trl_prepare.py", path, tokenizer, TEMPLATE, SEQ_LENS[0], processes]
    done = run_measured([str(word) for word in words])
    return json.loads(done.output.splitlines()[-1]) | {"seconds": done.seconds}


def race(sides: dict[str, Callable[[Path], Figures]], few: Path, many: Path, repeats: int) -> dict[str, Figures]:
    """Times the tools in alternating order, and returns the median time of each without its start-up."""
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in in_turn(list(sides), repeat):
            start_up_s, whole = sides[name](few)["seconds"], sides[name](many)
            runs[name].append(whole | {"start_up_s": start_up_s})
            print(f"{name}: {whole['seconds']:.1f} s, of which {start_up_s:.1f} s to start", flush=True)
    return {
        name: {"seconds": statistics.median(run["seconds"] - run["start_up_s"] for run in own), "runs": own}
        for name, own in runs.items()
    }


def judge(padded: list[Figures], large: Figures, times: dict[str, Figures]) -> dict[str, bool]:
    """Returns a line for each target, with whether it is met."""
    small, ours = padded[0], times["titan"]["seconds"]
    best = min(times.keys() - {"titan"}, key=lambda name: times[name]["seconds"])
    theirs, trained = times[best]["seconds"], times[best]["runs"][0]["trained_tokens"]
    memory = large["peak_memory_bytes"] / small["peak_memory_bytes"]
    sizes = f"{large['documents']:,} conversations over {small['documents']:,}"
    return {
        **{f"padding at {run['seq_len']}: {run['padding']:.2%} (under 3%)": run["padding"] < 0.03 for run in padded},
        f"memory, {sizes}: {memory:.2f} (at most 1.5)": memory <= 1.5,
        f"time: {ours:.1f} s, and {theirs:.1f} s in {best}: {ours / theirs:.2f} (at most 1)": ours <= theirs,
        f"trained tokens: {small['trained_tokens']:,}, and {trained:,} in TRL": small["trained_tokens"] == trained,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or folder, with ChatML")
    parser.add_argument(
        "--conversations", type=at_least(1000), default=100_000, help="the large input; the timed one is a tenth"
    )
    parser.add_argument("--repeats", type=at_least(1), default=2, help="of the timing")
    parser.add_argument("--peer-python", help="an interpreter that has TRL (default: set one up from PyPI)")
    parser.add_argument("--out", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    if not args.peer_python:
        subprocess.run(["bash", HERE / "peers/setup.sh"], check=True)
    ours = partial(prepare, tokenizer=args.tokenizer)
    theirs = partial(prepare_in_trl, tokenizer=args.tokenizer, python=args.peer_python or PEERS / "venv/bin/python")
    sides = {"titan": ours} | {
        f"TRL, num_proc {n}": partial(theirs, processes=n) for n in sorted({1, len(usable_cores())})
    }

    with tempfile.TemporaryDirectory() as scratch:
        counts = (FEW, args.conversations // 10, args.conversations)
        few, small, large = paths = [Path(scratch, f"{count}.jsonl") for count in counts]
        for path, count in zip(paths, counts, strict=True):
            write_conversations(path, count, args.tokenizer, min(SEQ_LENS))
        padded, of_large = [ours(small, seq_len=seq_len) for seq_len in SEQ_LENS], ours(large)
        times = race(sides, few, small, args.repeats)

    checks = judge(padded, of_large, times)
    for line, met in checks.items():
        print(f"{'ok    ' if met else 'MISSED'} {line}")
    if args.out:
        figures = {
            "machine": {"cores": len(usable_cores()), "cpu": platform.machine(), "python": platform.python_version()},
            "tokenizer": args.tokenizer,
            "prepare": [*padded, of_large],
            "times": times,
            "checks": checks,
        }
        write_atomically(args.out, json.dumps(figures, indent=2) + "\n")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
