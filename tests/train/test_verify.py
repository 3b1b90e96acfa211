import json

import pytest

from tests.parallel.layouts import PARTS
from tests.ranks import on_device_of, run_ranks
from tests.tiny import run_python, tiny_config
from titan.cli.verify import _lines
from titan.spec.check import check_job
from titan.spec.load import load_config
from titan.spec.shapes import flavor_shape
from titan.train.trainer import Trainer
from titan.train.verify import scale_down, verify

BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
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

    Trainer.backward, Trainer.update = faulty_backward, faulty_update
    config = tiny_config(on_device_of(world), overrides)
    return verify(config, flavor_shape(config.model), world)


@pytest.mark.multi_gpu
@pytest.mark.parametrize(
    ("overrides", "fault", "what", "name"),
    [
        (PARTS["tp"], "zeroed", "gradient", "tok_embeddings.weight"),
        ({}, "doubled", "gradient", "tok_embeddings.weight"),
        (PARTS["tp"], "unclipped", "clipped gradient", NORM),
        (BFLOAT16 | FLOAT8, "unclipped", "clipped gradient", NORM),
    ],
)
def test_a_planted_fault_fails_with_its_parameter_named(overrides, fault, what, name):
    result = run_ranks(verify_with, 2, overrides, fault, gpus=True)[0]
    assert not result["passed"]
    assert _lines(result)[-1].startswith(f"FAILED: the {what} of {name} is off")


@pytest.mark.multi_gpu
@pytest.mark.parametrize(
    "overrides",
    [
        BFLOAT16 | PARTS["tp"] | PARTS["chunked"],
        BFLOAT16 | PARTS["pp"] | PARTS["tied"] | {"training.global_batch_size": 4},
        {"training.mixed_precision_reduce": "bfloat16"},
        FLOAT8 | GATHER | BFLOAT16,
        FLOAT8 | PARTS["tp"] | PARTS["op"] | {"quantize.linear.float8.recipe_name": "rowwise"},
    ],
    ids=["bfloat16-tp", "bfloat16-pp", "bfloat16-reduction", "float8-gather", "float8-rowwise-tp"],
)
def test_reduced_precision_passes_though_it_misses_float32s_limits(overrides):
    result = run_ranks(verify_with, 2, overrides, gpus=True)[0]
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
