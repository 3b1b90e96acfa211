"""Jobs on several nodes that lose a node, go on without it, and take it back."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from benchmarks.duel import reserve_port
from benchmarks.namespaces import UNSHARE
from tests.processes import started, two_nodes, wait_until
from tests.restarts.test_one_node import losses, status
from tests.restarts.three_hosts import JOB
from tests.tiny import ROOT, flags, run_python
from titan.cli.main import main

pytestmark = pytest.mark.slow


def on_three_hosts(*words):
    probe = [*UNSHARE, "ip", "link", "add", "switch", "type", "bridge"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system does not let a user make network namespaces with `unshare` and `ip`")
    trial = run_python("-m", "tests.restarts.three_hosts", *words)
    assert trial.returncode == 0, trial.stderr


@pytest.mark.thorough
def test_a_spare_node_replaces_one_that_is_cut_off(tmp_path, capsys):
    on_three_hosts(tmp_path, "2", "cut link")
    assert [launch["nodes"] for launch in status(tmp_path, capsys)["launches"]] == [2, 2]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "faults", [["cut link", "lost first node"], ["frozen first node", "lost node"]], ids=" and ".join
)
def test_fewer_nodes_keep_the_curve_of_one_unbroken_process(tmp_path, capsys, faults):
    on_three_hosts(tmp_path / "broken", "2:3", *faults)
    run = status(tmp_path / "broken", capsys)
    blamed = [["node0"] if "first" in fault else ["node1"] for fault in faults]
    assert [(one["kind"], one["hosts"]) for one in run["failures"]] == [("node_lost", hosts) for hosts in blamed]
    assert [launch["nodes"] for launch in run["launches"]] == [3, 2, 3, 2, 3] and run["state"] == "stopped"
    assert run["lost_s"]["between_launches"] > run["lost_s"]["other"]  # the time to meet again is no launch's

    alone = {"job.dump_folder": tmp_path / "whole", "training.global_batch_size": 6, "training.local_batch_size": 6}
    assert main(["train", *flags(JOB | alone | {"training.steps": run["step"], "checkpoint.interval": 10**6})]) == 0
    expected, found = dict(losses(tmp_path / "whole")), losses(tmp_path / "broken")
    assert dict(found).keys() == expected.keys()
    assert max(abs(loss - expected[step]) for step, loss in found) < 1e-5


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("--training.dataset_path=missing.txt", "cannot start: "),
        pytest.param("--job.dump_folder={}/other", "do not see the same job.dump_folder", marks=pytest.mark.thorough),
    ],
)
def test_one_nodes_bad_input_ends_both_with_its_cause(tmp_path, second, message):
    words = [*flags(JOB | {"job.dump_folder": tmp_path}), "--max-restarts=3"]
    with two_nodes(words, [second.format(tmp_path)], stderr=subprocess.PIPE) as (first, other):
        said = first.communicate()[1]
        assert (first.returncode, other.wait()) == (2, 2) and message in said, said


@pytest.mark.thorough
def test_plain_torchrun_restarts_although_its_nodes_count_differently(tmp_path):
    """The second node's agent restarts for a waiting node, which it does not count. Here its count is set by hand."""
    words = flags(JOB | {"job.dump_folder": tmp_path, "training.steps": 2})
    with reserve_port() as port:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port.getsockname()[1], "WORLD_SIZE": 2, "LOCAL_RANK": 0}
        job |= {"LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_MAX_RESTARTS": 3}

        def rank(number):
            variables = [f"{k}={v}" for k, v in (job | {"RANK": number, "TORCHELASTIC_RESTART_COUNT": number}).items()]
            return started("env", *variables, sys.executable, ROOT / "train.py", *words)

        with rank(0) as first, rank(1) as second:
            assert (first.wait(), second.wait()) == (0, 0)


@pytest.mark.thorough
def test_a_node_that_is_told_to_stop_leaves_and_the_other_finishes(tmp_path, capsys):
    words = [*flags(JOB | {"job.dump_folder": tmp_path, "training.steps": 300}), "--nnodes=1:2"]
    with reserve_port() as port:
        command = [sys.executable, "-m", "titan", "train", *words, f"--rdzv-endpoint=127.0.0.1:{port.getsockname()[1]}"]
        with started(*command) as first, started(*command, "--node-rank=1") as other:
            wait_until(lambda: (tmp_path / "checkpoint/step-5").exists(), first)
            os.kill(first.pid, signal.SIGTERM)
            assert (first.wait(), other.wait()) == (143, 0)
    run = status(tmp_path, capsys)
    assert (run["state"], run["failures"], [one["nodes"] for one in run["launches"]]) == ("finished", [], [2, 1])
    assert run["lost_s"]["redone"] == pytest.approx(0, abs=1e-9)
