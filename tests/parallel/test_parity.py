"""The layout never changes the answer."""

from functools import cache

import pytest
import torch

from tests.parallel.layouts import CASES as ALL_CASES
from tests.parallel.layouts import assert_same_training, case_config, trace_sharing_work
from tests.ranks import run_cases
from titan.spec.errors import ConfigError
from titan.train.preflight import check_machine

NEWER = {"zerobubble", "levers"} if torch.__version__ < "2.13" else set()
CASES = {ranks: [c for c in cases if not NEWER & {*c.split("+")}] for ranks, cases in ALL_CASES.items()}
PARITY = "test_weights_gradients_and_five_losses_match_one_plain_process["
QUICK = [(1, "plain"), (2, "ddp"), (2, "fsdp"), (2, "tp"), (2, "cp"), (2, "pp")]
EVERY = [(ranks, case) for ranks, cases in CASES.items() for case in cases]
# Each of these runs only with --thorough, as the case beside it has all its parts, on as many ranks.
CONTAINED = {
    (2, "fsdp+accumulation"): "fsdp+always+chunked+accumulation",
    (2, "pp+zerobubble"): "moe+pp+zerobubble",
    (2, "moe+ep"): "moe+ep+accumulation+op+qwen3+documents",
    (3, "fsdp"): "fsdp+muon+uneven",
    (4, "ddp+fsdp"): "ddp+fsdp+muon",
    (4, "fsdp+tp"): "fsdp+tp+muon+uneven",
    (4, "fsdp+pp"): "fsdp+pp+accumulation",
    (4, "tp+pp"): "tp+pp+muon",
}
assert {*QUICK} <= {*EVERY}
assert all(
    {*case.split("+")} < {*larger.split("+")} and larger in ALL_CASES[ranks] and (ranks, larger) not in CONTAINED
    for (ranks, case), larger in CONTAINED.items()
)


def marked(pair):
    return pytest.param(
        *pair, marks=[pytest.mark.slow] * (pair not in QUICK) + [pytest.mark.thorough] * (pair in CONTAINED)
    )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("parity")


@cache
def traces_on(ranks, session, shared):
    """All the selected cases of that many ranks. An error is kept too, or each case would start the ranks again."""
    selected = [item.callspec.params for item in session.items if item.name.startswith(PARITY)]
    cases = [params["case"] for params in selected if params["ranks"] == ranks]
    try:
        by_rank = run_cases(trace_sharing_work, ranks, cases, shared, gpus=True)
        return {case: pair for found in by_rank for case, pair in found.items()}
    except AssertionError as error:
        return str(error)


@pytest.mark.multi_gpu
@pytest.mark.parametrize(("ranks", "case"), [marked(pair) for pair in EVERY])
def test_weights_gradients_and_five_losses_match_one_plain_process(ranks, case, shared, record_property, request):
    traces = traces_on(ranks, request.session, shared)
    assert isinstance(traces, dict), traces
    record_property("errors", assert_same_training(*traces[case]))


def test_an_older_torch_refuses_only_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0+cu130"))
    assert check_machine(case_config("pp+interleaved", 2), 2) == "cpu"
    with pytest.raises(ConfigError, match=r"needs torch 2\.13"):
        check_machine(case_config("pp+zerobubble", 2), 2)
    with pytest.raises(ConfigError, match=r"fsdp_separate_reduce_scatter_group needs torch 2\.13"):
        check_machine(case_config("fsdp+levers", 2), 2)
