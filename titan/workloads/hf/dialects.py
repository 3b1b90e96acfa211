"""How each family's class in transformers reads a `config.json`: a row for each `model_type`."""

from typing import Any, NamedTuple


class Dialect(NamedTuple):
    defaults: dict[str, Any]  # every key that the class reads, with its value if absent
    built_in: tuple[str, ...] = ()  # features of a `DecoderShape` that the class always has, with no key
    relatives: tuple[str, ...] = ()  # the families to export as, if a job has changed the shape beyond this one
    heads_divide_width: bool = False  # the class requires it, whatever head_dim is
    forces_qwens_tokenizer: bool = False  # AutoTokenizer uses Qwen's class, whichever class the folder names


_ALL = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_LLAMA = _ALL | {
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "attention_bias": False,
    "mlp_bias": False,
}
_QWEN = _ALL | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN2 = _QWEN | {"num_key_value_heads": 32, "intermediate_size": 22016, "max_window_layers": 28, "layer_types": None}
_QWEN3 = _QWEN2 | {"head_dim": 128, "attention_bias": False}
_QWEN3_MOE = _QWEN | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "attention_bias": False,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
}
_MISTRAL_AI = _ALL | {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "max_position_embeddings": 131072,
}
_MISTRAL = _MISTRAL_AI | {"sliding_window": 4096, "layer_types": None}
_MIXTRAL = _MISTRAL_AI | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}

DIALECTS = {
    "llama": Dialect(_LLAMA, relatives=("mistral", "mixtral"), heads_divide_width=True),
    "qwen2": Dialect(_QWEN2, ("qkv_bias",), forces_qwens_tokenizer=True),
    "qwen3": Dialect(_QWEN3, ("qk_norm",), ("qwen3_moe",)),
    "qwen3_moe": Dialect(_QWEN3_MOE, ("qk_norm",), ("qwen3",)),
    "mistral": Dialect(_MISTRAL, relatives=("mixtral",)),
    "mixtral": Dialect(_MIXTRAL, relatives=("mistral",)),
}

# transformers 5 reads either key for both MoE families, and saves the second.
EXPERT_COUNTS = ("num_experts", "num_local_experts")

_ANOTHER = "start from another model"
_WITHOUT = "to train without it, set it to 0 in config.json"
# For each key: the only values other than null that the decoder supports, and the remedy for any other value.
FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "mlp_bias": ((False,), _ANOTHER),
    "attention_dropout": ((0,), _WITHOUT),
    "hidden_act": (("silu", "swish"), _ANOTHER),
    "is_causal": ((True,), _ANOTHER),
    "rope_type": (("default", "llama3", "linear", "yarn"), _ANOTHER),
    "partial_rotary_factor": ((1,), _ANOTHER),
    "per_layer_config": (({},), "start from a model whose layers are all alike"),
    "mlp_only_layers": (([],), "start from a model with experts in every layer"),
    "decoder_sparse_step": ((1,), "start from a model with experts in every layer"),
    "router_jitter_noise": ((0,), _WITHOUT),
}
