"""A test marked `gpu` runs on CUDA where there is a GPU and on the CPU elsewhere. These hooks fail one that would not."""

import re

import pytest

RULE = "take the `device` fixture, run on either device, and put only the assertions that need a GPU under an `if`"
_ABOUT_A_GPU = re.compile("gpu|cuda|nccl", re.IGNORECASE)
_ABOUT_TORCHREC = "install_torchrec"  # an optional package, which .ci/run insists on


def device_for(nproc):
    """CUDA if every rank can have a GPU of its own."""
    import torch

    return "cuda" if torch.cuda.device_count() >= nproc and torch.cuda.is_available() else "cpu"


@pytest.fixture
def device():
    return device_for(1)


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != ("device" in item.fixturenames and not _is_parameter(item, "device")):
        pytest.fail(f"the `gpu` mark and the `device` fixture go together: {RULE}", pytrace=False)


def _is_parameter(item, name):
    return hasattr(item, "callspec") and name in item.callspec.params


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), marked=item.get_closest_marker("gpu") or item.get_closest_marker("multi_gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield), marked=False)


def _refuse_skip(report, marked):
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        if _ABOUT_A_GPU.search(reason) or (marked and _ABOUT_TORCHREC not in reason):
            report.outcome, report.longrepr = "failed", f"a GPU test that is skipped breaks unseen ({reason}): {RULE}"
            vars(report).pop("wasxfail", None)
    return report
