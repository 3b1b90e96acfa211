"""Puts a job on three hosts through the faults that are named as arguments. It makes its own network namespaces."""

import sys
from pathlib import Path

from benchmarks.faults import ClusterJob
from benchmarks.namespaces import enter_own_network, hosts
from tests.tiny import TINY, flags

JOB = TINY | {"training.steps": 10**6, "lr_scheduler.total_steps": 10**6, "metrics.peak_tflops": 1}
JOB |= {"checkpoint.enable": True, "checkpoint.interval": 5, "comm.train_timeout_seconds": 3}

if __name__ == "__main__":
    enter_own_network()
    folder, nnodes, *faults = sys.argv[1:]
    words = [sys.executable, "-m", "titan", "train", *flags(JOB), f"--job.dump_folder={folder}", f"--nnodes={nnodes}"]
    words += ["--rdzv-endpoint=node0:29500", f"--max-restarts={len(faults)}"]
    with hosts(3) as cluster, ClusterJob(cluster, lambda node: [*words, f"--node-rank={node}"], Path(folder)) as job:
        for fault in faults:
            job.wait_for_steps(steps=7, nodes=int(nnodes[-1]))
            job.suffer(fault, max(node for node in (0, 1) if job.ranks(node)))
        job.wait_for_steps(steps=2, nodes=int(nnodes[-1]))
        assert job.stop() == [143] * 3, job.logs()
