"""The layout never changes the answer."""

from functools import cache

import pytest
import torch

from tests.parallel.layouts import CASES as ALL_CASES
from tests.parallel.layouts import assert_same_training, case_config, trace_cases
from tests.ranks import run_cases
from titan.spec.errors import ConfigError
from titan.train.preflight import check_machine

NEWER = {"zerobubble", "levers"} if torch.__version__ < "2.13" else set()
CASES = {ranks: [c for c in cases if not NEWER & {*c.split("+")}] for ranks, cases in ALL_CASES.items()}
PARITY = "test_weights_gradients_and_five_losses_match_one_plain_process["
QUICK = [(1, "plain"), (2, "ddp"), (2, "fsdp"), (2, "tp"), (2, "cp"), (2, "pp")]
EVERY = [(ranks, case) for ranks, cases in CASES.items() for case in cases]
assert {*QUICK} <= {*EVERY}


@cache
def traces_on(ranks, session):
    """All the selected cases of that many ranks. An error is kept too, or each case would start the ranks again."""
    selected = [item.callspec.params for item in session.items if item.name.startswith(PARITY)]
    cases = [params["case"] for params in selected if params["ranks"] == ranks]
    try:
        return {case: pair for found in run_cases(trace_cases, ranks, cases, gpus=True) for case, pair in found.items()}
    except AssertionError as error:
        return str(error)


@pytest.mark.multi_gpu
@pytest.mark.parametrize(
    ("ranks", "case"), [pair if pair in QUICK else pytest.param(*pair, marks=pytest.mark.slow) for pair in EVERY]
)
def test_weights_gradients_and_five_losses_match_one_plain_process(ranks, case, record_property, request):
    traces = traces_on(ranks, request.session)
    assert isinstance(traces, dict), traces
    record_property("errors", assert_same_training(*traces[case]))


def test_an_older_torch_refuses_only_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0+cu130"))
    assert check_machine(case_config("pp+interleaved", 2), 2) == "cpu"
    with pytest.raises(ConfigError, match=r"needs torch 2\.13"):
        check_machine(case_config("pp+zerobubble", 2), 2)
    with pytest.raises(ConfigError, match=r"fsdp_separate_reduce_scatter_group needs torch 2\.13"):
        check_machine(case_config("fsdp+levers", 2), 2)
