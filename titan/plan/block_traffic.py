"""Counts what a block does besides matmuls and attention: the bytes that its other kernels move, and operator calls.

The whole numbers in the formulas count passes over a tensor, or calls, in the code of `titan/models`.
"""

from titan.plan import adapters
from titan.plan.sizes import BlockSizes


def block_traffic(sizes: BlockSizes) -> tuple[float, float]:
    """Returns the bytes that a block reads and writes outside matmuls and attention, forward and backward."""
    residual, gate = sizes.residual_bytes, sizes.gate_bytes + sizes.shared_gate_bytes
    each_pass = _float8_traffic(sizes)
    if sizes.layer.is_latent:
        each_pass += _latent_traffic(sizes)
    if sizes.cp > 1:  # each tensor is rearranged before and after its all-to-all
        each_pass += 4 * (sizes.query_bytes + sizes.key_bytes + sizes.value_bytes + sizes.attention_output_bytes)
    forward, backward = (
        each_pass + sum(parts)
        for parts in zip(
            _attention_option_traffic(sizes), _routing_traffic(sizes), adapters.traffic(sizes), strict=True
        )
    )
    for group, plan in zip(sizes.projection_groups, sizes.projection_plans, strict=True):
        concatenation = 2 * sizes.weight_bytes(*group)
        if plan.fused_forward:
            forward += concatenation
        if plan.fused_backward:
            backward += concatenation
        elif len(group) > 1:  # each projection has a gradient for the shared input, and these are added up
            backward += (len(group) if sizes.compiled else 3 * (len(group) - 1)) * sizes.gathered_bytes
    # The norms and residual additions, RoPE, and the activation.
    rotated = sizes.query_bytes + sizes.projected_key_bytes
    if sizes.layer.is_latent:  # only a part of each query is rotated, and one key
        heads = sizes.layer.n_heads // sizes.tp + 1
        rotated = sizes.tokens * heads * sizes.layer.rope_head_dim * sizes.dtype_bytes
    if sizes.compiled:
        return forward + 7 * residual + 2 * rotated + 3 * gate, backward + 20 * residual + 2 * rotated + 5 * gate
    rope = rotated / sizes.dtype_bytes * (48 if sizes.dtype_bytes == 2 else 36)  # it runs in float32
    norms_forward, norms_backward = (4, 10) if sizes.gpu else (14, 44)
    return (
        forward + rope + (6 + norms_forward) * residual + 5 * gate,
        backward + rope + (12 + norms_backward) * residual + 9 * gate,
    )


def _latent_traffic(sizes: BlockSizes) -> int:
    """Returns the bytes of one pass for the latents' norms, and for joining the parts of each head."""
    latents = sizes.own_tokens * (sizes.layer.q_lora_rank + sizes.layer.kv_lora_rank) * sizes.dtype_bytes
    keys_and_values = sizes.output_bytes("wkv_b") + sizes.key_bytes + sizes.value_bytes
    return 3 * latents + 2 * sizes.query_bytes + keys_and_values


def _float8_traffic(sizes: BlockSizes) -> int:
    """Returns the bytes of one pass for finding the float8 scales and for the casts."""
    tensors = sum(
        sizes.input_bytes(name) + sizes.output_bytes(name) + sizes.weight_bytes(name) for name in sizes.float8
    )
    elements = tensors // sizes.dtype_bytes
    return elements * (3 if sizes.compiled else 20) * (2 if sizes.rowwise_float8 else 1)


def _attention_option_traffic(sizes: BlockSizes) -> tuple[float, float]:
    """Returns the bytes for biases, QK norms, sinks and a CPU's sliding window, forward and backward."""
    queries_and_keys = sizes.query_bytes + sizes.projected_key_bytes
    biased = 0
    if sizes.layer.qkv_bias:
        biased += queries_and_keys + sizes.projected_key_bytes
    if sizes.layer.attention_output_bias:
        biased += sizes.residual_bytes
    forward, backward = 0 if sizes.compiled else 2 * biased, biased
    if sizes.layer.qk_norm:
        eager_passes = (2, 5) if sizes.gpu else (7, 22)
        forward_passes, backward_passes = (1, 3) if sizes.compiled else eager_passes
        forward += forward_passes * queries_and_keys
        backward += backward_passes * queries_and_keys
    if sizes.layer.attention_sinks:  # they scale the result, and their gradient reads it and its gradient
        sinks = (2 if sizes.compiled else 8) * sizes.attention_output_bytes
        forward, backward = forward + sinks, backward + sinks
    blocks, block_size = sizes.window_blocks
    per_block = block_size * sizes.query_bytes + (sizes.window + block_size) * sizes.key_bytes
    window = 4 * blocks * per_block / sizes.seq_len
    return forward + window, backward + 2 * window


def _routing_traffic(sizes: BlockSizes) -> tuple[float, float]:
    """Returns the bytes for routing, permuting and unpermuting the tokens, and the experts' options, in both passes."""
    if not sizes.local_experts:
        return 0, 0
    scores = 24 * sizes.tokens / sizes.tp * sizes.layer.n_experts
    each_pass = scores + (3 if sizes.compiled else 5) * sizes.routed_bytes
    scaling = 0 if sizes.compiled else sizes.gate_bytes  # by the router's scores
    forward, backward = each_pass + 2 * scaling, each_pass + 6 * scaling
    if sizes.layer.n_shared_experts:  # their result is added, and so are the gradients of their input
        forward, backward = forward + sizes.residual_bytes, backward + 6 * sizes.residual_bytes
    if sizes.layer.moe_bias:  # eager mode looks up and adds each row's bias, in both passes
        forward += 2 * sizes.residual_bytes + 8 * scaling
        backward += 2 * sizes.residual_bytes + 8 * scaling + 2 * sizes.gate_bytes
    if sizes.layer.swiglu_limit:
        forward, backward = forward + 11 * scaling, backward + 22 * scaling
    return forward, backward


def block_operators(sizes: BlockSizes) -> tuple[float, float]:
    """Returns the operator calls that the host makes for a block, forward and backward. A collective counts as ten."""
    extra = len(sizes.float8) * (4 if sizes.compiled else 40) + adapters.operators(sizes)
    if sizes.tp > 1:
        extra += 40
    if sizes.cp > 1:
        extra += 20
    if sizes.layer.qk_norm and not sizes.compiled:
        extra += 4
    if sizes.layer.qkv_bias and not sizes.compiled:
        extra += 3
    if sizes.layer.is_latent:
        extra += (6 if sizes.compiled else 20) + (20 if sizes.tp > 1 else 0)
    if sizes.layer.attention_sinks:
        extra += 2 if sizes.compiled else 10
    if sizes.layer.n_shared_experts:
        extra += 10
    if sizes.layer.moe_bias:
        extra += 4 + 3 * sizes.expert_chunks
    if sizes.window_blocks[0]:
        extra += 20
    if sizes.local_experts:
        extra += 20 if sizes.compiled else 50
        if sizes.ep > 1:  # each expert has two all-to-alls
            extra += 30 + 8 * sizes.expert_chunks + 8 * sizes.local_experts
        if not sizes.gpu:  # a CPU runs one expert at a time
            extra += 4 * sizes.local_experts
    return (25 + extra, 40 + extra) if sizes.compiled else (60 + extra, 100 + extra)
