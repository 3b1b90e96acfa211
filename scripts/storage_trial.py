"""Kills a job and fails its requests while it saves to an S3 server on loopback, and times steps during uploads.

    python scripts/storage_trial.py --kills 30 --nproc 2

Each launch has some of its requests answered with server errors, and is killed with SIGKILL during a save. Exits with 0
if every launch resumes from the newest published checkpoint, if every loss and the last checkpoint's tensors equal an
unbroken run's bit for bit, and if steps during an upload are within 10% of the others. It needs the `dev` extra.

For the timing, one rank's training thread has the first core. Its other threads, its upload helper and the server share
the last. The machine must be idle, or other programs move to the first core whenever an upload fills the last.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.server import BUCKET, Server, running_server

COMMON = (
    "--job.device cpu --training.dataset synthetic --metrics.log_freq 1 --metrics.enable_tensorboard false "
    "--metrics.peak_tflops 1 --checkpoint.enable --model.n_heads 4 --model.n_kv_heads 2"
)
SMALL = (
    "--model.dim 32 --model.n_layers 2 --model.ffn_dim 64 --model.vocab_size 512 --training.seq_len 32 "
    "--training.local_batch_size 2 --debug.deterministic"
)
LARGE = (
    "--model.dim 384 --model.n_layers 6 --model.ffn_dim 1024 --model.vocab_size 2048 --training.seq_len 64 "
    "--training.local_batch_size 1 --activation_checkpoint.mode none"
)
STEPS_A_KILL = 8  # more than a launch gets saved before it is killed
TOLERANCE = 0.10

# Ranks fork from one process that has done the slow imports, or those would take most of the trial's time.
forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["titan.train.run", "titan.cli.train", "torch._dynamo", "s3fs"])


def rank_main(words: list[str], variables: dict[str, str], log: Path, core: int | None) -> None:
    os.environ.update(variables)
    if core is not None:
        os.sched_setaffinity(0, {core})
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import torch

    from titan.cli.main import main

    torch.set_num_threads(1)
    sys.exit(main(["train", *words]))


class Job:
    def __init__(self, folder: Path, nproc: int, options: str) -> None:
        self.folder, self.nproc, self.log = folder, nproc, folder.with_suffix(".log")
        self._words = [*COMMON.split(), *options.split(), f"--job.dump_folder={folder}"]
        self.ranks: list[BaseProcess] = []

    def start(self, core: int | None = None) -> None:
        """Starts the ranks as torchrun would."""
        from torch.distributed import TCPStore

        self.log.write_text("")
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port)}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": str(self.nproc)}
        shared |= {"LOCAL_WORLD_SIZE": str(self.nproc)}
        self.ranks = []
        for rank in range(self.nproc):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.ranks.append(forks.Process(target=rank_main, args=(self._words, variables, self.log, core)))
            self.ranks[-1].start()

    def wait_until(self, reached: Callable[[], object]) -> None:
        while not reached():
            if not all(rank.is_alive() for rank in self.ranks):
                self.kill()
                sys.exit(f"the job ended by itself:\n{self.log.read_text()}")
            time.sleep(0.02)

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()

    def finish(self) -> None:
        for rank in self.ranks:
            rank.join()
        if any(rank.exitcode for rank in self.ranks):
            sys.exit(f"the job failed:\n{self.log.read_text()}")

    def launches(self) -> list[list[dict]]:
        """Returns the rows that each launch has logged."""
        texts = [file.read_text() for file in sorted(self.folder.glob("runs/*/metrics.jsonl"))]
        return [[json.loads(line) for line in text.split("\n")[:-1]] for text in texts]

    def losses(self) -> list[tuple[int, float]]:
        return [(row["step"], row["loss"]) for rows in self.launches() for row in rows]


def tensor_checksums(manifest: bytes) -> dict[str, object]:
    return {name: checksum for name, checksum in json.loads(manifest)["files"].items() if name.endswith(".distcp")}


def marked_steps(server: Server, url: str) -> set[int]:
    """Returns the steps that are being written or deleted."""
    return {int(found[1]) for key in server.keys(url) if (found := re.fullmatch(r"\.step-(\d+)\.partial", key))}


def kill_once(job: Job, server: Server, url: str, chance: random.Random) -> tuple[int, int]:
    """Returns the launch's first step, and the number of its requests that failed."""
    done = len(job.losses())
    newest = max(server.published(url), default=0)
    status, code = chance.choice([(500, "InternalError"), (503, "SlowDown")])
    server.fail(match="", share=0.1, status=status, code=code, after=chance.random() < 0.5)
    job.start()
    job.wait_until(lambda: len(job.losses()) > done)
    # Some launches die in their first save, and the others in their second, or while they delete an old step.
    if chance.random() < 0.6:
        job.wait_until(lambda: max(server.published(url), default=0) > newest)
    job.wait_until(lambda: marked_steps(server, url))
    time.sleep(chance.uniform(0, 0.1))
    job.kill()
    return job.losses()[done][0], sum(request["failed"] for request in server.fail())


