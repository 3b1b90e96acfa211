"""Finds titan's Slurm batch script, and reads a task's place under `srun`. No torch."""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from titan.runtime.torchrun import Nodes
from titan.spec.errors import InputError

SCRIPT = Path(__file__).with_name("nodes.slurm")
_STEP_SIZES = ("SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS")

Checkpoints = Literal["off", "same", "new"]  # whether a job has checkpoints, and whether it has added one


def without_step(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a job that titan starts itself, which must not wait for srun's other tasks."""
    return {name: value for name, value in variables.items() if name not in _STEP_SIZES}


def slurm_nodes() -> Nodes | None:
    """Returns this task's place if `srun` started several nodes, and otherwise None."""
    count, tasks = (int(os.environ.get(name, 1)) for name in _STEP_SIZES)
    if tasks != count:
        raise InputError(
            f"srun started {tasks} tasks on {count} node(s), and titan starts the ranks; add --ntasks-per-node=1"
        )
    if count == 1:
        return None
    return Nodes(count, int(os.environ["SLURM_NODEID"]), step_endpoint())


def step_endpoint() -> str:
    """Returns where the step's nodes meet. That is its own first node, which may not be the job's."""
    port: str | int | None = os.environ.get("MASTER_PORT")
    if not port:  # a requeued job gets a new one, and with it a rendezvous that holds nothing of a killed launch
        port = 20000 + (int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_RESTART_COUNT", 0))) % 10000
    return f"{first_host(os.environ['SLURM_STEP_NODELIST'])}:{port}"


def first_host(hosts: str) -> str:
    """Returns "gpu07" for "gpu[07-09,12],big1". It does not ask scontrol, which a container lacks."""
    return re.sub(r"\[([^],-]*)[^]]*\]", r"\1", hosts).partition(",")[0]


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def task_report(node: str, code: int, checkpoints: Checkpoints) -> str:
    """Returns the line that the batch script takes out of a task's output. It begins with ASCII's record separator."""
    return f"\x1etitan {node} {code} {checkpoints}"
