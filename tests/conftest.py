import os

import pytest
from hypothesis import settings

from tests.devices import (  # noqa: F401
    device,
    device_for,
    pytest_make_collect_report,
    pytest_runtest_makereport,
    pytest_runtest_setup,
)
from tests.savings import measure_once, spare_what_exists

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Ranks outnumber the cores. They finish sooner under this policy, which children inherit: a thread that wakes
# does not displace the one at work.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Workers take whole files in order. These go first, longest first, so that no worker ends alone on a long one.
LONG_FILES = (
    "stand_in/test_cuda_branches.py",
    "parallel/test_parity.py",
    "train/test_end_to_end.py",
    "qualify/test_command.py",
    "parallel/test_traffic.py",
    "chat/test_training.py",
    "restarts/test_one_node.py",
    "moe/test_ranks.py",
    "custom/test_layouts.py",
    "lora/test_layouts.py",
    "train/test_launch.py",
    "gpu/test_cuda.py",
    "custom/test_commands.py",
    "checkpoint/test_interruptions.py",
    "train/test_verify.py",
    "train/test_stragglers.py",
    "chat/test_validate.py",
    "parallel/test_watchdog.py",
    "micro/test_sweeps.py",
    "train/test_word_models.py",
    "plan/test_memory.py",
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The session's tests share one cache, so that the heap and the builtin text are built once. Never the user's."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TITAN_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "titan-cache")


@pytest.fixture(scope="session", autouse=True)
def shared_measurements():
    measure_once()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    spare_what_exists()


@pytest.fixture
def local_only(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".datasets")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked slow")
    parser.addoption("--thorough", action="store_true", help="add the cases that are marked thorough")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "thorough: a costly variation of a default test; runs with --thorough, or on several GPUs"
    )


def pytest_collection_modifyitems(config, items):
    def leave_out(mark):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(mark)])
        items[:] = [item for item in items if not item.get_closest_marker(mark)]

    if config.getoption("quick"):
        leave_out("slow")
    has_thorough = any(item.get_closest_marker("thorough") for item in items)
    if has_thorough and not config.getoption("thorough") and device_for(2) == "cpu":
        leave_out("thorough")
    items.sort(key=lambda item: [not item.path.as_posix().endswith(name) for name in LONG_FILES])
