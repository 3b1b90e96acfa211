"""The launch scripts' own work. Slurm's commands are stand-ins that print what they are asked."""

import os
import subprocess
import sys

from tests.tiny import ROOT
from titan.runtime.slurm import SCRIPT


def run_script(name, *words, **variables):
    return subprocess.run(["bash", ROOT / name, *words], env=os.environ | variables, capture_output=True, text=True)


def test_a_wrong_interpreter_is_bad_input():
    done = run_script("run_llama_train.sh", TITAN_PYTHON="/no/such/python")
    assert done.returncode == 2
    assert "TITAN_PYTHON=/no/such/python is no Python interpreter" in done.stderr


def test_the_slurm_script_takes_its_variables_and_keeps_arguments_whole(tmp_path):
    for name, body in (
        ("scontrol", "echo JobId=12345; echo ' RunTime=00:00:00 TimeLimit=UNLIMITED'"),
        ("srun", 'while [ "${1#--}" != "$1" ]; do echo "$1" >&2; shift; done; "$@"'),
        ("python", f'[ "$1" = -c ] && exec "{sys.executable}" "$@"; printf "%s|" "$@"; echo'),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SUBMIT_DIR": str(ROOT), "JOB_ID": "12345", "JOB_NUM_NODES": "2"}
    done = run_script(
        "multinode_trainer.slurm",
        "--job.description=two $(words)",
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        TITAN_PYTHON=str(tmp_path / "python"),
        CONFIG_FILE="llama_70b",
        NGPU="8",
        **{f"SLURM_{key}": value for key, value in slurm.items()},
    )
    task = "-m|titan.cli.slurm_task|10|train|--nproc|8|--nnodes|2|--config|llama_70b"
    assert done.stdout == f"{task}|--job.description=two $(words)|\n"
    assert "--kill-on-bad-exit=1" in done.stderr.splitlines()


def test_the_slurm_script_asks_for_all_of_a_nodes_memory():
    # sbatch reads no directive after the first command.
    head = (ROOT / "multinode_trainer.slurm").read_text().partition("\nset ")[0]
    assert "#SBATCH --mem=0" in head.splitlines()


def test_the_checkouts_slurm_script_has_the_directives_of_the_packaged_one():
    own, packaged = (
        [line for line in file.read_text().splitlines() if line.startswith("#SBATCH")]
        for file in (ROOT / "multinode_trainer.slurm", SCRIPT)
    )
    assert own == packaged
