"""Every model that titan knows by name.

To add a family of decoders, add a row here, and one each in `workloads/hf/dialects.py` and `names.py`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from titan.spec.shapes import DecoderShape, RopeScaling, WordShape


class Family(NamedTuple):
    architecture: str  # its class in transformers
    flavors: dict[str, dict[str, DecoderShape]]  # by model.name, then by model.flavor


_qwen2 = partial(DecoderShape, rope_theta=1e6, norm_eps=1e-6, qkv_bias=True)
_qwen3 = partial(DecoderShape, rope_theta=1e6, norm_eps=1e-6, qk_norm=True, head_dim=128)
_qwen3_moe = partial(_qwen3, n_experts=128, n_active_experts=8, moe_aux_loss_weight=0.001)
_mixtral = partial(DecoderShape, rope_theta=1e6, n_experts=8, n_active_experts=2, moe_aux_loss_weight=0.02)

# By transformers' model_type. Columns: width, layers, heads, KV heads, feed-forward width, vocabulary.
FAMILIES = {
    "llama": Family(  # from Meta's model cards
        "LlamaForCausalLM",
        {
            "llama2": {
                "debugmodel": DecoderShape(256, 6, 8, 8, 768, 2048),
                "7B": DecoderShape(4096, 32, 32, 32, 11008, 32000),
                "13B": DecoderShape(5120, 40, 40, 40, 13824, 32000),
                "70B": DecoderShape(8192, 80, 64, 8, 28672, 32000),
            },
            "llama3": {
                "debugmodel": DecoderShape(256, 6, 8, 4, 768, 2048, 500_000.0, RopeScaling(8.0)),
                "1B": DecoderShape(2048, 16, 32, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
                "3B": DecoderShape(3072, 28, 24, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
                "8B": DecoderShape(4096, 32, 32, 8, 14336, 128256, 500_000.0, RopeScaling(8.0)),
                "70B": DecoderShape(8192, 80, 64, 8, 28672, 128256, 500_000.0, RopeScaling(8.0)),
                "405B": DecoderShape(16384, 126, 128, 8, 53248, 128256, 500_000.0, RopeScaling(8.0)),
            },
        },
    ),
    # The rest are from the config.json of each model.
    "qwen2": Family(
        "Qwen2ForCausalLM",
        {
            "qwen2": {
                "debugmodel": _qwen2(256, 6, 8, 4, 768, 2048),
                "0.5B": _qwen2(896, 24, 14, 2, 4864, 151936, tie_embeddings=True),
                "7B": _qwen2(3584, 28, 28, 4, 18944, 152064),
            }
        },
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {
            "qwen3": {
                "debugmodel": _qwen3(256, 6, 8, 4, 768, 2048, head_dim=64),
                "0.6B": _qwen3(1024, 28, 16, 8, 3072, 151936, tie_embeddings=True),
                "8B": _qwen3(4096, 36, 32, 8, 12288, 151936),
                "32B": _qwen3(5120, 64, 64, 8, 25600, 151936),
            }
        },
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {
            "qwen3": {
                "debugmodel_moe": _qwen3_moe(256, 4, 8, 4, 256, 2048, head_dim=64, n_experts=8, n_active_experts=2),
                "30B-A3B": _qwen3_moe(2048, 48, 32, 4, 768, 151936),
                "235B-A22B": _qwen3_moe(4096, 94, 64, 4, 1536, 151936),
            }
        },
    ),
    "mistral": Family(
        "MistralForCausalLM",
        {
            "mistral": {
                "debugmodel": DecoderShape(256, 6, 8, 4, 768, 2048, sliding_window=128),
                "7B-v0.1": DecoderShape(4096, 32, 32, 8, 14336, 32000, sliding_window=4096),
                "7B-v0.3": DecoderShape(4096, 32, 32, 8, 14336, 32768, 1e6),
            }
        },
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {
            "mixtral": {
                "debugmodel": _mixtral(256, 4, 8, 4, 384, 2048),
                "8x7B": _mixtral(4096, 32, 32, 8, 14336, 32000),
            }
        },
    ),
}
FLAVORS = {
    name: {
        flavor: replace(shape, family=key)
        for key, family in FAMILIES.items()
        for flavor, shape in family.flavors.get(name, {}).items()
    }
    for named in FAMILIES.values()
    for name in named.flavors
}
DEFAULT_NAME = "llama3"
OLDER_NAMES = {"llama": "llama2"}  # in torchtitan's job files

WORD_SHAPES = {
    "word_transformer": WordShape("word_transformer", n_heads=2, ffn_dim=200),
    "word_lstm": WordShape("word_lstm"),
}
