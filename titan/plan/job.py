"""Describes a job in the planner's terms: its tensor sizes, its pipeline, and how FSDP treats the weights.

The memory and time models read only this description. They model one block of each kind, and multiply it by the
number of such layers.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from titan.plan.sizes import (
    DENSE,
    SHARED_EXPERTS,
    BlockSizes,
    LossSizes,
    MicroBatchSizes,
    ceil_div,
    projection_groups_of,
    projection_shapes,
)
from titan.spec.check import check_job, fsdp_tuning_keys
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.exchange import ProjectionPlan, plan_projections
from titan.spec.families import FLAVORS
from titan.spec.float8 import in_float8, transposes_once
from titan.spec.layers import LayerSpec
from titan.spec.layout import Layout, keeps_gradients, keeps_weights, needs_fsdp
from titan.spec.lora import Lora, resolve_lora
from titan.spec.pipeline import Stage, microbatch_count, schedule_name, split_stages
from titan.spec.shapes import DecoderShape

BYTES = {"bfloat16": 2, "float32": 4, "float64": 8}

_resolve_lora = cache(resolve_lora)  # a search describes thousands of jobs with the same adapters


@dataclass(frozen=True)
class PlannedJob:
    """A valid config on a given number of ranks, with the decisions that the trainer would make."""

    config: JobConfig
    shape: DecoderShape
    lora: Lora | None
    layout: Layout
    sizes: MicroBatchSizes
    blocks: tuple[BlockSizes, ...]  # one for each kind of layer
    layer_kinds: tuple[int, ...]  # each layer's index in `blocks`
    loss: LossSizes
    stages: list[Stage]
    schedule: str
    microbatches: int  # in one local batch
    fsdp: bool
    keeps_weights: bool  # FSDP does not reshard after the forward pass
    keeps_gradients: bool  # FSDP accumulates unsharded gradients, and reduces them once in a step
    experts_outside_fsdp: bool  # FSDP manages the rest of the model, but has nothing to do for the experts

    @property
    def has_float8(self) -> bool:
        return any(block.float8 for block in self.blocks)

    @property
    def kind(self) -> str:
        """Runs of one kind say little about the speed of another."""
        return ("MoE" if self.shape.n_experts else "dense") + (" with LoRA" if self.lora else "")

    @property
    def trained_parameters(self) -> int:
        return self.lora.parameters(self.shape) if self.lora else self.shape.parameters

    def flops_per_token(self, causal: bool) -> int:
        if self.lora:
            return self.lora.flops_per_token(self.shape, self.layout.seq_len, causal)
        return self.shape.flops_per_token(self.layout.seq_len, causal)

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
        """The bytes of one trained weight element, and of its reduced gradient. Frozen ones have the compute dtype."""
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
        in_float8 = self.has_float8 and self.config.quantize.linear.float8.enable_fsdp_float8_all_gather
        return 1 if in_float8 else self.sizes.dtype_bytes

    @property
    def casts_experts(self) -> bool:
        """Whether experts outside FSDP get a copy in the compute dtype. With `keeps_weights` it lives all step."""
        return self.experts_outside_fsdp and self.sizes.dtype_bytes != self.weight_bytes

    def count_blocks(self, *layers: range) -> list[tuple[BlockSizes, int]]:
        """Returns each kind of block among `layers`, and how many there are."""
        counts = _count_kinds(self.layer_kinds, layers)
        return [(self.blocks[kind], count) for kind, count in counts.items()]

    def count_layers(self, layers: range) -> list[tuple[BlockSizes, str, int]]:
        """Returns how many of `layers` have each kind of block and each kind of activation checkpointing."""
        settings = self.config.activation_checkpoint
        ac_kind, every = settings.pattern
        stop = layers.start if ac_kind == "none" else min(layers.stop, self.shape.n_layers - settings.skip_last_layers)
        checkpointed = _count_kinds(self.layer_kinds, (range(layers.start + (-layers.start - 1) % every, stop, every),))
        plain = _count_kinds(self.layer_kinds, (layers,))
        found = [(self.blocks[kind], ac_kind, count) for kind, count in checkpointed.items()]
        found += [(self.blocks[kind], "none", count - checkpointed[kind]) for kind, count in plain.items()]
        return [one for one in found if one[2]]

    @cached_property
    def pipeline_ranks(self) -> list[int]:
        """The pipeline ranks that may need the most memory or time: both ends, and one with each mix of layers."""
        pp, every = self.layout.pp, self.config.activation_checkpoint.pattern[1]
        first_with: dict[object, int] = {}
        for rank in range(1, pp - 1):
            ranges = [stage.layers for stage in self.stages[rank::pp]]
            mix = tuple((self.layer_kinds[layers.start : layers.stop], layers.start % every) for layers in ranges)
            first_with.setdefault(mix, rank)
        return sorted({0, pp - 1, *first_with.values()})


@cache
def _layer_kinds(shape: DecoderShape) -> tuple[int, ...]:
    return tuple(map(list(shape.layer_counts).index, shape.layers))


@lru_cache(maxsize=4096)
def _count_kinds(layer_kinds: tuple[int, ...], ranges: tuple[range, ...]) -> Counter[int]:
    return Counter(layer_kinds[layer] for layers in ranges for layer in layers)


def model_state_bytes(config: JobConfig, shape: DecoderShape, gpu: bool) -> int:
    """Returns the bytes of the weights, the gradients and the smallest optimizer state, which every layout holds."""
    moments = 1 if config.optimizer.name == "Muon" else 2
    per_trained_weight = 2 * BYTES[config.training.dtype] + moments * BYTES[config.optimizer.state_dtype]
    if lora := _resolve_lora(config.lora, shape):
        frozen = shape.parameters * BYTES[config.training.compute_dtype(gpu)]
        return frozen + lora.parameters(shape) * per_trained_weight
    return shape.parameters * per_trained_weight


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


def describe_job(config: JobConfig, shape: DecoderShape, ranks: int, gpu: bool) -> PlannedJob:
    """Describes `config` on `ranks` ranks. Raises `ConfigError` if the trainer would."""
    layout = check_job(config, ranks, shape, gpu)
    parallelism, training = config.parallelism, config.training
    dtype_bytes = BYTES[training.compute_dtype(gpu)]
    microbatches = microbatch_count(parallelism, layout) if layout.pp > 1 else 1
    is_moe, lora = shape.n_experts > 0, _resolve_lora(config.lora, shape)
    weights_stay = keeps_weights(parallelism, training, layout, is_moe)
    sizes = MicroBatchSizes(
        dim=shape.dim,
        sequences=layout.local_batch_size // microbatches,
        seq_len=layout.seq_len,
        tp=layout.tp,
        cp=layout.cp,
        ep=layout.ep,
        gpu=gpu,
        dtype_bytes=dtype_bytes,
        frozen=lora is not None,
    )
    mixed_precision = dtype_bytes != BYTES[training.dtype]
    fsdp = needs_fsdp(config, layout, mixed_precision, is_moe)
    return PlannedJob(
        config=config,
        shape=shape,
        lora=lora,
        layout=layout,
        sizes=sizes,
        blocks=tuple(_block_sizes(config, layer, lora, layout, sizes, weights_stay) for layer in shape.layer_counts),
        layer_kinds=_layer_kinds(shape),
        loss=_loss_sizes(config, sizes, shape.vocab_size),
        stages=split_stages(shape, parallelism, layout),
        schedule=schedule_name(parallelism) if layout.pp > 1 else "",
        microbatches=microbatches,
        fsdp=fsdp,
        keeps_weights=weights_stay,
        keeps_gradients=keeps_gradients(parallelism, training, layout, is_moe),
        experts_outside_fsdp=is_moe and fsdp and layout.expert_shards * layout.dp_replicate == 1,
    )


def _block_sizes(
    config: JobConfig, layer: LayerSpec, lora: Lora | None, layout: Layout, sizes: MicroBatchSizes, weights_stay: bool
) -> BlockSizes:
    float8 = config.quantize.linear.float8
    matrices = lora.matrices(layer) if lora else []
    return BlockSizes(
        **vars(sizes),
        layer=layer,
        attention_backend=config.training.attention_backend,
        masks_documents=config.masks_documents,
        compiled=config.compile.backend == "inductor" and config.compile.covers("model"),
        float8=_float8_projections(config, layer, layout.tp),
        native_float8=not float8.emulate,
        rowwise_float8=float8.recipe_name != "tensorwise",
        caches_transposes=transposes_once(config, layout, weights_stay),
        projection_plans=_projection_plans(config, layer, layout),
        async_tp=config.parallelism.enable_async_tensor_parallel,
        adapters=tuple((matrix.path.partition(".")[2], matrix.rank) for matrix in matrices if matrix.rank),
        adapter_dropout=lora is not None and lora.dropout > 0,
    )


def _loss_sizes(config: JobConfig, sizes: MicroBatchSizes, vocabulary: int) -> LossSizes:
    chunks = config.training.loss_chunks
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
        saves_logit_gradients=chunks > 0 and not sizes.frozen and tokens * sizes.dtype_bytes <= 4 * sizes.dim,
    )


def _module_path(projection: str) -> str:
    """Returns the end of a projection's name in the model, which is what `filter_fqns` is matched against."""
    return f".{'feed_forward' if projection in DENSE + SHARED_EXPERTS else 'attention'}.{projection}"


def _projection_plans(config: JobConfig, layer: LayerSpec, layout: Layout) -> tuple[ProjectionPlan, ...]:
    groups = projection_groups_of(layer)
    if layout.tp == 1:
        return (ProjectionPlan(),) * len(groups)
    shapes = projection_shapes(layer, layout.tp)
    return tuple(
        plan_projections(config, layout, {_module_path(name): shapes[name] for name in group}) for group in groups
    )


def _float8_projections(config: JobConfig, layer: LayerSpec, tp: int) -> frozenset[str]:
    """Returns the names of the projections that run in float8. A filter that names single layers is ignored."""
    if "float8" not in config.model.converters:
        return frozenset()
    chosen = set()
    for name, size in projection_shapes(layer, tp).items():
        if in_float8(_module_path(name), *size, config):
            if size[0] % 16 or size[1] % 16 or (name in DENSE and layer.ffn_dim % tp):
                raise ConfigError(
                    f"float8 needs sizes that are multiples of 16, and a rank's {name} is {list(size)}; "
                    "add it to quantize.linear.float8.filter_fqns or change the tensor-parallel degree"
                )
            chosen.add(name)
    return frozenset(chosen)
