"""Finds titan's Slurm batch script, and reads a task's place under `srun`. No torch."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from titan.runtime.torchrun import Nodes
from titan.spec.errors import InputError

SCRIPT = Path(__file__).with_name("nodes.slurm")
_STEP_SIZES = ("SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS")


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
    try:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        first = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(
            f"scontrol did not name the first node ({error}); submit the script of `titan slurm`"
        ) from None
    port = os.environ.get("MASTER_PORT") or 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000
    return Nodes(count, int(os.environ["SLURM_NODEID"]), f"{first}:{port}")
