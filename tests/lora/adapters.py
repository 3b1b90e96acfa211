"""Tiny models of every family, with random adapters made and run by PEFT."""

import warnings

import peft
import torch

from tests.checkpoint.moe_models import tiny_model
from tests.checkpoint.reference import random_model, starting_from

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
USUAL = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# For each model: its variant in transformers, and the settings of its adapter. PEFT takes the usual names of the MLP to
# mean a MoE model's routed experts too.
MODELS = {
    "llama": ("llama-head_dim-bias", {"target_modules": "all-linear"}),
    "qwen2": ("qwen2", {"target_modules": r".*\.(q|v|down)_proj", "use_rslora": True}),
    "qwen3": ("qwen3", {"target_modules": USUAL}),
    "mistral": ("mistral", {"target_modules": ["o_proj", "up_proj"]}),
    "qwen3_moe": ("qwen3_moe", {"target_modules": USUAL}),
    "mixtral": ("mixtral", {"target_modules": ATTENTION, "target_parameters": EXPERTS[:1]}),
    "gpt_oss": ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
    "deepseek_v3": ("deepseek_v3", {"target_modules": [*LATENT, "gate_proj", "up_proj", "down_proj"]}),
    "deepseek_frozen_experts": (
        "deepseek_v3",
        {"target_modules": [*LATENT, "shared_experts.down_proj", "mlp.up_proj"]},
    ),
}
VOCABULARY = 264  # enough for the tokenizer of tests/chat


def base_model(name, **sizes):
    variant, sizes = MODELS[name][0], {"vocab_size": VOCABULARY} | sizes
    return tiny_model(variant, **sizes) if variant in ("gpt_oss", "deepseek_v3") else random_model(variant, **sizes)


def with_random_adapter(model, **settings):
    """Neither factor is zero, and the scale is not one."""
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    torch.manual_seed(1)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1)
    return adapted


def save_both(name, folder, **sizes):
    """Writes `folder`/base and `folder`/adapter, and returns PEFT's model."""
    model = base_model(name, **sizes)
    model.save_pretrained(folder / "base")
    adapted = with_random_adapter(model, **MODELS[name][1])
    adapted.save_pretrained(folder / "adapter")
    return adapted


def from_both(folder):
    return starting_from(folder / "base") | {"lora.initial_load_path": str(folder / "adapter")}
