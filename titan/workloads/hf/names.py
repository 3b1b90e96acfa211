"""What transformers calls the decoder's weights: a table for each family, with {n} for a layer's number."""

from titan.spec.shapes import DecoderShape

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"

WEIGHT_NAMES = {
    "llama": {
        EMBEDDING: "model.embed_tokens.weight",
        "layers.{n}.attention_norm.weight": "model.layers.{n}.input_layernorm.weight",
        "layers.{n}.attention.wq.weight": "model.layers.{n}.self_attn.q_proj.weight",
        "layers.{n}.attention.wk.weight": "model.layers.{n}.self_attn.k_proj.weight",
        "layers.{n}.attention.wv.weight": "model.layers.{n}.self_attn.v_proj.weight",
        "layers.{n}.attention.wo.weight": "model.layers.{n}.self_attn.o_proj.weight",
        "layers.{n}.ffn_norm.weight": "model.layers.{n}.post_attention_layernorm.weight",
        "layers.{n}.feed_forward.w1.weight": "model.layers.{n}.mlp.gate_proj.weight",
        "layers.{n}.feed_forward.w2.weight": "model.layers.{n}.mlp.down_proj.weight",
        "layers.{n}.feed_forward.w3.weight": "model.layers.{n}.mlp.up_proj.weight",
        "norm.weight": "model.norm.weight",
        HEAD: "lm_head.weight",
    },
}


def hf_names(shape: DecoderShape) -> dict[str, str]:
    """Their name for each of our parameters."""
    table = {
        ours: theirs for ours, theirs in WEIGHT_NAMES[shape.family].items() if ours != HEAD or not shape.tie_embeddings
    }
    return {ours.format(n=n): theirs.format(n=n) for n in range(shape.n_layers) for ours, theirs in table.items()}
