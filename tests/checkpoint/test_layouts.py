"""Checkpoints across launches, rank counts and layouts, on real ranks."""

import shutil
from contextlib import nullcontext

import pytest

from tests.checkpoint.jobs import (
    assert_identical,
    curve,
    flip_bit,
    full_disk,
    saved_steps,
    saved_tensors,
    token_file,
    train,
    train_all,
    train_in,
)
from tests.ranks import run_ranks
from titan.spec.errors import TitanError
from titan.train.trainer import Trainer

TP, CP, PP = ({f"parallelism.{kind}_parallel_degree": 2} for kind in ("tensor", "context", "pipeline"))
DDP = {"parallelism.data_parallel_replicate_degree": 2}
LAYOUTS = {"2 TP": TP, "2 CP": CP, "2 PP": PP, "2 DDP": DDP, "4 FSDP": {}, "4 TP": TP, "4 PP": PP, "4 HSDP": DDP}


def options(root):
    """Tied, and with sizes that split unevenly: on four ranks, one gets no row of a feed-forward matrix."""
    return {
        "model.vocab_size": 251,
        "model.ffn_dim": 3,
        "model.tie_embeddings": True,
        "training.dataset_path": str(root / "tokens.npy"),
        "checkpoint.async_mode": "async",
    }


def branch(root, source, name, step):
    shutil.copytree(root / source / f"checkpoint/step-{step}", root / name / f"checkpoint/step-{step}")


def launch(nproc, root, jobs):
    return run_ranks(train_all, nproc, root, {name: options(root) | each for name, each in jobs.items()})[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    token_file(root / "tokens.npy", 700, vocabulary=251)
    return root


@pytest.fixture(scope="module")
def straight(root):
    return launch(2, root, {"straight": {}})["straight"]


@pytest.fixture(scope="module")
def continued(root, straight):
    """Steps 4 to 6 of the two-rank run, in each layout."""
    for name in LAYOUTS:
        branch(root, "straight", name, 3)
    jobs = {name: layout | {"training.steps": 6} for name, layout in LAYOUTS.items()}
    return launch(2, root, {n: j for n, j in jobs.items() if n[0] == "2"}) | launch(
        4, root, {n: j for n, j in jobs.items() if n[0] == "4"}
    )


def test_three_launches_of_three_steps_equal_nine_straight(root, straight):
    records = [launch(2, root, {"parts": {"training.steps": stop}})["parts"] for stop in (3, 6, 9)]
    assert [list(curve(record)) for record in records] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert curve(*records) == curve(straight)
    assert_identical(saved_tensors(root / "parts", 9, ""), saved_tensors(root / "straight", 9, ""))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_moves_from_two_ranks_to_another_layout_and_on_to_one_rank(root, straight, continued, name):
    records = continued[name], train(root / name, options(root))
    assert [record["applied"]["layout"]["global_batch_size"] for record in records] == [4, 4]
    assert curve(*records) == pytest.approx({step: curve(straight)[step] for step in range(4, 10)}, abs=1e-5, rel=0)
    assert saved_tensors(root / name, 6).keys() == saved_tensors(root / "straight", 6).keys()


def test_a_run_moves_from_two_ranks_to_one(root, straight):
    branch(root, "straight", "alone", 3)
    found = curve(train(root / "alone", options(root)))
    assert found == pytest.approx({step: curve(straight)[step] for step in range(4, 10)}, abs=1e-5, rel=0)


def meet_faults(world, root):
    def error_of(name, overrides):
        with pytest.raises(TitanError) as caught:
            train_in(world, root / name, options(root), {"checkpoint.keep_latest_k": 1}, overrides)
        return str(caught.value)

    results = {"damaged": train_in(world, root / "damaged", options(root), {"training.steps": 4})}
    with full_disk(20_000) if world.rank == 1 else nullcontext():
        results["full"] = error_of("full", {"checkpoint.async_mode": "disabled"})
    backward = Trainer.backward

    def spoiled(self, *args):
        loss = backward(self, *args)
        if world.rank == 1 and self.step == 4:
            self.model.shards[0].grad.fill_(float("nan"))
        return loss

    Trainer.backward = spoiled
    return results | {"nan": error_of("nan", {"checkpoint.interval": 1, "metrics.log_freq": 100})}


@pytest.mark.slow
def test_all_ranks_agree_on_a_fault_that_one_meets(root, straight):
    for name, step in (("damaged", 3), ("damaged", 6), ("full", 3), ("nan", 3)):
        branch(root, "straight", name, step)
    flip_bit(root / "damaged/checkpoint/step-6/__0_0.distcp", 80_000)  # a file that rank 1 checks
    for result in run_ranks(meet_faults, 2, root):
        assert curve(result["damaged"]) == {4: curve(straight)[4]}
        assert "could not save step 6" in result["full"] and "rank 1: File too large" in result["full"]
        assert "NaN or infinite at step 5" in result["nan"]
    assert saved_steps(root / "full") == [3]
    assert_identical(saved_tensors(root / "full", 3), saved_tensors(root / "straight", 3))
    assert saved_steps(root / "nan") == [3, 4]  # the weights of step 4 gave the NaN, so those before stay
    assert_identical(saved_tensors(root / "nan", 4), saved_tensors(root / "damaged", 4))


@pytest.mark.slow
def test_float64_sums_give_the_same_bits_on_any_number_of_ranks(tmp_path):
    job = {"training.mixed_precision_reduce": "float64", "training.local_batch_size": 1, "training.max_norm": 0.1}
    job |= {"training.global_batch_size": 6, "model.dim": 96, "model.ffn_dim": 96, "checkpoint.interval": 9}
    alone = train(tmp_path / "one", job)
    assert curve(run_ranks(train_in, 3, tmp_path / "three", job)[0]) == curve(alone)
    assert_identical(saved_tensors(tmp_path / "three", 9), saved_tensors(tmp_path / "one", 9))
    plain = train(tmp_path / "plain", job, {"training.mixed_precision_reduce": "float32"})
    for key in ("loss", "grad_norm"):
        assert curve(alone, key=key) == pytest.approx(curve(plain, key=key), rel=1e-4)
