"""Seeded trials of `titan tune` on real ranks: each gives a small job a wasteful setting, which tune must remove.

python scripts/tune_trial.py [--trials 3] [--seed 0] [--nproc 2] [--out DIR]

A trial passes if tune proves a gain, its job file has lost the waste and kept the global batch, and that file, trained
from another folder, gives the losses of the wasteful job.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titan.spec.config import JobConfig
from titan.spec.load import build_config, load_config
from titan.spec.toml import as_toml

ROWS = 32  # sequences in a step
# Each wasteful setting, and a function that says whether a job is free of it.
WASTES: dict[str, tuple[dict[str, Any], Callable[[JobConfig], bool]]] = {
    "a local batch of 1": ({"training.local_batch_size": 1}, lambda job: job.training.local_batch_size > 1),
    "full activation checkpointing": (
        {"activation_checkpoint.mode": "full"},
        lambda job: job.activation_checkpoint.mode != "full",
    ),
    "a loss in 128 chunks": ({"training.loss_chunks": 128}, lambda job: job.training.loss_chunks < 128),
}


def titan(folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "titan", *words]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)


def small_job(rng: random.Random, ranks: int) -> dict[str, Any]:
    dim = rng.choice([96, 128, 160])
    shape = {"dim": dim, "ffn_dim": 3 * dim, "n_layers": rng.choice([3, 4]), "n_heads": 4, "n_kv_heads": 2}
    return {f"model.{key}": value for key, value in shape.items()} | {
        "training.seq_len": rng.choice([48, 64]),
        "training.global_batch_size": ROWS,
        "training.local_batch_size": ROWS // ranks,
        "training.steps": 8,
        "training.loss_chunks": 2,
        "lr_scheduler.warmup_steps": 4,
        "activation_checkpoint.mode": "none",
        "metrics.log_freq": 1,
        "debug.seed": rng.randrange(1000),
    }


def trial(seed: int, ranks: int, folder: Path) -> bool:
    waste, (planted, is_gone) = list(WASTES.items())[seed % len(WASTES)]
    (elsewhere := folder / "elsewhere").mkdir(parents=True)
    job = build_config(JobConfig, small_job(random.Random(seed), ranks) | planted)
    (folder / "job.toml").write_text(as_toml(job.model_dump(mode="json")))
    began, nproc = time.monotonic(), f"--nproc={ranks}"
    tuned = titan(folder, "tune", "--config=job.toml", "--out=tuned", nproc, "--json")
    if tuned.returncode:
        print(f"seed {seed}, {waste}: tune failed with exit code {tuned.returncode}", flush=True)
        return False
    seconds, found, path = time.monotonic() - began, json.loads(tuned.stdout), folder / "tuned/best.toml"
    titan(folder, "train", "--config=job.toml", nproc, "--job.dump_folder=before")
    titan(elsewhere, "train", f"--config={path}", nproc)
    same_loss = titan(folder, "compare", "before", "outputs", "--metric=loss").returncode == 0
    best, gain = load_config(path), found["gain"]
    passed = found["changed"] and is_gone(best) and best.training.global_batch_size == ROWS and same_loss
    size = "{:.2f} ({:.2f} to {:.2f})".format(gain["ratio"], *gain["interval"]) if gain else "not measured"
    print(
        f"seed {seed}, {waste}: {'found' if passed else 'MISSED'}; gain {size}, same loss {same_loss}, "
        f"{sum(one['launches'] for one in found['candidates'])} launches in {seconds:.0f} s",
        flush=True,
    )
    return bool(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=len(WASTES))
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--nproc", type=int, default=2, choices=[1, 2, 4, 8])
    parser.add_argument("--out", type=Path, help="keep the trials in this new folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, seeds = (args.out or Path(scratch)).absolute(), range(args.seed, args.seed + args.trials)
        passes = sum(trial(seed, args.nproc, root / f"seed-{seed}") for seed in seeds)
    print(f"found in {passes} of {args.trials} trials")
    sys.exit(passes < args.trials)
