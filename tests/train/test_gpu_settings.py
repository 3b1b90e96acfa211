"""What a rank sets up for its GPU, as far as it shows without one."""

import os
import threading

import psutil
import pytest
import torch

from tests.ranks import run_ranks
from tests.tiny import TINY, flags
from titan.cli.main import main
from titan.kernels.allocator import use_cuda_allocator
from titan.runtime.numa import bind_beside
from titan.spec.errors import ConfigError

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def allocator_choices(_world):
    """The choice with each variable set, then with none, and beside each what PyTorch holds if it can tell."""
    held, found = getattr(torch._C, "_accelerator_getAllocatorSettings", lambda: None), []
    for variable in (*VARIABLES, None):
        for name in VARIABLES:
            os.environ.pop(name, None)
        os.environ.update({variable: "max_split_size_mb:512"} if variable else {})
        found.append((use_cuda_allocator(), held()))
    return found


def test_segments_grow_unless_the_user_has_set_the_allocator():
    [[*users, (ours, held)]] = run_ranks(allocator_choices, 1)
    assert [choice for choice, _ in users] == ["max_split_size_mb:512"] * 3
    assert not any("expandable" in (then or "") for _, then in users)
    assert ours == "expandable_segments:True" and held in (ours, None)


def pci_device(folder, node, cores):
    (folder / "numa_node").write_text(f"{node}\n")
    (folder / "local_cpulist").write_text(f"{cores}\n")
    return folder


def bound_cores(_world, folder):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return bind_beside(folder), [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()]


def test_every_thread_is_bound_to_the_allowed_cores_of_the_gpus_node(tmp_path):
    core = max(os.sched_getaffinity(0))
    [(node, threads)] = run_ranks(bound_cores, 1, pci_device(tmp_path, 1, f"{core}-{core + 3},9000"))
    assert node == 1 and len(threads) > 1 and all(cores == {core} for cores in threads)


@pytest.mark.parametrize(
    ("device", "said"), [(None, "cannot read"), ((-1, "0-1"), "no NUMA node"), ((1, "9000-9003"), "may use none")]
)
def test_binding_is_refused_where_it_cannot_act(tmp_path, device, said):
    with pytest.raises(ConfigError, match=f"job.numa_binding.*{said}.*turn it off"):
        bind_beside(pci_device(tmp_path, *device) if device else tmp_path)


def test_binding_is_refused_on_the_cpu(tmp_path, capsys):
    assert main(["train", *flags(TINY | {"job.dump_folder": tmp_path, "job.numa_binding": True})]) == 2
    assert "job.numa_binding binds each rank near its GPU" in capsys.readouterr().err
