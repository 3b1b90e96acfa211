"""Runs the script of `titan slurm` on a real Slurm with two nodes, through failures, time limits and pre-emptions.

    apt-get install slurm-wlm munge
    python scripts/slurm_trial.py [CASE ...]

It needs root, because Slurm sets each job's groups. The daemons run in network, mount and process namespaces of their
own, with their config and state in a temporary folder, and end with this script. Exits with 0 if every case passes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.namespaces import Host, hosts  # noqa: E402
from tests.tiny import TINY, flags  # noqa: E402

_INSIDE = "TITAN_SLURM_TRIAL"
STEPS = 120
JOB = [*flags(TINY), "--debug.deterministic", "--metrics.peak_tflops=1", f"--training.steps={STEPS}"]
SAVING = ["--checkpoint.enable", "--checkpoint.interval=20"]
CONFIG = """\
ClusterName=trial
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
ReturnToService=2
NodeName=node[0-1] CPUs=1 RealMemory=1000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Failed(Exception):
    pass


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def wait_for(condition: Callable[[], object], what: str, timeout_s: float = 150) -> None:
    end = time.monotonic() + timeout_s
    while not condition():
        expect(time.monotonic() < end, f"waited {timeout_s:g} s for {what}")
        time.sleep(0.2)


class Cluster:
    def __init__(self, folder: Path, nodes: list[Host]) -> None:
        self.folder, self.nodes = folder, nodes
        self.unbroken: dict[int, float] = {}

    def call(self, *words: str) -> str:
        done = subprocess.run([*self.nodes[0].prefix, *words], cwd=self.folder, capture_output=True, text=True)
        expect(done.returncode == 0, f"{words[0]} failed: {done.stderr}")
        return done.stdout.strip()

    def reference(self) -> dict[int, float]:
        """Returns the losses of a run that nothing has disturbed, which has no checkpoints."""
        if not self.unbroken:
            job = Job(self, "unbroken", ["train", *JOB])
            job.expect_end("COMPLETED", 0, requeues=0)
            self.unbroken = dict(job.losses())
        return self.unbroken


@contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    with hosts(2) as nodes, ExitStack() as daemons:

        def start(name: str, *command: str) -> None:
            log = daemons.enter_context((folder / f"{name}.log").open("wb"))
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            daemons.callback(daemon.kill)

        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (key := folder / "munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        os.environ |= {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(ROOT), "NGPU": "1"}
        os.environ |= {"TITAN_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munged", 10)
        start("slurmctld", *nodes[0].prefix, "slurmctld", "-D")
        for node in nodes:
            # Each node has its own `local` folder, as it would have its own disk.
            (folder / node.name).mkdir()
            (folder / "local").mkdir(exist_ok=True)
            mounted = 'mount --bind "$0/$1" "$0/local" && exec slurmd -D -N "$1"'
            start(node.name, *node.prefix, "unshare", "--mount", "sh", "-c", mounted, str(folder), node.name)
        cluster = Cluster(folder, nodes)
        wait_for(lambda: cluster.call("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", "two idle nodes", 30)
        yield cluster


class Job:
    def __init__(self, cluster: Cluster, name: str, words: list[str], script: str = "", sbatch: str = "") -> None:
        """Submits `words`. `script` holds the options of `titan slurm`, and `sbatch` those of sbatch."""
        self.cluster, self.dump, self.log = cluster, cluster.folder / name, cluster.folder / f"{name}.out"
        options = ["--nodes=2", "--gpus-per-node=0", "--partition=main", f"--output={self.log}", *script.split()]
        (file := cluster.folder / f"{name}.slurm").write_text(
            cluster.call(sys.executable, "-m", "titan", "slurm", *options)
        )
        output = f"--job.dump_folder={self.dump}" if words[0] == "train" else f"--out={self.dump}"
        self.id = cluster.call("sbatch", "--parsable", *sbatch.split(), str(file), *words, output)

    def fields(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\S*)", self.cluster.call("scontrol", "show", "job", self.id)))

    def losses(self) -> list[tuple[int, float]]:
        texts = [file.read_text() for file in sorted(self.dump.glob("runs/*/metrics.jsonl"))]
        rows = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
        return [(row["step"], row["loss"]) for row in rows]

    def records(self) -> list[dict]:
        return [json.loads(file.read_text()) for file in sorted(self.dump.glob("runs/*/run.json"))]

    def saved_step(self) -> int:
        return max((int(folder.name[5:]) for folder in self.dump.glob("checkpoint/step-*[0-9]")), default=0)

    def processes(self, node: str) -> list[psutil.Process]:
        """Returns the processes of this job's step on a node, oldest first."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                place = [process.environ().get(name) for name in ("SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_STEP_ID")]
                if place == [self.id, node, "0"]:
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def rank(self, node: str) -> psutil.Process:
        """Returns a node's rank, which is the process that computes."""
        before = {process: process.cpu_times().user for process in self.processes(node)}
        time.sleep(0.5)
        return max(before, key=lambda process: process.cpu_times().user - before[process])

    def wait_for_step(self, step: int) -> None:
        wait_for(lambda: len(self.losses()) >= step or self.has_ended(), f"step {step}")
        expect(not self.has_ended(), f"the job ended before step {step}")

    def wait_for_requeue(self, count: int) -> None:
        wait_for(lambda: int(self.fields()["Restarts"]) == count or self.has_ended(), "the requeue")
        expect(not self.has_ended(), "the job was not requeued")

    def has_ended(self) -> bool:
        return self.fields()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")

    def expect_end(self, state: str, code: int | None, requeues: int) -> None:
        wait_for(self.has_ended, "the job's end")
        fields = self.fields()
        found = fields["JobState"], int(fields["ExitCode"].partition(":")[0]), int(fields["Restarts"])
        wanted = state, found[1] if code is None else code, requeues
        expect(found == wanted, f"state, exit code and requeues are {found}, not {wanted}")

    def expect_unbroken(self, limit: float = 0) -> str:
        """Compares every loss with the unbroken run's, and returns the result in words."""
        losses, reference = self.losses(), self.cluster.reference()
        expect({step for step, _ in losses} == set(reference), "steps are missing")
        error = max(abs(loss - reference[step]) for step, loss in losses)
        expect(error <= limit, f"a loss differs from the unbroken run's by {error:g}")
        redone = len(losses) - STEPS
        return f"COMPLETED in {len(self.records())} launches, {redone} steps redone, largest loss error {error:.1g}"


def train(cluster: Cluster) -> str:
    expect(len(cluster.reference()) == STEPS, "steps are missing")
    return f"COMPLETED, {STEPS} steps without checkpoints"


def killed_rank(cluster: Cluster) -> str:
    """The limit of 5 minutes is given to sbatch only."""
    job = Job(cluster, "killed_rank", ["train", *JOB, *SAVING], sbatch="--time=5")
    job.wait_for_step(30)
    job.rank("node1").kill()
    job.expect_end("COMPLETED", 0, requeues=0)
    expect(len(job.records()) == 2, "the job did not restart once")
    return f"with --time 5, {job.expect_unbroken()}"


def lost_node(cluster: Cluster) -> str:
    job = Job(cluster, "lost_node", ["train", *JOB, *SAVING, "--comm.train_timeout_seconds=10"], "--min-nodes=1")
    job.wait_for_step(30)
    cluster.call("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=trial")
    for process in job.processes("node1"):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.expect_end("COMPLETED", 0, requeues=0)
    expect(job.records()[-1]["environment"]["nodes"] == 1, "the job did not go on with one node")
    return f"with --min-nodes 1, {job.expect_unbroken(1e-5)}"


def time_limit(cluster: Cluster) -> str:
    """One rank is paused until the script stops the job, so that the run outlasts its limit on any machine."""
    job = Job(cluster, "time_limit", ["train", *JOB, *SAVING], "--time=1")
    job.wait_for_step(5)
    (rank := job.rank("node1")).suspend()
    wait_for(lambda: job.fields()["RunTime"] >= "00:00:47", "the last quarter of the limit")
    rank.resume()
    job.wait_for_requeue(1)
    first_log = job.log.read_text()
    job.expect_end("COMPLETED", 0, requeues=1)
    expect(job.log.read_text().startswith(first_log), "the log was truncated")
    expect(len(job.losses()) == STEPS, "the job did not save its last step")
    return f"requeued once, {job.expect_unbroken()}"


def preemption(cluster: Cluster) -> str:
    """First without a grace time, where Slurm requeues the job, and then with one, where the script must."""
    job = Job(cluster, "preemption", ["train", *JOB, *SAVING])
    for count in (1, 2):
        job.wait_for_step(len(job.losses()) + 5)
        cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
        job.wait_for_requeue(count)
        wait_for(lambda: job.fields()["JobState"] == "PENDING", "the job to stop")
        cluster.call("scontrol", "update", f"JobId={job.id}", "Partition=graceful")
    job.expect_end("COMPLETED", 0, requeues=2)
    expect(len(job.losses()) == STEPS, "the job did not save its last step")
    return f"requeued twice, {job.expect_unbroken()}"


def scancel(cluster: Cluster) -> str:
    """One rank is paused for 10 s after the signal, as in a slow save."""
    job = Job(cluster, "scancel", ["train", *JOB, *SAVING])
    job.wait_for_step(5)
    rank = job.rank("node1")
    rank.suspend()
    with subprocess.Popen([*cluster.nodes[0].prefix, "scancel", job.id]):
        end = time.monotonic() + 10
        while time.monotonic() < end:  # Slurm wakes a paused process before it signals it
            expect(rank.is_running(), "the rank did not get 10 s to save")
            rank.suspend()
            time.sleep(0.002)
    rank.resume()
    job.expect_end("CANCELLED", None, requeues=0)
    expect(job.saved_step() == len(job.losses()), "the job did not save its last step")
    return f"CANCELLED, saved step {job.saved_step()}, not requeued"


def short_limit(cluster: Cluster) -> str:
    job = Job(cluster, "short_limit", ["train", *JOB, *SAVING], "--save-seconds=57", "--time=1")
    job.expect_end("FAILED", 1, requeues=0)
    expect("raise --time" in job.log.read_text(), "the log gives no remedy")
    return "stopped during start-up, FAILED with 1 and a remedy, not requeued"


def bad_input(cluster: Cluster) -> str:
    (cluster.folder / "node0/job.toml").touch()
    (cluster.folder / "node0/text.txt").write_text("Only one node has this text.\n" * 2000)
    data = ["--training.dataset_path=local/text.txt", "--model.vocab_size=512"]
    job_words = [word for word in JOB if not word.startswith("--training.dataset=")]
    cases = {"data": data, "data_restarts": [*data, *SAVING], "config": ["--config=local/job.toml", *SAVING]}
    for name, words in cases.items():
        job = Job(cluster, f"bad_{name}", ["train", *job_words, *words])
        job.expect_end("FAILED", 2, requeues=0)
        naming = "exit code 2 on node1\n" if name == "config" else "node 1 (node1) cannot start"
        expect(naming in job.log.read_text(), f"{job.log.name} does not name node1")
    return "FAILED with 2 and named node1: its data with and without restarts, and its config"


def qualify(cluster: Cluster) -> str:
    job = Job(cluster, "qualify", ["qualify", "--only=layout", "--job.device=cpu"])
    wait_for(job.has_ended, "the job's end")
    record = json.loads((job.dump / "qualification.json").read_text())
    code = int(job.fields()["ExitCode"].partition(":")[0])
    expect(code in (0, 3) and record["environment"]["nodes"] == 2, f"exit code {code}")
    return f"the layout stage on 2 nodes, exit code {code}"


CASES = {
    case.__name__: case
    for case in (train, killed_rank, time_limit, preemption, scancel, short_limit, bad_input, qualify, lost_node)
}


def run_case(cluster: Cluster, name: str) -> bool:
    began = time.monotonic()
    try:
        passed, result = True, CASES[name](cluster)
    except (Failed, psutil.NoSuchProcess) as error:
        passed, result = False, str(error)
        cluster.call("scancel", "--me")
    print(f"{'ok' if passed else 'FAILED':<7}{name:<12}{time.monotonic() - began:4.0f} s  {result}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        parser.error("this needs root, Slurm and munge; as root, run apt-get install slurm-wlm munge")
    if _INSIDE not in os.environ:  # when the first process of a process namespace ends, so do all others
        unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        reaping_shell = ["bash", "-c", '"$@"; exit', "trial"]
        outer = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        os.execvpe("unshare", [*unshare, *reaping_shell, *sys.orig_argv], outer | {_INSIDE: "1"})
    folder = Path(tempfile.mkdtemp(prefix="titan-slurm-"))
    with running_cluster(folder) as cluster:
        print(cluster.call("sinfo", "--version"), flush=True)
        results = [run_case(cluster, name) for name in names]
    if not all(results):
        print(f"The logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
