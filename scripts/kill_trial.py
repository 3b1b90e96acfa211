"""Kills a training job with SIGKILL at random moments, reruns it each time, and compares it with an unbroken run.

    python scripts/kill_trial.py --kills 30 --nproc 2

Exits with 0 if every loss of every launch, and the last checkpoint's tensors, are the same bit for bit.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

STEPS_A_KILL = 16  # more than a launch gets done before it is killed
JOB = (
    "--model.dim 32 --model.n_layers 2 --model.n_heads 4 --model.n_kv_heads 2 --model.ffn_dim 64 "
    "--model.vocab_size 512 --training.seq_len 32 --training.local_batch_size 2 --debug.deterministic "
    "--metrics.log_freq 1 --metrics.enable_tensorboard false --metrics.peak_tflops 1 "
    "--checkpoint.enable --checkpoint.keep_latest_k 1"
)


class Job:
    def __init__(self, folder: Path, nproc: int, steps: int) -> None:
        self.folder, self.steps, self.log = folder, steps, folder.with_suffix(".log")
        self._command = [sys.executable, "-m", "titan", "train", *JOB.split(), f"--job.dump_folder={folder}"]
        self._command += [f"--nproc={nproc}", f"--training.steps={steps}"]

    def start(self, *options: str) -> subprocess.Popen[bytes]:
        with self.log.open("wb") as log:
            return subprocess.Popen([*self._command, *options], stdout=log, stderr=log)

    def finish(self) -> None:
        if code := self.start().wait():
            sys.exit(f"the job failed with exit code {code}:\n{self.log.read_text()}")

    def losses(self) -> list[tuple[int, float]]:
        """Returns the losses of all launches, so a step that was repeated appears more than once."""
        texts = [file.read_text() for file in self.folder.glob("runs/*/metrics.jsonl")]
        rows = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
        return [(row["step"], row["loss"]) for row in rows]

    def is_saving(self) -> bool:
        """Whether a checkpoint is being written, or an old one deleted, which is the last part of a save."""
        return any(self.folder.glob("checkpoint/.step-*.partial"))

    def tensor_checksums(self) -> dict[str, list[int | str]]:
        files = json.loads((self.folder / f"checkpoint/step-{self.steps}/checkpoint.json").read_text())["files"]
        return {name: checksum for name, checksum in files.items() if name.endswith(".distcp")}


def kill_once(job: Job, chance: random.Random, aim_at_a_save: bool) -> str:
    mode, done = chance.choice(["disabled", "async"]), len(job.losses())
    process = job.start("--checkpoint.interval=2", f"--checkpoint.async_mode={mode}")

    def wait_until(reached: Callable[[], bool]) -> None:
        while not reached():
            if process.poll() is not None:
                sys.exit(f"the job ended by itself, with exit code {process.returncode}:\n{job.log.read_text()}")
            time.sleep(0.005)

    # Most of a tiny job's time goes on imports, so the moment is drawn from the steps.
    steps = chance.randint(1, 6)
    wait_until(lambda: len(job.losses()) >= done + steps)
    launcher = psutil.Process(process.pid)
    everyone = [launcher, *(child for child in launcher.children() if "titan-reaper" not in child.cmdline())]
    victims = {
        "every process": everyone,
        "the launcher": everyone[:1],
        "one rank": [chance.choice(everyone[1:] or everyone)],
    }
    who = chance.choice(list(victims)) if len(everyone) > 1 else "every process"
    if aim_at_a_save:
        wait_until(job.is_saving)
    time.sleep(chance.uniform(0, 0.02 if aim_at_a_save else 0.08))
    for victim in victims[who]:
        victim.kill()
    process.wait()
    for each in everyone[1:]:
        with suppress(psutil.NoSuchProcess):
            while each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    return f"{who}, async_mode {mode}"


def trial(folder: Path, kills: int, nproc: int, seed: int) -> bool:
    steps, chance, during_saves = STEPS_A_KILL * kills, random.Random(seed), 0
    unbroken, job = Job(folder / "unbroken", nproc, steps), Job(folder / "killed", nproc, steps)
    unbroken.finish()
    for number in range(1, kills + 1):
        how = kill_once(job, chance, aim_at_a_save=number % 2 == 1)
        during_saves += job.is_saving()
        moment = f"after step {max(job.losses())[0]}{', during a save' if job.is_saving() else ''}"
        print(f"kill {number}: {how}, {moment}", flush=True)
    job.finish()
    expected, found = set(unbroken.losses()), set(job.losses())
    wrong = sorted({step for step, _ in expected ^ found})
    same_tensors = job.tensor_checksums() == unbroken.tensor_checksums()
    print(f"{kills} kills, {during_saves} during a save; {len(job.losses()) - steps} steps were repeated")
    print(f"losses differ or are missing at steps {wrong}" if wrong else f"all {len(expected)} losses are the same")
    print(f"the last checkpoint's tensors {'are the same' if same_tensors else 'differ'}")
    return same_tensors and not wrong and len(expected) == steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if trial(Path(folder), args.kills, args.nproc, args.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
