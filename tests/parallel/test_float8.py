"""Float8: the layers that it takes, its gathers under tensor parallelism, and its guards against NaN."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.float8 import _auto_filter_for_recipe

from tests.parallel.layouts import PARTS, case_config
from tests.ranks import run_ranks
from tests.tiny import tiny_config
from titan.parallel.float8_tensor_parallel import Float8ColumnParallel
from titan.runtime.world import join_world
from titan.spec.config import Float8
from titan.spec.errors import ConfigError, InputError
from titan.spec.exchange import ProjectionPlan
from titan.spec.float8 import SMALL_LAYERS, is_filtered
from titan.train.build import build_trainer
from titan.train.requirements import check_machine

SIZES = st.sampled_from([16, 1000, 1024, 1040, 2048, 2064, 4096, 4112, 14336])


@given(SIZES, SIZES, st.sampled_from(["tensorwise", "rowwise"]))
def test_the_small_layers_are_those_that_torchao_leaves_out(outputs, inputs, recipe):
    converts = _auto_filter_for_recipe(recipe, [])(nn.Linear(inputs, outputs, device="meta"), "w")
    assert is_filtered("w", outputs, inputs, Float8(recipe_name=recipe, filter_fqns=[SMALL_LAYERS])) != converts


@pytest.fixture
def world():
    joined = join_world("cpu", 60)
    yield joined
    joined.close()


def test_a_filter_that_leaves_no_layer_is_refused(world):
    with pytest.raises(ConfigError, match="leaves no layer in float8"):
        build_trainer(tiny_config(PARTS["float8"], {"quantize.linear.float8.filter_fqns": SMALL_LAYERS}), world)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "emulates"), [("tensorwise", False), ("rowwise", True), ("rowwise_with_gw_hp", True)]
)
def test_compiled_rowwise_blocks_round_where_eager_ones_do(world, recipe, emulates):
    config = tiny_config(PARTS["float8"], PARTS["inductor"], {"quantize.linear.float8.recipe_name": recipe})
    torch._dynamo.reset()
    trainer, seen = build_trainer(config, world), []

    def uncompiled(graph, _inputs, config_patches, **_):
        with torch._inductor.config.patch(config_patches):
            seen.append(torch._inductor.config.emulate_precision_casts)
        return graph

    with mock.patch("torch._inductor.compile_fx.compile_fx", uncompiled):
        trainer.backward(next(trainer.loader))
    trainer.loader.close()
    torch._dynamo.reset()
    assert seen[0] == emulates and not torch._inductor.config.emulate_precision_casts


@pytest.mark.parametrize(
    ("torch_version", "torchao", "refused"), [("2.14.0", "0.17.0", True), ("2.14.1", "0.18.0", False), ("2.11.0", "0.17.0", False)]
)  # fmt: skip
def test_a_torchao_that_gives_nan_on_this_torch_is_refused(monkeypatch, torch_version, torchao, refused):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(torch_version))
    monkeypatch.setattr("importlib.metadata.version", lambda _name: torchao)
    if refused:
        with pytest.raises(InputError, match=r"torchao>=0\.18"):
            check_machine(tiny_config(PARTS["float8"]), 1)
    else:
        assert check_machine(tiny_config(PARTS["float8"]), 1) == "cpu"


def gradients_both_ways(world, cases):
    def gradients(case):
        trainer = build_trainer(case_config(case, world.size), world)
        trainer.backward(next(trainer.loader))
        trainer.loader.close()
        early = any(isinstance(module, Float8ColumnParallel) for module in trainer.model.parts[0].modules())
        return early, [shard.grad for shard in trainer.model.shards]

    before = [gradients(case) for case in cases]
    with mock.patch("titan.workloads.sharding.plan_projections", lambda *_: ProjectionPlan()):
        return before, [gradients(case) for case in cases]


@pytest.mark.slow
def test_casting_before_the_gather_changes_no_bit():
    for results in run_ranks(gradients_both_ways, 2, ["tp+float8", "tp+float8gather+bfloat16+op"]):
        for (early, cast_first), (late, gathered_first) in zip(*results, strict=True):
            assert early and not late
            torch.testing.assert_close(cast_first, gathered_first, rtol=0, atol=0)


def two_steps_both_ways(world, cases):
    """With the weights' transposes kept and their shards cast by a compiled function, and as torchao does both."""

    def gradients(case):
        torch._dynamo.reset()
        trainer = build_trainer(case_config(case, world.size, {"model.n_layers": 1}), world)
        trainer.train_step(next(trainer.loader))
        layer, copies = trainer.model.parts[0].layers["0"].attention.wq, []
        trainer.backward(next(trainer.loader), lambda: copies.append(getattr(layer, "transposed", None)))
        trainer.loader.close()
        assert len(copies) == 2 and copies[0] is copies[1] and getattr(layer, "transposed", None) is None
        return copies[0] is not None, [shard.grad for shard in trainer.model.shards]

    ours = [gradients(case) for case in cases]
    with (
        mock.patch("titan.parallel.apply.transposes_once", lambda *_: False),
        mock.patch("titan.parallel.float8.cast_shard_with"),
    ):
        return ours, [gradients(case) for case in cases]


@pytest.mark.slow
def test_casting_and_transposing_once_a_step_changes_no_bit():
    cases = ["fsdp+float8gather+never+reduced+accumulation+bfloat16+traced", "tp+float8gather+accumulation+op"]
    for results in run_ranks(two_steps_both_ways, 2, cases):
        for (kept, ours), (also_kept, theirs) in zip(*results, strict=True):
            assert kept and not also_kept
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
