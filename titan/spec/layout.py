"""`Layout`: a job's parallel degrees and batch sizes, resolved against the world size."""

import math
from dataclasses import dataclass

from titan.spec.config import JobConfig, Parallelism, Training
from titan.spec.errors import ConfigError
from titan.spec.shapes import DecoderShape, divisors


@dataclass(frozen=True)
class Layout:
    pp: int
    dp_replicate: int
    dp_shard: int
    cp: int
    tp: int
    local_batch_size: int
    global_batch_size: int
    seq_len: int
    ep: int = 1  # its ranks are the same ones as those of FSDP, CP and TP

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def expert_shards(self) -> int:
        """The number of ranks over which FSDP shards each expert."""
        return self.dp_shard * self.cp * self.tp // self.ep

    @property
    def accumulation(self) -> int:
        """The gradient accumulation steps: how many local batches a rank runs in one optimizer step."""
        return self.global_batch_size // (self.dp * self.local_batch_size)

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.seq_len

    def describe(self) -> str:
        degrees = {"PP": self.pp, "DDP": self.dp_replicate, "FSDP": self.dp_shard, "CP": self.cp, "TP": self.tp}
        ranks = " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1) or "one rank"
        return f"{ranks} with EP {self.ep}" if self.ep > 1 else ranks


def _fixed_degrees(parallelism: Parallelism) -> dict[str, int]:
    degrees = {key: degree for key, degree in parallelism if key.endswith("_degree") and degree > 1}
    return {key: degree for key, degree in degrees.items() if key != "expert_parallel_degree"}


def least_world_size(parallelism: Parallelism) -> int:
    """Returns the fewest ranks that these degrees can run on."""
    fixed, ep = math.prod(_fixed_degrees(parallelism).values()), parallelism.expert_parallel_degree
    if parallelism.data_parallel_shard_degree != -1:
        return fixed
    return fixed * ep // math.gcd(ep, parallelism.context_parallel_degree * parallelism.tensor_parallel_degree)


