"""What inductor fuses under asynchronous TP, against the record and the planner.

On a CPU, inductor's real passes rewrite the graphs, which then run without generated kernels. A fused operator runs as
PyTorch's own unfused form of it.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.distributed import _symmetric_memory

from tests.parallel.layouts import case_config
from tests.plan.cases import job_of, settings
from tests.ranks import run_ranks
from titan.plan.choices import ASYNC
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.job import describe_job
from titan.plan.predict import predict
from titan.plan.tp_collectives import block_collectives
from titan.runtime.world import join_world
from titan.spec.errors import TitanError
from titan.spec.load import with_overrides
from titan.spec.model import flavor_shape
from titan.train.build import build_trainer
from titan.train.recorder import Recorder
from titan.verify.judge import relative_error
from titan.verify.trace import trace_trainer

pytestmark = pytest.mark.slow

FLOAT8 = {"model.converters": "float8", "training.mixed_precision_param": "bfloat16"}
PREFIX = "quantize.linear.float8"
# The case, further settings, and how many of a block's collectives are fused, of how many.
CASES = {
    "plain": ("tp+blas+wide", {}, (8, 8)),
    "pointwise": ("tp+blas+pointwise", {}, (8, 10)),
    "op": ("tp+blas+op", {}, (9, 10)),
    "full": ("tp+blas+full", {}, (11, 11)),
    "lora": ("tp+blas+wide", {"lora.rank": 4}, (4, 8)),
    "tensorwise": ("tp", FLOAT8, (6, 8)),
    "rowwise": ("tp", FLOAT8 | {f"{PREFIX}.recipe_name": "rowwise"}, (2, 8)),
    "filtered": ("tp", FLOAT8 | {f"{PREFIX}.filter_fqns": "wk,wv,wo"}, (6, 8)),
}
if torch.__version__ < "2.13":
    del CASES["rowwise"]  # it has no such matmul on a CPU
FUSED = ("all_gather_matmul", "all_gather_scaled_matmul", "matmul_reduce_scatter", "scaled_matmul_reduce_scatter")


def config_of(name, fused=True):
    case, more, _ = CASES[name]
    compiled = {
        "compile.enable": fused,
        "compile.components": "model",
        ASYNC: fused,
    }
    return with_overrides(case_config(case, 2), more | compiled | {"training.dataset": "synthetic"})


def passes_alone(graph, inputs, **_):
    compile_fx.view_to_reshape(graph)
    with compile_fx.V.set_fake_mode(compile_fx.fake_tensor_prop(graph, inputs)):
        compile_fx._recursive_post_grad_passes(graph)
    return make_boxed_func(graph)


@contextmanager
def fusing_on_cpu(nccl=True):
    real = compile_fx.compile_fx
    with (
        torch.library._scoped_library("symm_mem", "IMPL") as kernels,
        mock.patch.object(compile_fx, "compile_fx", lambda *a, **k: real(*a, **{"inner_compile": passes_alone} | k)),
        mock.patch("torch.distributed.is_nccl_available", lambda: nccl),  # without it, the pass does nothing
        _symmetric_memory._test_mode(),
    ):
        for name in FUSED:
            kernels.impl(f"fused_{name}", getattr(_symmetric_memory, f"_fused_{name}_fallback"), "CPU")
        yield
    torch._dynamo.reset()


def after_a_pass(world, config):
    torch._dynamo.reset()
    trainer = build_trainer(config, world)
    trainer.backward(next(trainer.loader))
    trainer.loader.close()
    return trainer


@pytest.fixture
def one_of_two():
    """Gloo could not gather in float8."""
    world = join_world("cpu", 60, simulated_size=2)
    yield world
    world.close()


@pytest.mark.parametrize("name", CASES)
def test_the_record_and_the_planner_count_what_inductor_fuses(one_of_two, tmp_path, name):
    config, expected = with_overrides(config_of(name), {"job.dump_folder": str(tmp_path)}), CASES[name][2]
    recorder = Recorder(config, one_of_two, [])
    with fusing_on_cpu():
        recorder.describe(after_a_pass(one_of_two, config))
    recorder.write({"step": 1}, {}, 0.0)
    assert recorder.record.applied["async_tp"] == {"fused": expected[0], "collectives": expected[1]}
    job = describe_job(config, flavor_shape(config.model), 2, gpu=True)
    planned = [
        one.fused for part in block_collectives(job.blocks[0], config.activation_checkpoint.pattern[0]) for one in part
    ]
    assert (sum(planned), len(planned)) == expected


def test_a_run_in_which_nothing_is_fused_stops(one_of_two):
    with fusing_on_cpu(nccl=False), pytest.raises(TitanError, match="fused none of a block's 8 collectives"):
        after_a_pass(one_of_two, config_of("plain"))


def largest_error(world):
    with fusing_on_cpu():
        fused, eager = (after_a_pass(world, config_of("op", fused)).model.shards for fused in (True, False))
    return max(relative_error(one.grad, other.grad) for one, other in zip(fused, eager, strict=True))


def test_fused_graphs_give_the_gradients_of_eager_mode():
    assert max(run_ranks(largest_error, 2)) < 1e-5


def largest_error_of_adapters(world):
    def gradients(fused):
        torch._dynamo.reset()
        config = with_overrides(config_of("plain", fused), {"lora.rank": 4, "training.steps": 1})
        return trace_trainer(build_trainer(config, world)).gradients

    with fusing_on_cpu():
        fused, eager = gradients(True), gradients(False)
    return max(relative_error(fused[name], eager[name]) for name in eager)


@pytest.mark.thorough
def test_fused_graphs_give_adapters_the_gradients_of_eager_mode():
    assert max(run_ranks(largest_error_of_adapters, 2)) < 1e-5


def test_the_planner_hides_only_what_is_fused():
    h100 = describe_cluster("h100", ManualSpecs())

    def hidden(**float8):
        case = settings(tp=8) | {f"{PREFIX}.{key}": value for key, value in float8.items()} | (FLOAT8 if float8 else {})
        plain, fused = (predict(job_of("llama_8b", 8, case | {ASYNC: on}), h100).seconds for on in (False, True))
        return 1 - fused.tensor_parallel / plain.tensor_parallel

    assert 0 < hidden(recipe_name="rowwise") < 2 / 8 / 2 < hidden(recipe_name="tensorwise") < hidden() < 1 / 2
