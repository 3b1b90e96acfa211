import json
from unittest.mock import patch

import pytest

from tests.parallel.layouts import PARTS
from tests.ranks import on_device_of, run_cases
from tests.tiny import run_python, tiny_config
from titan.report.verification import verification_lines
from titan.spec.check import check_job
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.train.trainer import Trainer
from titan.verify.judge import scale_down, verify

BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
WEIGHTS = BFLOAT16 | {"training.dtype": "bfloat16"}
FLOAT8 = {"model.converters": "float8", "quantize.linear.float8.emulate": True}
GATHER = {
    "quantize.linear.float8.enable_fsdp_float8_all_gather": True,
    "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": True,
}
NORM = "layers.1.ffn_norm.weight"


def verify_with(world, overrides, fault=None):
    backward, update = Trainer.backward, Trainer.update

    def faulty_backward(self, batch):
        loss = backward(self, batch)
        for shard in self.model.shards:
            shard.grad.mul_(2 if fault == "doubled" else 0 if fault == "zeroed" and "embed" in shard.name else 1)
        return loss

    def faulty_update(self):
        spared = [
            (shard.grad, shard.grad.clone())
            for shard in self.model.shards
            if fault == "unclipped" and shard.name == NORM
        ]
        result = update(self)
        for grad, before in spared:
            grad.copy_(before)
        return result

    config = tiny_config(on_device_of(world), overrides)
    with patch.multiple(Trainer, backward=faulty_backward, update=faulty_update):
        return verify(config, flavor_shape(config.model), world)


FAULTS = {
    "zeroed-tp": (PARTS["tp"], "zeroed", "gradient", "tok_embeddings.weight"),
    "doubled": ({}, "doubled", "gradient", "tok_embeddings.weight"),
    "doubled-bfloat16-weights": (WEIGHTS, "doubled", "gradient", "tok_embeddings.weight"),
    "unclipped-tp": (PARTS["tp"], "unclipped", "clipped gradient", NORM),
    "unclipped-float8": (BFLOAT16 | FLOAT8, "unclipped", "clipped gradient", NORM),
}
REDUCED = {
    "bfloat16-tp": BFLOAT16 | PARTS["tp"] | PARTS["chunked"],
    "bfloat16-pp": BFLOAT16 | PARTS["pp"] | PARTS["tied"] | {"training.global_batch_size": 4},
    "bfloat16-reduction": {"training.mixed_precision_reduce": "bfloat16"},
    "bfloat16-weights-fsdp": WEIGHTS | PARTS["chunked"] | {"training.global_batch_size": 8},
    "bfloat16-weights-kept": WEIGHTS | PARTS["never"] | PARTS["muon"] | {"training.global_batch_size": 8},
    "bfloat16-weights-ddp": WEIGHTS | PARTS["ddp"] | {"optimizer.state_dtype": "float32"},
    "bfloat16-weights-tp": WEIGHTS | PARTS["tp"] | PARTS["chunked"],
    "bfloat16-weights-pp": WEIGHTS | PARTS["pp"] | PARTS["tied"] | {"training.global_batch_size": 4},
    "float8-gather": FLOAT8 | GATHER | BFLOAT16,
    "float8-rowwise-tp": FLOAT8 | PARTS["tp"] | PARTS["op"] | {"quantize.linear.float8.recipe_name": "rowwise"},
}
THOROUGH = {"bfloat16-tp", "bfloat16-pp", "bfloat16-weights-fsdp"}  # the other cases have these layouts and types


def verify_cases(world, cases):
    return {case: verify_with(world, *(FAULTS[case][:2] if case in FAULTS else [REDUCED[case]])) for case in cases}


@pytest.fixture(scope="module")
def results(request):
    """The selected cases share their ranks."""
    items = [item for item in request.session.items if item.module is request.module and "case" in item.fixturenames]
    return run_cases(verify_cases, 2, [item.callspec.params["case"] for item in items], gpus=True)[0]


@pytest.mark.slow
@pytest.mark.multi_gpu
@pytest.mark.parametrize("case", FAULTS)
def test_a_planted_fault_fails_with_its_parameter_named(results, case):
    what, name = FAULTS[case][2:]
    assert not results[case]["passed"]
    assert verification_lines(results[case])[-1].startswith(f"FAILED: the {what} of {name} is off")


@pytest.mark.slow
@pytest.mark.multi_gpu
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.thorough] if case in THOROUGH else []) for case in REDUCED]
)
def test_reduced_precision_passes_though_it_misses_float32s_limits(results, case):
    result = results[case]
    assert result["passed"] and result["repeatable"], result["first_off"]
    assert max(check["error"] for check in result["checks"]) > 1e-4


@pytest.mark.parametrize(
    ("preset", "ranks"), [("llama_1b", 1), ("llama_405b", 512), ("llama_8b_128k", 8), ("llama2_13b", 8)]
)
def test_a_preset_scales_down_to_a_small_job_in_the_same_layout(preset, ranks):
    config = load_config(preset)
    small, shape = scale_down(config, flavor_shape(config.model), ranks)
    assert check_job(small, ranks, shape).describe() == check_job(config, ranks).describe()
    assert shape.parameters < 150e6
    assert (small.compile, small.activation_checkpoint) == (config.compile, config.activation_checkpoint)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_command_verifies_the_8b_preset_on_two_ranks():
    done = run_python(
        "-m",
        "titan",
        "verify",
        "--config=llama_8b",
        "--nproc=2",
        "--json",
        "--compile.enable=false",
        "--job.device=cpu",
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["passed"] and result["scaled_down"] and result["layout"] == "FSDP 2"
