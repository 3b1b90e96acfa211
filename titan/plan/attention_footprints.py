"""Models the memory of a block's attention, with the norm before it. All figures are bytes, as in `footprints.py`."""

from typing import NamedTuple

from titan.plan import adapters
from titan.plan.live_bytes import LiveBytes, norm_backward, norm_saved, projection_input_saved
from titan.plan.sizes import BlockSizes


class AttentionFootprint(NamedTuple):
    saved: int  # without activation checkpointing
    recomputed_late: int  # the part of that which a compiled dense block recomputes after its feed-forward network
    # The points of its backward pass. They include what is still saved, and the residual stream's gradient.
    backward: tuple[LiveBytes, ...]


def attention(sizes: BlockSizes) -> AttentionFootprint:
    return _latent(sizes) if sizes.layer.is_latent else _grouped_query(sizes)


def _grouped_query(sizes: BlockSizes) -> AttentionFootprint:
    residual, gathered, queries, keys = sizes.residual_bytes, sizes.gathered_bytes, sizes.query_bytes, sizes.key_bytes
    qkv = ("wq", "wk", "wv")
    up_to_qkv = norm_saved(sizes, sizes.compiled, residual) + projection_input_saved(sizes, *qkv)
    up_to_qkv += adapters.saved(sizes, qkv)
    qk_norms = qk_norm_backward = 0
    if sizes.layer.qk_norm:
        qk_norms = norm_saved(sizes, sizes.compiled, queries + sizes.projected_key_bytes)
        qk_norm_backward = norm_backward(sizes, sizes.compiled, queries)
    window = _window_saved(sizes)
    saved = up_to_qkv + qk_norms + _kernel_inputs(sizes) + _kernel_outputs(sizes) + _output_copy(sizes) + window
    rope = 0 if sizes.compiled else 12 * queries // sizes.dtype_bytes  # three float32 temporaries
    wo = sizes.gradient_bytes("wo")
    # The backward pass of: the kernel, RoPE, the QK norms and the QKV projections.
    backward = (
        LiveBytes(saved + residual + 2 * queries + 2 * keys + window, gradients=wo),
        LiveBytes(up_to_qkv + qk_norms + residual + queries + rope, gradients=wo),
        LiveBytes(up_to_qkv + residual + qk_norm_backward, gradients=wo),
        LiveBytes(up_to_qkv + 2 * residual + 2 * gathered, gradients=wo + sizes.gradient_bytes(*qkv)),
    )
    return AttentionFootprint(saved + adapters.saved(sizes, ["wo"]), qk_norms, backward)


def _latent(sizes: BlockSizes) -> AttentionFootprint:
    residual, layer = sizes.residual_bytes, sizes.layer
    latents = sizes.own_tokens * (layer.q_lora_rank + layer.kv_lora_rank) * sizes.dtype_bytes
    before_kernel = norm_saved(sizes, sizes.compiled, residual) + norm_saved(sizes, sizes.compiled, latents)
    if layer.q_lora_rank:
        groups = [("wkv_a", "wq_a"), ("wq_b",), ("wkv_b",)]
    elif sizes.tp > 1:
        groups = [("wkv_a",), ("wq",), ("wkv_b",)]
    else:
        groups = [("wkv_a", "wq"), ("wkv_b",)]
    before_kernel += sum(projection_input_saved(sizes, *group) + adapters.saved(sizes, group) for group in groups)
    inputs, outputs = _kernel_inputs(sizes), _kernel_outputs(sizes)
    saved = before_kernel + inputs + outputs + _output_copy(sizes) + _window_saved(sizes)
    wo, first = sizes.gradient_bytes("wo"), next(iter(sizes.projections))
    # The backward pass of: the kernel, the split of the heads, and the first projection.
    backward = (
        LiveBytes(saved - _output_copy(sizes) + residual + inputs + outputs + _window_saved(sizes), gradients=wo),
        LiveBytes(before_kernel + residual + inputs + sizes.output_bytes("wkv_b"), gradients=wo),
        LiveBytes(
            before_kernel + 2 * residual + sizes.query_bytes + sizes.input_bytes(first),
            gradients=sizes.gradient_bytes(*layer.attention_matrices),
        ),
    )
    return AttentionFootprint(saved + adapters.saved(sizes, ["wo"]), 0, backward)


def _kernel_inputs(sizes: BlockSizes) -> int:
    return sizes.query_bytes + sizes.key_bytes + (sizes.key_bytes if sizes.may_pad_values else sizes.value_bytes)


def _kernel_outputs(sizes: BlockSizes) -> int:
    """Returns the bytes of the kernel's result and of its log-sum-exp."""
    log_sum_exp = 4 * sizes.tokens * sizes.layer.n_heads // sizes.tp
    return (sizes.query_bytes if sizes.may_pad_values else sizes.attention_output_bytes) + log_sum_exp


def _output_copy(sizes: BlockSizes) -> int:
    """Returns the bytes of the output projection's input, if that is not the result that the kernel saves."""
    if not sizes.saves_input("wo"):
        return 0
    flex_with_sinks = sizes.layer.attention_sinks and sizes.gpu and sizes.attention_backend == "flex"
    return sizes.attention_output_bytes if sizes.cp > 1 or sizes.may_pad_values or flex_with_sinks else 0


def _window_saved(sizes: BlockSizes) -> int:
    """Returns the extra bytes that a CPU's sliding-window attention saves: each block's inputs, and a second output."""
    blocks, block_size = sizes.window_blocks
    if not blocks:
        return 0
    per_block = block_size * sizes.query_bytes + 2 * (sizes.window + block_size) * sizes.key_bytes
    return blocks * per_block // sizes.seq_len + sizes.query_bytes


def selectively_saved(sizes: BlockSizes, ac_kind: str) -> int:
    """Returns the bytes that selective activation checkpointing saves of a block's input and its attention."""
    dropped = sizes.dropped_by_op if ac_kind == "op" else []
    kept = [name for name in sizes.layer.attention_matrices if name not in dropped]
    saved = sizes.residual_bytes + _kernel_outputs(sizes)
    if sizes.cp > 1:  # the all-to-alls' outputs are saved
        saved += sizes.query_bytes + sizes.key_bytes + sizes.value_bytes + sizes.attention_output_bytes
    if sizes.cp > 1 and sizes.compiled:  # the compiler drops their inputs
        kept = [name for name in kept if name in ("wq_a", "wkv_a", "wo")]
    if sizes.tp > 1:  # the output of wo's reduce-scatter is saved
        saved += sizes.residual_bytes
    if sizes.tp > 1 and sizes.compiled:
        kept = [name for name in kept if name != "wo"]
    return saved + sum(map(sizes.output_bytes, kept))
