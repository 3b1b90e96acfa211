"""Puts a job on four nodes in network namespaces through faults, with real processes.

    python scripts/restart_trial.py faults     # kills, freezes, cut links and lost nodes, against an unbroken run
    python scripts/restart_trial.py speed      # from a kill to the next step, beside torchrun --max-restarts
    python scripts/restart_trial.py goodput    # a kill every minute; `titan status` against this script's own clock

Each exits with 0 if the job recovered from every fault, and every loss is within 1e-5 of the unbroken run's.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.faults import FAULTS, ClusterJob  # noqa: E402
from benchmarks.namespaces import Host, enter_own_network, hosts  # noqa: E402
from titan.runtime.signals import exit_on_termination  # noqa: E402

NODES, TOLERANCE = 4, 1e-5
JOB = (
    "--job.device=cpu --model.dim=64 --model.n_layers=2 --model.n_heads=4 --model.n_kv_heads=2 --model.ffn_dim=128 "
    "--training.seq_len=128 --training.local_batch_size=3 --training.global_batch_size=12 --training.steps=1000000 "
    "--lr_scheduler.total_steps=1000000 --metrics.log_freq=1 --metrics.enable_tensorboard=false "
    "--comm.train_timeout_seconds=5 --checkpoint.enable --checkpoint.interval=20 --checkpoint.keep_latest_k=2"
)
# Sums in float32 depend on the number of ranks, and training amplifies that. The sizes split evenly over 3 and 4 ranks.
EXACT_ON_ANY_NODES = (
    "--training.mixed_precision_reduce=float64 --training.local_batch_size=1 --model.dim=96 --model.ffn_dim=192"
)


def titan_job(cluster: Sequence[Host], folder: Path, *options: str) -> ClusterJob:
    words = [
        sys.executable,
        "-m",
        "titan",
        "train",
        *JOB.split(),
        f"--job.dump_folder={folder}",
        "--rdzv-endpoint=node0:29500",
    ]
    return ClusterJob(cluster, lambda node: [*words, f"--node-rank={node}", *options], folder)


def torchrun_job(cluster: Sequence[Host], folder: Path, *options: str) -> ClusterJob:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={NODES}", "--max-restarts=1000"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=trial"]
    words = [*torchrun, str(ROOT / "train.py"), *JOB.split(), f"--job.dump_folder={folder}", *options]
    return ClusterJob(cluster, lambda _node: words, folder)


def compare_losses(cluster: Sequence[Host], job: ClusterJob, *options: str) -> bool:
    """Runs the same job without faults, on `cluster`, and prints how far the losses of `job` are from its."""
    rows = job.rows()
    steps = max(row["step"] for row in rows)
    with titan_job(
        cluster, job.folder / "unbroken", f"--nnodes={len(cluster)}", f"--training.steps={steps}", *options
    ) as whole:
        if any(launcher.wait() for launcher in whole.launchers.values()):
            sys.exit(f"the unbroken run failed:\n{whole.logs()}")
    expected = {row["step"]: row["loss"] for row in whole.rows()}
    error = max(abs(row["loss"] - expected[row["step"]]) for row in rows)
    missing = expected.keys() - {row["step"] for row in rows}
    print(f"{steps} steps, loss {expected[1]:.3f} to {expected[steps]:.3f}; {len(rows)} logged, {len(missing)} missing")
    print(f"largest difference from the unbroken run: {error:.2g}")
    return error <= TOLERANCE and not missing


def faults(cluster: Sequence[Host], folder: Path, args: argparse.Namespace) -> bool:
    chance, seconds = random.Random(args.seed), defaultdict(list)
    order = [FAULTS[number % len(FAULTS)] for number in range(args.count or 30)]
    chance.shuffle(order)
    options = [*EXACT_ON_ANY_NODES.split(), *args.overrides]
    with titan_job(cluster, folder, "--nnodes=3:4", f"--max-restarts={len(order)}", *options) as job:
        for fault in order:
            job.wait_for_steps(steps=chance.randint(1, 25), nodes=NODES)
            time.sleep(chance.uniform(0, 0.2))
            seconds[fault].append(job.suffer(fault, chance.randrange(NODES)))
            print(f"{fault}: next step after {seconds[fault][-1]:.1f} s", flush=True)
        job.wait_for_steps(steps=5, nodes=NODES)
        codes = job.stop()
    for fault, times in sorted(seconds.items()):
        print(f"{fault}: {len(times)} recoveries, median {statistics.median(times):.1f} s, longest {max(times):.1f} s")
    return compare_losses(cluster[:1], job, *options) and codes == [143] * NODES


def speed(cluster: Sequence[Host], folder: Path, args: argparse.Namespace) -> bool:
    """The two launchers take turns, twice, so that a drift of the machine's speed meets both."""
    seconds, jobs = defaultdict(list), []
    for turn, name in enumerate(["titan", "torchrun"] * 2):
        own = (f"--nnodes={NODES}", "--max-restarts=1000") if name == "titan" else ()
        with (titan_job if own else torchrun_job)(cluster, folder / str(turn), *own, *args.overrides) as job:
            for kill in range((args.count or 8) // 2):
                job.wait_for_steps(steps=22 + kill)
                seconds[name].append(job.suffer("kill", (kill + 1) % NODES))
        jobs.append(job)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(
            f"{name}: median {medians[name]:.2f} s of {len(times)} kills, from {min(times):.2f} to {max(times):.2f} s"
        )
    print(f"titan is {medians['torchrun'] / medians['titan']:.1f} times as fast")
    return compare_losses(cluster, jobs[0], *args.overrides)


def goodput(cluster: Sequence[Host], folder: Path, args: argparse.Namespace) -> bool:
    kills, seen, began = args.count or 5, {}, time.monotonic()
    with titan_job(cluster, folder, f"--nnodes={NODES}", f"--max-restarts={kills}", *args.overrides) as job:
        for minute in range(1, kills + 2):
            watch_steps(job, began + 60 * minute, seen)
            if minute <= kills:
                max(job.ranks(minute % NODES).items())[1].kill()
        job.stop()
    total_s = time.monotonic() - began
    # The time from one logged step to the next, where neither a save nor a restart lies between them.
    gaps = [seen[b] - seen[a] for a, b in pairwise(seen) if b == (a[0], a[1] + 1) and a[1] % 20 and b[1] % 20 != 2]
    outside = statistics.mean(gaps) * max(row["step"] for row in job.rows()) / total_s
    command = [sys.executable, "-m", "titan", "status", str(folder), "--json"]
    status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"outside clock: {total_s:.1f} s, goodput {outside:.1%}")
    print(
        f"titan status: {status['total_s']:.1f} s, goodput {status['goodput']:.1%}, {len(status['failures'])} failures"
    )
    print(
        "lost:", ", ".join(f"{cause} {seconds:.1f} s" for cause, seconds in status["lost_s"].items() if seconds > 0.05)
    )
    return compare_losses(cluster, job, *args.overrides) and len(status["failures"]) == kills


