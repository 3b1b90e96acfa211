"""The flavors' parameter counts and YaRN's frequencies, against figures worked out from the models' configs."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from titan.models.decoder import Decoder
from titan.models.rope import frequencies, rope_table
from titan.spec.families import FLAVORS
from titan.workloads.hf.config import hf_config
from titan.workloads.hf.rope import read_scaling

COUNTS = {
    ("qwen2", "0.5B"): (494_032_768, 494_032_768),
    ("qwen2", "7B"): (7_615_616_512, 7_615_616_512),
    ("qwen3", "0.6B"): (596_049_920, 596_049_920),
    ("qwen3", "8B"): (8_190_735_360, 8_190_735_360),
    ("qwen3", "32B"): (32_762_123_264, 32_762_123_264),
    ("qwen3", "30B-A3B"): (30_532_122_624, 3_353_032_704),
    ("qwen3", "235B-A22B"): (235_093_634_560, 22_190_763_520),
    ("mistral", "7B-v0.1"): (7_241_732_096, 7_241_732_096),
    ("mistral", "7B-v0.3"): (7_248_023_552, 7_248_023_552),
    ("mixtral", "8x7B"): (46_702_792_704, 12_879_925_248),
}


@pytest.mark.parametrize(("name", "flavor"), COUNTS)
def test_a_flavor_has_the_published_models_parameters(name, flavor):
    shape = FLAVORS[name][flavor]
    assert (shape.parameters, shape.active_parameters) == COUNTS[name, flavor]


@pytest.mark.parametrize(
    ("name", "flavor"),
    [(name, flavor) for name in ("qwen2", "qwen3", "mistral", "mixtral") for flavor in FLAVORS[name]],
)
def test_both_modules_have_the_counted_parameters(name, flavor):
    shape = FLAVORS[name][flavor]
    with torch.device("meta"):
        ours, theirs = Decoder(shape), AutoModelForCausalLM.from_config(AutoConfig.for_model(**hf_config(shape, 4096)))
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters() == shape.parameters
    idle = sum(weight[shape.n_active_experts :].numel() for weight in theirs.parameters() if weight.ndim == 3)
    assert theirs.num_parameters() - idle == shape.active_parameters


def test_qwens_yarn_keeps_24_pairs_and_stretches_those_from_the_40th():
    plain = FLAVORS["qwen3"]["8B"]
    shape = replace(plain, rope_scaling=read_scaling({"rope_type": "yarn", "factor": 4.0}, 32768))
    blend = [1 - 0.75 * (pair - 23) / 17 for pair in range(24, 40)]
    assert (frequencies(shape) / frequencies(plain)).tolist() == pytest.approx([1] * 24 + blend + [0.25] * 24)
    lengths = rope_table(shape, range(1000, 1003)).norm(dim=1)
    assert lengths.flatten().tolist() == pytest.approx([1.13863] * 3 * 128, abs=1e-5)