def kill_trial(folder: Path, server: Server, kills: int, nproc: int, seed: int) -> bool:
    steps, chance, url = STEPS_A_KILL * kills, random.Random(seed), f"s3://{BUCKET}/killed"
    options = f"{SMALL} --training.steps {steps}"
    unbroken = Job(folder / "unbroken", nproc, options)
    unbroken.start()
    unbroken.finish()
    saving = f"--checkpoint.folder {url} --checkpoint.interval 2 --checkpoint.keep_latest_k 1"
    job = Job(folder / "killed", nproc, f"{options} {saving}")
    newest = errors = during_saves = lost = 0
    for number in range(1, kills + 1):
        first_step, failed = kill_once(job, server, url, chance)
        before, newest, marked = newest, max(server.published(url), default=0), marked_steps(server, url)
        lost += first_step != before + 1 or newest < before
        errors, during_saves = errors + failed, during_saves + bool(marked)
        moment = f"while step {max(marked)} was written or deleted" if marked else "between two saves"
        print(f"kill {number}: began at step {first_step}, {failed} server errors, killed {moment}", flush=True)
    # The rest of the steps would only repeat saves.
    job = Job(job.folder, nproc, f"{options} {saving} --checkpoint.interval {steps}")
    job.start()
    job.finish()
    lost += job.launches()[-1][0]["step"] != newest + 1
    expected = set(unbroken.losses())
    wrong = sorted({step for step, _ in expected ^ set(job.losses())})
    on_disk = (unbroken.folder / f"checkpoint/step-{steps}/checkpoint.json").read_bytes()
    same_tensors = tensor_checksums(server.get(f"{url}/step-{steps}/checkpoint.json")) == tensor_checksums(on_disk)
    left = {key.partition("/")[0] for key in server.keys(url)} - {".lease", f"step-{steps}"}
    left |= {upload["Key"] for upload in server.unfinished_uploads(url)}
    print(f"{kills} kills, {during_saves} during a save, and {errors} server errors")
    print(f"{lost} launches did not resume from the newest published checkpoint")
    print(f"losses differ or are missing at steps {wrong}" if wrong else f"all {len(expected)} losses are the same")
    print(f"the last checkpoint's tensors {'are the same' if same_tensors else 'differ'}")
    print(f"left over in the store: {', '.join(sorted(left)) or 'nothing'}")
    return same_tensors and len(expected) == steps and not (wrong or lost or left)


class Moment(NamedTuple):
    clock_s: float
    queued_s: float  # how long the training thread has waited for its core so far


def pin(processes: list[psutil.Process], core: int, but: int | None = None) -> None:
    for thread in {thread.id for process in processes for thread in process.threads()} - {but}:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, {core})


def follow(job: Job, core: int) -> tuple[dict[int, Moment], dict[int, float]]:
    """Returns when each step and each save ended. Meanwhile it moves all but the training thread to `core`."""
    rank, ends, saved, threads = psutil.Process(job.ranks[0].pid), {}, {}, 0
    with job.log.open() as log, suppress(psutil.NoSuchProcess, FileNotFoundError):  # the rank ends
        while job.ranks[0].is_alive():
            if threads != (threads := rank.num_threads()):
                pin([rank, *rank.children()], core, but=rank.pid)
            for line in log.readlines():
                if found := re.match(r"step +(\d+)/", line):
                    queued_ns = int(Path(f"/proc/{rank.pid}/schedstat").read_text().split()[1])
                    ends[int(found[1])] = Moment(time.monotonic(), queued_ns / 1e9)
                elif found := re.search(r"saved \S+/step-(\d+) ", line):
                    saved[int(found[1])] = time.monotonic()
            time.sleep(0.004)
    return ends, saved


def timing_trial(folder: Path, server: Server, saves: int) -> bool:
    """Times steps by this process's clock, from one line of the log to the next."""
    interval, cores, url = 50, sorted(os.sched_getaffinity(0)), f"s3://{BUCKET}/timed"
    pin([psutil.Process(server.pid), psutil.Process()], cores[-1])
    options = f"--checkpoint.folder {url} --checkpoint.interval {interval} --checkpoint.keep_latest_k 2"
    job = Job(folder / "timed", 1, f"{LARGE} {options} --training.steps {interval * (saves + 1)}")
    job.start(cores[0])
    ends, saved = follow(job, cores[-1])
    job.finish()
    during: list[int] = []
    others: list[int] = []
    pauses: list[int] = []
    # The first save also starts the helper, and the step after a save includes the copy to host memory.
    for step in range(2 * interval + 1, max(ends) + 1):
        last_save = (step - 1) // interval * interval
        if step == last_save + 1:
            pauses.append(step)
        else:
            (during if ends[step - 1].clock_s < saved.get(last_save, math.inf) else others).append(step)
    if not (during and others):
        sys.exit(f"{len(during)} steps ran during an upload and {len(others)} at other times, so none can be compared")

    def mean(steps: list[int]) -> Moment:
        return Moment(*(statistics.mean(ends[step][part] - ends[step - 1][part] for step in steps) for part in (0, 1)))

    files = json.loads(server.get(f"{url}/step-{interval * saves}/checkpoint.json"))["files"]
    print(f"{len(pauses)} saves of {sum(size for size, _ in files.values()) / 2**20:.0f} MiB")
    for name, steps in (
        ("with the copy to host memory", pauses),
        ("during an upload", during),
        ("at other times", others),
    ):
        took = mean(steps)
        print(
            f"{len(steps)} steps {name}: {took.clock_s:.4f} s each, of which {took.queued_s:.4f} s waiting for the core"
        )
    busy, calm = mean(during), mean(others)
    ratio, alone = busy.clock_s / calm.clock_s, (busy.clock_s - busy.queued_s) / (calm.clock_s - calm.queued_s)
    print(f"steps during an upload take {ratio - 1:+.1%}, or {alone - 1:+.1%} without the waits for the core")
    return ratio <= 1 + TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30, help="0 leaves that part out")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--saves", type=int, default=7, help="for the timing, at least 2; 0 leaves that part out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder, running_server() as server, server.in_environment():
        os.environ |= {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        try:
            if args.kills:
                results.append(kill_trial(Path(folder), server, args.kills, args.nproc, args.seed))
            if args.saves:
                results.append(timing_trial(Path(folder), server, args.saves))
        finally:
            for rank in multiprocessing.active_children():
                rank.kill()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
