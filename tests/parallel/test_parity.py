"""The layout never changes the answer."""

from functools import cache
from itertools import combinations_with_replacement

import pytest
import torch

from tests.parallel.layouts import CASES as ALL_CASES
from tests.parallel.layouts import assert_same_training, case_config, trace_sharing_work
from tests.ranks import run_cases
from titan.spec.errors import ConfigError
from titan.train.requirements import check_machine

NEWER = {"zerobubble", "levers"} if torch.__version__ < "2.13" else set()
CASES = {ranks: [c for c in cases if not NEWER & {*c.split("+")}] for ranks, cases in ALL_CASES.items()}
PARITY = "test_weights_gradients_and_five_losses_match_one_plain_process["
QUICK = [(1, "plain"), (2, "ddp"), (2, "fsdp"), (2, "tp"), (2, "cp"), (2, "pp")]
EVERY = [(ranks, case) for ranks, cases in CASES.items() for case in cases]
# These run only with --thorough. Every pair of features in them is also in a case of the default run.
THOROUGH = {
    1: ["accumulation", "full", "layer", "op", "pointwise", "tied+chunked"],
    2: ["ddp+accumulation", "fsdp+accumulation", "fsdp+accumulation+never", "tp+chunked+uneven", "tp+tied+chunked", "tp+op",
        "tp+wholehead", "tp+traced+pointwise", "cp+documents", "pp+gpipe", "pp+interleaved", "pp+zerobubble",
        "pp+accumulation+chunked", "moe+fsdp+accumulation", "moe+ddp", "moe+ep", "moe+pp+zerobubble"],
    3: ["fsdp", "fsdp+uneven+tied+accumulation", "moe+fsdp+muon"],
    4: ["ddp+fsdp", "ddp+fsdp+accumulation", "fsdp+tp", "ddp+tp", "fsdp+tp+muon+uneven", "fsdp+cp", "tp+cp", "fsdp+pp",
        "fsdp+pp+interleaved+accumulation+tied", "fsdp+pp+zerobubble", "tp+pp", "cp+pp", "fsdp+pp+accumulation",
        "moe+fsdp+ep+accumulation", "moe+ddp+fsdp+ep", "moe+ddp+tp"],
    8: ["ddp+fsdp+tp"],
}  # fmt: skip


def marked(ranks, case):
    marks = [] if (ranks, case) in QUICK else [pytest.mark.slow]
    if case in THOROUGH[ranks]:
        marks.append(pytest.mark.thorough)
    return pytest.param(ranks, case, marks=marks)


def feature_pairs(cases):
    return {pair for case in cases for pair in combinations_with_replacement(sorted(case.split("+")), 2)}


def test_the_default_run_has_every_pair_of_features_that_the_thorough_run_has():
    assert all(case in ALL_CASES[ranks] for ranks, cases in THOROUGH.items() for case in cases)
    assert set(QUICK) <= set(EVERY)
    everything = [case for cases in ALL_CASES.values() for case in cases]
    default = [case for ranks, cases in ALL_CASES.items() for case in cases if case not in THOROUGH[ranks]]
    assert feature_pairs(default) == feature_pairs(everything)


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
@pytest.mark.parametrize(("ranks", "case"), [marked(*pair) for pair in EVERY])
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
