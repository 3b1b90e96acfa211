"""What transformers calls the decoder's weights: a table for each family, with {n} for a layer's number."""

from titan.spec.shapes import DecoderShape

# Names in a tuple are those of each expert {e}, whose tensors lie in our parameter one below the other.
Names = dict[str, str | tuple[str, ...]]

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
_ROUTER = "layers.{n}.feed_forward.router.weight"
_W13, _W2 = "layers.{n}.feed_forward.experts.w13", "layers.{n}.feed_forward.experts.w2"

_DENSE: Names = {
    EMBEDDING: "model.embed_tokens.weight",
    "layers.{n}.attention_norm.weight": "model.layers.{n}.input_layernorm.weight",
    "layers.{n}.attention.wq.weight": "model.layers.{n}.self_attn.q_proj.weight",
    "layers.{n}.attention.wk.weight": "model.layers.{n}.self_attn.k_proj.weight",
    "layers.{n}.attention.wv.weight": "model.layers.{n}.self_attn.v_proj.weight",
    "layers.{n}.attention.wo.weight": "model.layers.{n}.self_attn.o_proj.weight",
    "layers.{n}.attention.bq.bias": "model.layers.{n}.self_attn.q_proj.bias",
    "layers.{n}.attention.bk.bias": "model.layers.{n}.self_attn.k_proj.bias",
    "layers.{n}.attention.bv.bias": "model.layers.{n}.self_attn.v_proj.bias",
    "layers.{n}.attention.bo.bias": "model.layers.{n}.self_attn.o_proj.bias",
    "layers.{n}.attention.q_norm.weight": "model.layers.{n}.self_attn.q_norm.weight",
    "layers.{n}.attention.k_norm.weight": "model.layers.{n}.self_attn.k_norm.weight",
    "layers.{n}.ffn_norm.weight": "model.layers.{n}.post_attention_layernorm.weight",
    "layers.{n}.feed_forward.w1.weight": "model.layers.{n}.mlp.gate_proj.weight",
    "layers.{n}.feed_forward.w2.weight": "model.layers.{n}.mlp.down_proj.weight",
    "layers.{n}.feed_forward.w3.weight": "model.layers.{n}.mlp.up_proj.weight",
    "norm.weight": "model.norm.weight",
    HEAD: "lm_head.weight",
}
_QWEN_EXPERTS: Names = {
    _ROUTER: "model.layers.{n}.mlp.gate.weight",
    _W13: ("model.layers.{n}.mlp.experts.{e}.gate_proj.weight", "model.layers.{n}.mlp.experts.{e}.up_proj.weight"),
    _W2: ("model.layers.{n}.mlp.experts.{e}.down_proj.weight",),
}
_MIXTRAL_EXPERTS: Names = {
    _ROUTER: "model.layers.{n}.block_sparse_moe.gate.weight",
    _W13: (
        "model.layers.{n}.block_sparse_moe.experts.{e}.w1.weight",
        "model.layers.{n}.block_sparse_moe.experts.{e}.w3.weight",
    ),
    _W2: ("model.layers.{n}.block_sparse_moe.experts.{e}.w2.weight",),
}
# As transformers 5 holds the experts of every family: our rows in our order, as [experts, rows, columns].
_STACKED_EXPERTS: Names = {
    _ROUTER: "model.layers.{n}.mlp.gate.weight",
    _W13: "model.layers.{n}.mlp.experts.gate_up_proj",
    _W2: "model.layers.{n}.mlp.experts.down_proj",
}

WEIGHT_NAMES = {
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "qwen3_moe": _DENSE | _QWEN_EXPERTS,
    "mistral": _DENSE,
    "mixtral": _DENSE | _MIXTRAL_EXPERTS,
}


def hf_names(shape: DecoderShape, stacked: bool = False) -> dict[str, list[str]]:
    """For each of our parameters, their tensors that make it up, from its first row to its last."""
    table = WEIGHT_NAMES[shape.family] | (_STACKED_EXPERTS if stacked else {})
    table = {ours: theirs for ours, theirs in table.items() if _has(shape, ours)}
    return {
        ours.format(n=n): [theirs.format(n=n)]
        if isinstance(theirs, str)
        else [name.format(n=n, e=e) for e in range(shape.n_experts) for name in theirs]
        for n in range(shape.n_layers)
        for ours, theirs in table.items()
    }


def is_of_experts(ours: str) -> bool:
    return ".feed_forward.experts." in ours


def _has(shape: DecoderShape, ours: str) -> bool:
    optional = {
        (HEAD,): not shape.tie_embeddings,
        ("bq.bias", "bk.bias", "bv.bias"): shape.qkv_bias,
        ("bo.bias",): shape.attention_output_bias,
        ("q_norm.weight", "k_norm.weight"): shape.qk_norm,
        ("w1.weight", "w2.weight", "w3.weight"): not shape.n_experts,
        (_ROUTER, _W13, _W2): shape.n_experts > 0,
    }
    return all(present for endings, present in optional.items() if ours.endswith(endings))