def resolve_layout(config: JobConfig, world_size: int) -> Layout:
    parallelism, training = config.parallelism, config.training
    needed = math.prod(_fixed_degrees(parallelism).values())
    shard = parallelism.data_parallel_shard_degree
    if world_size % needed or (shard != -1 and world_size != needed):
        asked = " x ".join(f"parallelism.{key}={n}" for key, n in _fixed_degrees(parallelism).items())
        raise ConfigError(
            f"{asked or 'parallelism.data_parallel_shard_degree=1'} needs {'a multiple of ' if shard == -1 else ''}"
            f"{needed} rank{'s' if needed > 1 else ''}, but the job has {world_size}; change the degrees "
            "(data_parallel_shard_degree=-1 takes the ranks left over) or the number of ranks"
        )
    shard = world_size // needed if shard == -1 else shard
    dp = parallelism.data_parallel_replicate_degree * shard
    local_batch, asked_batch = training.local_batch_size, training.global_batch_size
    if training.limit_local_batch_to_ranks:  # with fewer ranks, each holds more weights and optimizer state
        local_batch = min(local_batch, world_size)
    if training.shrink_local_batch and asked_batch > 0 and asked_batch % dp == 0:
        local_batch = max(size for size in divisors(asked_batch // dp) if size <= local_batch)
    one_round = dp * local_batch
    global_batch = one_round * training.default_accumulation if asked_batch == -1 else asked_batch
    if global_batch % dp:  # no local batch would fit
        raise ConfigError(
            f"training.global_batch_size={global_batch} cannot be shared among {dp} data-parallel ranks; use a number "
            f"of them that divides {global_batch}, or a global batch that is a multiple of "
            f"{dp if training.shrink_local_batch else one_round}"
        )
    if global_batch % one_round:
        raise ConfigError(
            f"training.global_batch_size={global_batch} is not a multiple of training.local_batch_size="
            f"{training.local_batch_size} x {dp} data-parallel ranks; use a multiple of {one_round}, "
            "or change the local batch size"
        )
    return Layout(
        pp=parallelism.pipeline_parallel_degree,
        dp_replicate=parallelism.data_parallel_replicate_degree,
        dp_shard=shard,
        cp=parallelism.context_parallel_degree,
        tp=parallelism.tensor_parallel_degree,
        local_batch_size=local_batch,
        global_batch_size=global_batch,
        seq_len=training.seq_len,
        ep=parallelism.expert_parallel_degree,
    )


def needs_fsdp(config: JobConfig, layout: Layout, mixed_precision: bool, experts: bool = False) -> bool:
    float8_gather = "float8" in config.model.converters and config.quantize.linear.float8.enable_fsdp_float8_all_gather
    shared = layout.dp * layout.cp > 1 or (experts and layout.expert_shards > 1)
    shared |= config.training.mixed_precision_reduce == "float64"  # one rank must accumulate as several do
    return shared or mixed_precision or config.training.enable_cpu_offload or float8_gather


def keeps_weights(parallelism: Parallelism, training: Training, layout: Layout, experts: bool = False) -> bool:
    """Whether FSDP keeps gathered weights until the step ends (no reshard after forward)."""
    if (policy := parallelism.fsdp_reshard_after_forward) != "default":
        return policy == "never"
    # A pipeline would otherwise gather for every micro-batch. With a single shard there is little to free.
    single = layout.dp_shard * layout.cp == 1 and not (experts and layout.expert_shards > 1)
    return layout.pp > 1 or (single and not training.enable_cpu_offload)


def keeps_gradients(parallelism: Parallelism, training: Training, layout: Layout, experts: bool = False) -> bool:
    """Whether unsharded gradients are accumulated over the step and reduced once.

    Sums in bfloat16 would lose too much. Those in float64 are pointless unless the whole step is one sum.
    """
    if training.mixed_precision_reduce == "float64":
        return True
    wanted = parallelism.fsdp_keep_gradients and training.mixed_precision_reduce == "float32"
    return wanted and keeps_weights(parallelism, training, layout, experts)


def check_split(shape: DecoderShape, layout: Layout) -> None:
    """Refuses tensor, context and expert degrees that do not fit this shape and sequence length."""
    tp, cp = layout.tp, layout.cp
    if shape.n_kv_heads % tp:
        raise ConfigError(
            f"parallelism.tensor_parallel_degree={tp} cannot split {shape.n_kv_heads} KV heads; "
            f"use one of {divisors(shape.n_kv_heads)}"
        )
    for key in ("dense_ffn_dim" if shape.n_experts else "ffn_dim", "vocab_size"):  # TP never splits an expert
        size = getattr(shape, key)
        if 0 < size <= -(-size // tp) * (tp - 1):
            raise ConfigError(
                f"parallelism.tensor_parallel_degree={tp} would leave a rank without a share of model.{key}={size}; "
                "use a lower degree"
            )
    if shape.n_heads // tp % cp:
        raise ConfigError(
            f"parallelism.context_parallel_degree={cp} cannot split the {shape.n_heads // tp} attention heads "
            f"of a tensor-parallel rank; use one of {divisors(shape.n_heads // tp)}"
        )
    if layout.seq_len % (tp * cp):
        raise ConfigError(
            f"training.seq_len={layout.seq_len} does not split over parallelism.tensor_parallel_degree={tp} x "
            f"parallelism.context_parallel_degree={cp}; use a multiple of {tp * cp}"
        )
    ranks = layout.dp_shard * cp * tp
    if shape.n_experts and math.gcd(shape.n_experts, ranks) % layout.ep:
        raise ConfigError(
            f"parallelism.expert_parallel_degree={layout.ep} must divide model.n_experts={shape.n_experts}, and the "
            f"{ranks} rank{'s' if ranks > 1 else ''} of FSDP x CP x TP that it runs on (not those of DDP or PP); "
            f"use one of {divisors(math.gcd(shape.n_experts, ranks))}, or change --nproc or --nnodes"
        )
