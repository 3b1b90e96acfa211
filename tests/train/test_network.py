"""Choosing gloo's network interface and raising the limit on open files, on real processes."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.processes import started
from tests.ranks import run_ranks
from tests.tiny import ROOT, run_python
from titan.runtime.world import join_world

UNSHARE = ["unshare", "--map-root-user", "--net", "--uts"]


@pytest.mark.slow
def test_gloo_takes_the_interface_that_routes_to_the_endpoint_unless_one_is_named():
    probe = [*UNSHARE, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system does not let a user make network namespaces with `unshare` and `ip`")
    script = ROOT / "tests/train/two_hosts.py"
    with started(*UNSHARE, sys.executable, script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as hosts:
        out, errors = hosts.communicate()
    assert hosts.returncode == 0, errors
    assert json.loads(out) == {
        "by hostname": [["10.8.0.1"], ["10.8.0.2"]],
        "by address": [["10.7.0.1"], ["10.7.0.2"]],
        "named": [["10.7.0.1"], ["10.7.0.2"]],
    }


def join_with_few_files(world):
    """Joins anew, with room for fewer files than the job's groups take."""
    world.close()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 2, hard))
    os.environ["TORCHELASTIC_MAX_RESTARTS"] = "1"  # so that this join has keys of its own in the store
    again = join_world("cpu", 60)
    for _ in range(3):
        dist.barrier(dist.new_group(backend="gloo"))
    object.__setattr__(world, "host_group", again.host_group)  # for the caller to close
    return again.gather(again.rank)


@pytest.mark.slow
def test_a_rank_raises_a_soft_limit_that_its_sockets_would_pass():
    assert run_ranks(join_with_few_files, 2) == [[0, 1]] * 2


def test_a_low_hard_limit_is_used_in_full_and_named():
    program = (
        "import resource; from titan.runtime.network import allow_sockets_for\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (512, 1024)); allow_sockets_for(400)\n"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    done = run_python("-c", program)
    assert done.stdout == "(1024, 1024)\n"
    assert "a job of 400 ranks may need 3,712 open files" in done.stderr and "ulimit -Hn" in done.stderr
