"""Validation loss is the mean over the set's real tokens in every layout, and leaves training alone."""

import math

import numpy as np
import pytest
import torch

from tests.checkpoint.jobs import curve, refusal, token_file, train, train_all
from tests.checkpoint.reference import make_llama, starting_from, summed_loss
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

# With 64 labels a local batch, two ranks get 3 and 2 batches of the long set, and 1 and 0 of the short one.
SETS = {"long": 300, "short": 20}
CASES = {
    "FSDP": ("long", {}),
    "FSDP, a rank without data": ("short", {}),
    "accumulation": ("long", {"training.global_batch_size": 12}),
    "TP": ("long", {"parallelism.tensor_parallel_degree": 2, "training.loss_chunks": 3}),
    "CP": ("long", {"parallelism.context_parallel_degree": 2}),
    "PP": ("long", {"parallelism.pipeline_parallel_degree": 2}),
}
LEARNING = ("accumulation", "TP", "PP")


def validating(root, name):
    return starting_from(root / "model") | {
        "checkpoint.enable": False,
        "training.steps": 2,
        "training.dataset_path": str(root / "training.npy"),
        "validation.enable": True,
        "validation.freq": 1,
        "validation.dataset_path": str(root / f"{name}.npy"),
    }


def expected_loss(model, path, labels=None):
    tokens = torch.from_numpy(np.load(path).astype(np.int64))[: labels and labels + 1]
    rows = zip(tokens[:-1].split(32), tokens[1:].split(32), strict=True)
    return sum(summed_loss(model, inputs[None], wanted) for inputs, wanted in rows) / (len(tokens) - 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("validation")
    for seed, (name, count) in enumerate({**SETS, "training": 999}.items()):
        token_file(root / f"{name}.npy", count, seed)
    return root


@pytest.fixture(scope="module")
def model(root):
    return make_llama(root / "model")


@pytest.fixture(scope="module")
def records(root, model):
    bases = {case: validating(root, name) | layout for case, (name, layout) in CASES.items()}
    jobs = {f"{case} frozen": base | {"optimizer.lr": 0} for case, base in bases.items()}
    for case in LEARNING:
        jobs |= {f"{case} {on}": bases[case] | {"training.steps": 3, "validation.enable": on} for on in (True, False)}
    return run_ranks(train_all, 2, root, jobs)[0]


@pytest.mark.parametrize("case", CASES)
def test_validation_gives_the_loss_of_transformers_twice(root, model, records, case):
    losses = curve(records[f"{case} frozen"], key="validation_loss")
    assert losses[1] == losses[2] == pytest.approx(expected_loss(model, root / f"{CASES[case][0]}.npy"), abs=1e-5)
    assert records[f"{case} frozen"]["summary"]["validation_perplexity"] == pytest.approx(math.exp(losses[2]))


@pytest.mark.parametrize("case", LEARNING)
def test_validation_leaves_the_training_losses_unchanged(records, case):
    assert len(curve(records[f"{case} True"])) == 3
    assert curve(records[f"{case} True"]) == curve(records[f"{case} False"])


def test_validation_steps_limit_the_set_and_the_last_step_is_always_validated(root, model, tmp_path):
    options = {"optimizer.lr": 0, "validation.steps": 2, "validation.freq": 2, "training.steps": 3}
    losses = curve(train(tmp_path, validating(root, "long"), options), key="validation_loss")
    assert losses == pytest.approx(dict.fromkeys((2, 3), expected_loss(model, root / "long.npy", 128)), abs=1e-5)


def test_a_zero_head_gives_the_log_of_the_vocabulary(root, tmp_path):
    make_llama(tmp_path / "zero", zero_head=True)
    options = starting_from(tmp_path / "zero") | {"optimizer.lr": 0, "training.global_batch_size": 6}
    summary = train(tmp_path, validating(root, "long"), options)["summary"]
    assert summary["validation_loss"] == pytest.approx(math.log(256), abs=1e-6)


@pytest.mark.parametrize("count", [0, 1])
def test_a_validation_set_without_a_label_is_refused(root, model, tmp_path, count):
    empty = token_file(tmp_path / "empty.npy", count)
    assert "empty.npy" in refusal(tmp_path, validating(root, "long"), {"validation.dataset_path": empty})