def watch_steps(job: ClusterJob, until: float, seen: dict[tuple[str, int], float]) -> None:
    """Notes in `seen` when the line of each launch's each step appears."""
    while time.monotonic() < until:
        log = job.folder / "runs" / (launch := job.newest_launch()) / "metrics.jsonl"
        if log.exists():
            with log.open("rb") as file:
                file.seek(max(log.stat().st_size - 4000, 0))
                if lines := file.read().split(b"\n")[1:-1]:
                    seen.setdefault((launch, json.loads(lines[-1])["step"]), time.monotonic())
        time.sleep(0.02)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    trials = {trial.__name__: trial for trial in (faults, speed, goodput)}
    parser.add_argument("trial", choices=trials)
    parser.add_argument(
        "--count", type=int, help="how many faults (default: 30), or kills (8 for speed, 5 for goodput)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder that keeps the logs and records")
    args, overrides = parser.parse_known_args()
    args.overrides = overrides
    os.environ["OMP_NUM_THREADS"] = "1"  # each node would otherwise take all cores of this machine
    enter_own_network()
    with (
        exit_on_termination(),
        tempfile.TemporaryDirectory(prefix="titan-restart-trial-") as scratch,
        hosts(NODES) as cluster,
    ):
        return 0 if trials[args.trial](cluster, args.out or Path(scratch), args) else 1


if __name__ == "__main__":
    sys.exit(main())
