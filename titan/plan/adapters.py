"""Models what LoRA's adapters add to a block: saved tensors, temporaries, memory traffic and operator calls.

An adapter computes `(dropout(x) @ A.T * scale) @ B.T`, and adds that to the frozen matrix's product. Without LoRA,
every figure here is zero.
"""

from collections.abc import Iterable

from titan.plan.sizes import ROUTED_EXPERTS, BlockSizes

# In eager mode, the hash behind a dropout mask works on int64 tensors. These are bytes for each element of the input.
_HASH_LIVE_BYTES, _HASH_TRAFFIC_BYTES = 24, 200


def saved(sizes: BlockSizes, projections: Iterable[str]) -> int:
    """Returns the bytes that these projections' adapters save, besides an input that they share."""
    total = 0
    for name in filter(sizes.adapter_rank, projections):
        total += sizes.tokens_of(name) * sizes.adapter_rank(name) * sizes.dtype_bytes
        if sizes.adapter_dropout and not sizes.compiled:  # its own copy of the input, and a mask of one byte an element
            total += sizes.input_bytes(name) + sizes.input_bytes(name) // sizes.dtype_bytes
    return total


def forward_temporaries(sizes: BlockSizes, projection: str) -> int:
    """Returns the most bytes that a projection's adapter holds in the forward pass, besides the projection's output."""
    if not sizes.adapter_rank(projection):
        return 0
    if sizes.compiled:
        return sizes.output_bytes(projection)
    hashing = _HASH_LIVE_BYTES * sizes.input_bytes(projection) // sizes.dtype_bytes if sizes.adapter_dropout else 0
    # The mask is hashed before the output exists, and before anything is saved.
    return max(
        2 * sizes.output_bytes(projection), hashing - sizes.output_bytes(projection) - saved(sizes, [projection])
    )


def recomputed_terms(sizes: BlockSizes, projections: Iterable[str]) -> int:
    """Returns the bytes of the adapters' products that a compiled backward pass holds after it has recomputed them.

    It never stores their sums with the frozen products, since each kernel that needs one reads both terms.
    """
    return sum(map(sizes.output_bytes, filter(sizes.adapter_rank, projections))) if sizes.compiled else 0


def input_gradient(sizes: BlockSizes, projection: str) -> int:
    """Returns the bytes of the adapter's own gradient for the projection's input, before the two are added."""
    return sizes.input_bytes(projection) if sizes.adapter_rank(projection) else 0


def traffic(sizes: BlockSizes) -> tuple[float, float]:
    """Returns the bytes that the adapters read and write outside their matmuls, forward and backward."""
    # A compiled kernel that reads a sum anyway reads one more term. In eager mode, the sum is a kernel of its own.
    passes = 1 if sizes.compiled else 3
    inputs = sum(map(sizes.input_bytes, sizes.adapted_projections))
    forward, backward = passes * sum(map(sizes.output_bytes, sizes.adapted_projections)), passes * inputs
    if sizes.adapter_dropout:
        masks = inputs // sizes.dtype_bytes
        forward += inputs if sizes.compiled else 4 * inputs + _HASH_TRAFFIC_BYTES * masks
        backward += 2 * inputs if sizes.compiled else 4 * inputs + masks
    for name in filter(sizes.adapter_rank, ROUTED_EXPERTS):  # these are never compiled
        outputs, inputs = (3 * sizes.routed_tokens * width * sizes.dtype_bytes for width in sizes.expert_matrices[name])
        forward, backward = forward + outputs, backward + inputs
    return forward, backward


def operators(sizes: BlockSizes) -> int:
    """Returns the operator calls that the adapters add to each pass."""
    each = 2 if sizes.compiled else 4
    if sizes.adapter_dropout:
        each += 1 if sizes.compiled else 20
    calls = each * len(sizes.adapted_projections)
    for _ in filter(sizes.adapter_rank, ROUTED_EXPERTS):
        calls += 4 * (sizes.expert_chunks if sizes.gpu else sizes.local_experts)  # a CPU runs one expert at a time
    return calls
