"""The keys of a run record's `applied`, `summary` and `windows`, with their types. `docs/records.md` explains them.

They are `TypedDict`s: mypy checks each key that the code uses, and users index them as plain dictionaries. Every key is
optional, because a record has only those of its own kind, and a launch that fails leaves some out.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic cannot validate against the one in `typing`

from titan.spec.step_parts import CauseKind


class AsyncTPCounts(TypedDict):
    fused: int
    collectives: int


class PipelineLayout(TypedDict):
    schedule: str
    layers: list[int]  # of each stage


class BaselineReference(TypedDict):
    path: str
    id: str
    started_at: str


class PhaseFacts(TypedDict):
    from_step: int
    data: str
    data_fingerprint: str


class Applied(TypedDict, total=False):
    """What really ran, as opposed to what the config asked for."""

    # Any kind of record.
    device: str
    dtype: str
    shape: dict[str, Any]  # for a built-in model, the fields of its class in `shapes.py`
    layout: dict[str, Any]  # for training, the fields of `Layout`
    compiled: list[str] | bool  # training lists the components; the optimizer benchmark has a flag
    # Training.
    trainer: str
    weights_dtype: str
    attention_backend: str | None
    matmul_backend: str
    cpu_allocator: str
    cuda_allocator: str
    numa_nodes: list[int | None]
    float8_layers: int
    async_tp: AsyncTPCounts
    graph_breaks: list[str]
    model_code: str
    routing: str
    pipeline: PipelineLayout | None
    first_step: int
    resumed_from: str | None
    data: str
    data_fingerprint: str
    phases: list[PhaseFacts]
    tokenizer_fingerprint: str | None
    validation_fingerprint: str
    no_decay: list[str]
    lora: dict[str, Any]  # the fields of `Lora`
    stands_for: str
    # Training by another trainer, measured with `benchmarks/duel.py`.
    recomputation: str
    loss_chunks: int
    reshard_after_forward: str
    batching: dict[str, Any]
    # `titan validate`.
    model: str
    step: int | None
    # The optimizer benchmark.
    redraws_gradients: bool
    # `titan qualify`.
    stages: list[str]
    job: str | None
    work: dict[str, Any] | None
    marks_file: str | None
    marks: dict[str, Any]
    baseline: BaselineReference | None
    storage: dict[str, Any] | None


class SpeedFigures(TypedDict, total=False):
    """The rates are None if no step was timed."""

    step_time_s: float | None
    tokens_per_s_per_device: float | None
    tflops: float | None
    trained_tokens_per_s_per_device: float
    padding: float
    mfu: float | None
    mfu_causal: float | None
    mfu_float8: float | None
    mfu_causal_float8: float | None


class RoutingFigures(TypedDict, total=False):
    balance_loss: float
    expert_load_max: float
    expert_load_min: float


class ValidationFigures(TypedDict, total=False):
    validation_loss: float
    validation_perplexity: float
    validation_bits_per_byte: float
    validation_tokens: int


class SourceFigures(TypedDict, total=False):
    tokens: int
    loss: float


class HeldBack(TypedDict):
    kind: CauseKind
    share: float
    ranks: list[int]


class WindowRow(SpeedFigures, RoutingFigures, ValidationFigures, total=False):
    """One log window. For training, it is also one line of `metrics.jsonl`."""

    step: int
    loss: float
    max_loss: float
    grad_norm: float
    lr: float
    tokens_seen: int
    elapsed_s: float
    validation_s: float
    steady: bool
    skipped_steps: int
    sources: dict[str, SourceFigures]
    data_s: float
    parts_s: dict[str, float]
    job_s: dict[str, float]
    held_back: HeldBack
    peak_memory_bytes: int
    peak_memory_rank: int
    memory_capacity_bytes: int
    active_memory_bytes: int
    alloc_retries: int
    ooms: int
    # Microbenchmarks.
    steps: int
    seconds: float


class SlowRank(TypedDict):
    rank: int
    ratio: float


class Straggler(SlowRank):
    cause: str
    host: str


class StepParts(TypedDict):
    """Where the time of the steady steps went, in seconds per step. A list is by rank or by stretch."""

    job_s: dict[str, float]
    ranks_s: dict[str, list[float]]
    groups_s: dict[str, dict[str, list[float]]]
    late_s: list[float]
    hosts: list[str]
    stretch_steps: list[int]
    stretches_s: dict[str, list[float]]
    no_core_s: NotRequired[list[float]]  # on a CPU
    stalled_s: NotRequired[list[float]]  # on a CPU
    host_bound: NotRequired[list[float]]  # on a GPU


class GoodputFigures(TypedDict):
    fraction: float
    total_s: float
    productive_s: float
    lost_s: dict[str, float]


class SpikeFigures(TypedDict):
    step: int
    loss: float
    usual_loss: float


class LeftOutFigures(TypedDict):
    action: str
    why: str
    step: int
    loss: float | None
    usual_loss: float | None
    first_step: int
    first_batch: int
    last_batch: int


class MismatchFigures(TypedDict):
    rank: int
    host: str
    work: str
    how: str


class Corruption(TypedDict):
    step: int
    mismatches: list[MismatchFigures]


class OperatorRow(TypedDict):
    """An operator in an average profiled step. All but `ranks` and `median_s` is of its slowest rank."""

    name: str
    shapes: str | None
    kernel: str | None
    rank: int
    calls: float
    seconds: float
    error_s: float  # the standard error of `seconds`
    ranks: int
    median_s: float


STEPS_FOR_SPREAD = 3  # with fewer profiled steps, `error_s` comes from the spread of equal calls within a step


class OperatorDigest(TypedDict):
    steps: int
    seconds: float
    by_name: list[OperatorRow]
    by_shape: list[OperatorRow]


class _TrainingSummary(SpeedFigures, RoutingFigures, ValidationFigures, total=False):
    parameters: int
    active_parameters: int
    trained_parameters: int  # only under LoRA
    steps: int
    steady_steps: int
    tokens_seen: int | None
    final_loss: float | None
    clock_began_at: float
    tokens_to_target: int | None
    time_to_target_s: float | None
    joules_to_target: float | None
    end_to_end_tokens_per_s_per_device: float | None
    train_latency_median_s: float
    train_latency_p95_s: float
    train_latency_batches: int
    eval_latency_median_s: float
    eval_latency_p95_s: float
    eval_latency_batches: int
    warmup_s: float
    excluded_s: dict[str, float]
    last_save_s: float
    goodput: GoodputFigures
    joules_per_token: float | None
    energy_missing: str | None
    flops_per_token: int
    flops_per_token_causal: int
    flops_per_token_counted: int | None
    flops_source: str
    peak_flops: float | None
    peak_flops_float8: float | None
    peak_source: str
    peak_disturbed: bool
    peak_memory_bytes: int | None
    peak_memory_rank: int
    straggler: Straggler | None
    stragglers: list[SlowRank]
    straggler_detection: bool
    step_parts: StepParts
    own_time_s: list[float] | None
    core_waits_counted: bool
    corruption_checks: int
    corruption: Corruption
    breakdown: dict[str, float]
    matmul_floor_s: float
    operators: OperatorDigest
    initial_validation_loss: float
    initial_validation_perplexity: float
    initial_validation_bits_per_byte: float
    initial_validation_tokens: int
    loss_spikes: list[SpikeFigures]
    left_out: list[LeftOutFigures]
    sources: dict[str, SourceFigures]
    lost_outputs: dict[str, str]
    duel: dict[str, Any]  # written by `benchmarks/duel.py`


class _MicrobenchmarkSummary(TypedDict, total=False):
    seconds: float
    peak_memory_bytes_by_rank: list[int]
    tensors: int
    state_bytes: int
    bytes_per_step: int
    bytes_per_s: float
    ceiling_bytes_per_s: float
    ceiling_share: float
    samples: int
    samples_per_s: float
    table_bytes_by_rank: list[int]


class _ClusterSummary(TypedDict, total=False):
    """Of `titan machine` and `titan qualify`. `titan/results/cluster_records.py` validates the tables' rows."""

    verdict: str
    checks: list[dict[str, Any]]
    ranks_at_fault: list[int]
    hosts_at_fault: list[str]
    ranks: list[dict[str, Any]]
    series: list[dict[str, Any]]
    collectives: list[dict[str, Any]]
    slow_ranks: list[dict[str, Any]]
    mismatches: list[MismatchFigures]
    busy_hosts: dict[str, float]
    burn_in_s: float
    cards: list[dict[str, Any]]
    training: list[dict[str, Any]]
    launches: list[dict[str, Any]]
    message_sizes: list[dict[str, Any]]
    nodes: list[dict[str, Any]]
    storage: list[dict[str, Any]]
    exclude: list[str]


class Summary(_TrainingSummary, _MicrobenchmarkSummary, _ClusterSummary, total=False):
    """A launch's results."""
