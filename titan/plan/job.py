"""Describes a job in the planner's terms: the size of each tensor on one rank, and how FSDP treats the weights.

The memory and time models read only this description. They model one block and multiply it by the number of layers, so
all layers must be alike.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

from titan.spec.check import check_job, fsdp_tuning_keys
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.exchange import ProjectionPlan, expert_chunks, plan_projections
from titan.spec.families import FLAVORS
from titan.spec.float8 import in_float8, transposes_once
from titan.spec.layout import Layout, keeps_gradients, keeps_weights, needs_fsdp
from titan.spec.pipeline import Stage, microbatch_count, schedule_name, split_stages
from titan.spec.shapes import DecoderShape

BYTES = {"bfloat16": 2, "float32": 4}
# A block's projections as tensor parallelism groups them: column-parallel ones that share an input, and then the
# row-parallel one that follows. The first two groups are the attention, and the last two the feed-forward network.
_PROJECTION_GROUPS = (("wq", "wk", "wv"), ("wo",), ("w1", "w3"), ("w2",))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class MicroBatchSizes:
    """The sizes of one rank's share of one micro-batch. A layer's memory and time depend on nothing else in the job."""

    shape: DecoderShape
    sequences: int
    seq_len: int
    tp: int
    cp: int
    ep: int
    gpu: bool
    dtype_bytes: int  # of one element in the compute dtype
    compiled: bool  # inductor compiles the blocks
    float8: frozenset[str]  # the names of the projections that run in float8
    native_float8: bool  # float8 is not emulated
    rowwise_float8: bool
    caches_transposes: bool  # transposed float8 weights stay from a step's first micro-batch to its last
    projection_plans: tuple[ProjectionPlan, ...]  # one for each of `projection_groups`
    async_tp: bool

    @property
    def tokens(self) -> int:
        """The number of tokens that pass through this rank's matmuls."""
        return self.sequences * self.seq_len // self.cp

    @property
    def residual_bytes(self) -> int:
        """The size of this rank's shard of the residual stream, which sequence parallelism splits."""
        return self.tokens * self.shape.dim // self.tp * self.dtype_bytes

    @property
    def gathered_bytes(self) -> int:
        """The size of a column-parallel projection's input, after tensor parallelism has gathered it."""
        return self.residual_bytes * self.tp

    @property
    def query_bytes(self) -> int:
        return self.tokens * self.shape.attention_dim // self.tp * self.dtype_bytes

    @property
    def projected_key_bytes(self) -> int:
        """The size of the key projection's output. The values have the same size."""
        return self.query_bytes * self.shape.n_kv_heads // self.shape.n_heads

    @property
    def key_bytes(self) -> int:
        """The size of the keys that attention reads. Context parallelism repeats KV heads if there are too few."""
        return self.projected_key_bytes * self.cp // math.gcd(self.cp, self.shape.n_kv_heads // self.tp)

    @property
    def window(self) -> int:
        """The sliding window in tokens, or 0 if it masks nothing at this sequence length."""
        return self.shape.window_within(self.seq_len)

    @property
    def window_blocks(self) -> tuple[int, int]:
        """The number of blocks in which a CPU computes sliding-window attention, and the queries in each block."""
        block_size = max(self.window // 4, 32)
        if self.gpu or not self.window:
            return 0, block_size
        return ceil_div(self.seq_len - self.window, block_size), block_size

    @property
    def local_experts(self) -> int:
        return self.shape.n_experts // self.ep

    @property
    def routed_tokens(self) -> int:
        """The (token, expert) pairs that this rank's router makes. With balanced routing, its experts get as many."""
        return self.tokens // self.tp * self.shape.n_active_experts

    @property
    def routed_bytes(self) -> int:
        """The size of the routed tokens, which is what the experts take as input."""
        return self.routed_tokens * self.shape.dim * self.dtype_bytes

    @property
    def expert_chunks(self) -> int:
        """The number of chunks in which expert parallelism overlaps all-to-alls with the experts' matmuls."""
        return len(expert_chunks(self.local_experts)) if self.ep > 1 else 1

    @property
    def gate_bytes(self) -> int:
        """The size of the gate projection's output. The up projection's output has the same size."""
        if self.shape.n_experts:
            return self.routed_tokens * self.shape.ffn_dim * self.dtype_bytes
        return self.tokens * ceil_div(self.shape.ffn_dim, self.tp) * self.dtype_bytes

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return projection_shapes(self.shape, self.tp)

    @property
    def projection_groups(self) -> tuple[tuple[str, ...], ...]:
        return _projection_groups(self.shape)


def _projection_groups(shape: DecoderShape) -> tuple[tuple[str, ...], ...]:
    """Returns the groups that tensor parallelism splits. It does not split experts."""
    return _PROJECTION_GROUPS[:2] if shape.n_experts else _PROJECTION_GROUPS


@cache
def projection_shapes(shape: DecoderShape, tp: int) -> dict[str, tuple[int, int]]:
    """Returns [out, in] of each projection on one tensor-parallel rank, in forward order. MoE weights are left out."""
    dim, heads, kv, ffn = shape.dim, shape.attention_dim // tp, shape.kv_dim // tp, ceil_div(shape.ffn_dim, tp)
    attention = {"wq": (heads, dim), "wk": (kv, dim), "wv": (kv, dim), "wo": (dim, heads)}
    return attention if shape.n_experts else attention | {"w1": (ffn, dim), "w3": (ffn, dim), "w2": (dim, ffn)}


@dataclass(frozen=True)
class LossSizes:
    """The sizes of the output head and the loss on one rank."""

    chunks: int  # 0 is the plain loss
    compiled: bool
    tokens: int
    vocabulary: int  # this rank's rows of the head and of the embedding
    vocab_parallel: bool
    # The chunked loss saves the logits' gradients for the backward pass, in place of a float32 gradient of the head.
    saves_logit_gradients: bool


@dataclass(frozen=True)
class PlannedJob:
    """A valid config on a given number of ranks, with the decisions that the trainer would make."""

    config: JobConfig
    layout: Layout
    sizes: MicroBatchSizes
    loss: LossSizes
    stages: list[Stage]
    schedule: str
    microbatches: int  # in one local batch
    fsdp: bool
    keeps_weights: bool  # FSDP does not reshard after the forward pass
    keeps_gradients: bool  # FSDP accumulates unsharded gradients, and reduces them once in a step
    experts_outside_fsdp: bool  # FSDP manages the rest of the model, but has nothing to do for the experts

    @property
    def shape(self) -> DecoderShape:
        return self.sizes.shape

    @property
    def shards(self) -> int:
        """The number of ranks over which FSDP shards the dense weights."""
        return self.layout.dp_shard * self.layout.cp

    @property
    def reshards(self) -> bool:
        """Whether a layer's weights are freed after its forward pass, and gathered again for the backward pass."""
        return not self.keeps_weights

    @property
    def weight_bytes(self) -> int:
        """The bytes of one stored weight element, and of its reduced gradient."""
        return BYTES[self.config.training.dtype]

    @property
    def optimizer_upcasts(self) -> bool:
        """Whether the optimizer makes float32 copies, because the weights and its state differ in dtype."""
        optimizer = self.config.optimizer
        kernel_takes_both = self.sizes.gpu and optimizer.implementation == "fused" and self.weight_bytes == 4
        return optimizer.state_dtype != self.config.training.dtype and not kernel_takes_both

    @property
    def reduce_bytes(self) -> int:
        """The bytes of one gradient element while it is accumulated and reduced."""
        return BYTES[self.config.training.mixed_precision_reduce] if self.fsdp else self.weight_bytes

    @property
    def all_gather_bytes(self) -> int:
        """The bytes of one element of a block's gathered weights."""
        in_float8 = self.sizes.float8 and self.config.quantize.linear.float8.enable_fsdp_float8_all_gather
        return 1 if in_float8 else self.sizes.dtype_bytes

    @property
    def casts_experts(self) -> bool:
        """Whether experts outside FSDP get a copy in the compute dtype. With `keeps_weights` it lives all step."""
        return self.experts_outside_fsdp and self.sizes.dtype_bytes != self.weight_bytes

    def count_layers(self, layers: range) -> dict[str, int]:
        """Returns how many of `layers` use each kind of activation checkpointing."""
        settings = self.config.activation_checkpoint
        ac_kind, every = settings.pattern
        stop = max(layers.start, min(layers.stop, self.shape.n_layers - settings.skip_last_layers))
        checkpointed = 0 if ac_kind == "none" else stop // every - layers.start // every
        return {ac_kind: checkpointed} | {"none": len(layers) - checkpointed}

    @cached_property
    def pipeline_ranks(self) -> list[int]:
        """The pipeline ranks that may need the most memory or time: both ends, and one with each mix of layers."""
        pp, every = self.layout.pp, self.config.activation_checkpoint.pattern[1]
        first_with: dict[object, int] = {}
        for rank in range(1, pp - 1):
            mix = tuple((len(stage.layers), stage.layers.start % every) for stage in self.stages[rank::pp])
            first_with.setdefault(mix, rank)
        return sorted({0, pp - 1, *first_with.values()})


def check_plannable(config: JobConfig, pipelined: bool) -> None:
    """Raises `ConfigError` for a setting that the planner has no model of.

    `pipelined` says that the config's pipeline schedule will be used.
    """
    if config.model.name not in FLAVORS:
        raise ConfigError(
            f"the planner knows only the arithmetic of titan's decoders, not model.name={config.model.name!r}",
            remedy="measure that model with `titan train`",
        )
    zero_bubble = pipelined and schedule_name(config.parallelism) == "InterleavedZeroBubble"
    unmodeled = []  # each setting with its remedy
    if config.training.enable_cpu_offload:
        unmodeled.append(("training.enable_cpu_offload=true", "turn it off"))
    if config.training.attention_backend == "math":
        unmodeled.append(('training.attention_backend="math"', 'use "auto"'))
    if not config.activation_checkpoint.early_stop and not config.compile.covers("model"):
        unmodeled.append(("activation_checkpoint.early_stop=false", "turn it on"))
    if zero_bubble:
        unmodeled.append(("the InterleavedZeroBubble schedule", "use Interleaved1F1B"))
    unmodeled += [(key, "unset it") for key in fsdp_tuning_keys(config.parallelism)]
    if unmodeled:
        setting, remedy = unmodeled[0]
        raise ConfigError(
            f"the planner has no model of {setting}", remedy=f"{remedy}, or measure it with `titan bench`"
        )


def check_layers_alike(shape: DecoderShape) -> None:
    """Raises `ConfigError` if the layers differ, because the planner would predict all of them from one."""
    if len(shape.layer_counts) > 1:
        raise ConfigError(
            f"the planner assumes that all layers are alike, and this model has {len(shape.layer_counts)} kinds",
            remedy="measure it with `titan bench`",
        )


def describe_job(config: JobConfig, shape: DecoderShape, ranks: int, gpu: bool) -> PlannedJob:
    """Describes `config` on `ranks` ranks. Raises `ConfigError` if the trainer would, or if the layers differ."""
    check_layers_alike(shape)
    layout = check_job(config, ranks, shape, gpu)
    parallelism, training, float8 = config.parallelism, config.training, config.quantize.linear.float8
    dtype_bytes = BYTES[training.compute_dtype(gpu)]
    microbatches = microbatch_count(parallelism, layout) if layout.pp > 1 else 1
    is_moe = shape.n_experts > 0
    weights_stay = keeps_weights(parallelism, training, layout, is_moe)
    sizes = MicroBatchSizes(
        shape=shape,
        sequences=layout.local_batch_size // microbatches,
        seq_len=layout.seq_len,
        tp=layout.tp,
        cp=layout.cp,
        ep=layout.ep,
        gpu=gpu,
        dtype_bytes=dtype_bytes,
        compiled=config.compile.backend == "inductor" and config.compile.covers("model"),
        float8=_float8_projections(config, shape, layout.tp),
        native_float8=not float8.emulate,
        rowwise_float8=float8.recipe_name != "tensorwise",
        caches_transposes=transposes_once(config, layout, weights_stay),
        projection_plans=_projection_plans(config, shape, layout),
        async_tp=parallelism.enable_async_tensor_parallel,
    )
    mixed_precision = dtype_bytes != BYTES[training.dtype]
    fsdp = needs_fsdp(config, layout, mixed_precision, is_moe)
    return PlannedJob(
        config=config,
        layout=layout,
        sizes=sizes,
        loss=_loss_sizes(config, sizes),
        stages=split_stages(shape, parallelism, layout),
        schedule=schedule_name(parallelism) if layout.pp > 1 else "",
        microbatches=microbatches,
        fsdp=fsdp,
        keeps_weights=weights_stay,
        keeps_gradients=keeps_gradients(parallelism, training, layout, is_moe),
        experts_outside_fsdp=is_moe and fsdp and layout.expert_shards * layout.dp_replicate == 1,
    )


def _loss_sizes(config: JobConfig, sizes: MicroBatchSizes) -> LossSizes:
    chunks, vocabulary = config.training.loss_chunks, sizes.shape.vocab_size
    vocab_parallel = sizes.tp > 1 and not config.parallelism.disable_loss_parallel
    if vocab_parallel:
        chunks, tokens, vocabulary = max(chunks, 1), sizes.tokens, ceil_div(vocabulary, sizes.tp)
    else:
        tokens = sizes.tokens // sizes.tp
    return LossSizes(
        chunks=chunks,
        compiled=config.compile.backend == "inductor" and config.compile.covers("loss"),
        tokens=tokens,
        vocabulary=vocabulary,
        vocab_parallel=vocab_parallel,
        saves_logit_gradients=chunks > 0 and tokens * sizes.dtype_bytes <= 4 * sizes.shape.dim,
    )


def _module_path(projection: str) -> str:
    """Returns the end of a projection's name in the model, which is what `filter_fqns` is matched against."""
    return f".{'feed_forward' if projection[1].isdigit() else 'attention'}.{projection}"


def _projection_plans(config: JobConfig, shape: DecoderShape, layout: Layout) -> tuple[ProjectionPlan, ...]:
    groups = _projection_groups(shape)
    if layout.tp == 1:
        return (ProjectionPlan(),) * len(groups)
    shapes = projection_shapes(shape, layout.tp)
    return tuple(
        plan_projections(config, layout, {_module_path(name): shapes[name] for name in group}) for group in groups
    )


def _float8_projections(config: JobConfig, shape: DecoderShape, tp: int) -> frozenset[str]:
    """Returns the names of the projections that run in float8. A filter that names single layers is ignored."""
    if "float8" not in config.model.converters:
        return frozenset()
    chosen = set()
    for name, size in projection_shapes(shape, tp).items():
        if in_float8(_module_path(name), *size, config):
            if size[0] % 16 or size[1] % 16 or (name[1].isdigit() and shape.ffn_dim % tp):
                raise ConfigError(
                    f"float8 needs sizes that are multiples of 16, and a rank's {name} is {list(size)}; "
                    "add it to quantize.linear.float8.filter_fqns or change the tensor-parallel degree"
                )
            chosen.add(name)
    return frozenset(chosen)
