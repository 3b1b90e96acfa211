"""`JobConfig`: every config key, with its type, its default and its meaning.

`scripts/update_config_reference.py` writes `docs/config.md` from the docstrings here. Checks that involve several
keys are in `check.py`.
"""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from titan.spec.families import DEFAULT_NAME
from titan.spec.key_types import (
    MAX_EXPERTS,
    MAX_LAYERS,
    Beta,
    Count,
    CountOrAuto,
    CountOrZero,
    Dtype,
    Fraction,
    FreeTable,
    ModelName,
    Names,
    NotNegative,
    Number,
    Positive,
    Section,
    TokenDtype,
    as_list,
)
from titan.spec.phases import Phase, Phases

SYNTHETIC_LANGUAGE = "synthetic_language"
SYNTHETIC_DATASETS = frozenset({"synthetic", SYNTHETIC_LANGUAGE})  # generated ids, which need no tokenizer
BUILTIN_DATASETS = SYNTHETIC_DATASETS | {"builtin"}


class Job(Section):
    """Where the job runs and writes."""

    dump_folder: str = "./outputs"
    """The folder for everything that the job writes: records, checkpoints, TensorBoard files and traces."""
    description: str = ""
    """A free note, stored in the run record."""
    print_config: bool = False
    """Prints the resolved config at the start."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` uses the GPUs if the machine has any. A GPU that torch cannot use is an error, and so is an `nvidia-smi`
    that fails."""
    cpu_allocator: Literal["auto", "heap", "system"] = "auto"
    """The tensor allocator of a CPU job. `heap` is titan's own, built once with a C++ compiler. `system` is malloc, or
    a preloaded replacement. `auto` takes `heap`, and warns if it cannot be built."""
    numa_binding: bool = False
    """Binds each rank to the cores of its GPU's NUMA node. Refused on CPU, and where the system reports no node."""


class Model(Section):
    """The model and its tokenizer.

    A size that is unset comes from the flavor, or from `checkpoint.initial_load_path`.
    """

    name: ModelName = DEFAULT_NAME
    """A model family, such as `llama3`, `qwen3` or `word_lstm`. `package.module:function` names your own model."""
    flavor: str = "debugmodel"
    """The size within the family, such as `8B`. The word models have no flavors."""
    hf_assets_path: str | None = None
    """A Hugging Face folder to take the tokenizer from, as in torchtitan. `model.tokenizer_path` has priority."""
    tokenizer_path: str | None = None
    """A tokenizer file, a folder, a Hugging Face hub name, or `builtin`. If unset, titan uses the first that exists of:
    `model.hf_assets_path`, the initial model's tokenizer, a prepared folder's, and `builtin`."""
    converters: Annotated[tuple[Literal["float8"], ...], BeforeValidator(as_list)] = ()
    """`["float8"]` runs the blocks' matmuls in float8 (FP8). It needs the `float8` extra."""
    document_masking: bool = False
    """A token attends only to tokens of its own document."""
    dim: Count | None = None
    """The hidden size."""
    n_layers: Annotated[Count, Field(le=MAX_LAYERS)] | None = None
    """The number of layers, at most 10,000."""
    n_heads: Count | None = None
    """The number of attention (query) heads."""
    n_kv_heads: Count | None = None
    """The number of key and value heads, for grouped-query attention."""
    head_dim: Count | None = None
    """The width of one head. It follows `dim` / `n_heads` if the flavor's does."""
    q_lora_rank: CountOrZero | None = None
    """In latent attention (MLA), the width of the queries' latent. 0 projects the queries directly."""
    kv_lora_rank: Count | None = None
    """In latent attention, the width of the latent of keys and values."""
    rope_head_dim: Count | None = None
    """In latent attention, the part of `head_dim` that RoPE rotates."""
    v_head_dim: Count | None = None
    """In latent attention, the width of one value head."""
    sliding_window: CountOrZero | None = None
    """How many keys a query sees, including its own. 0 means all."""
    window_pattern: str | None = None
    """Which layers have the sliding window (`S`) and which full attention (`F`). The pattern repeats: GPT-OSS has `SF`,
    and the other families `S`."""
    ffn_dim: Count | None = None
    """The width of the feed-forward network. In a MoE model, the width of one expert."""
    n_experts: Annotated[CountOrZero, Field(le=MAX_EXPERTS)] | None = None
    """The number of experts in each MoE layer, at most 1,023. 0 makes the model dense."""
    n_active_experts: Count | None = None
    """The number of experts that each token is routed to (top-k)."""
    n_shared_experts: Annotated[CountOrZero, Field(le=MAX_EXPERTS)] | None = None
    """The number of experts that every token goes through, besides its routed ones."""
    n_expert_groups: Count | None = None
    """DeepSeek-V3's router splits the experts into this many groups."""
    n_active_groups: Count | None = None
    """The number of groups that a token's experts may come from."""
    n_dense_layers: CountOrZero | None = None
    """The number of first layers of a MoE model that have a dense feed-forward network."""
    dense_ffn_dim: Count | None = None
    """The feed-forward width of those layers."""
    moe_aux_loss_weight: NotNegative | None = None
    """The weight of the auxiliary (load-balancing) loss: 0.001 for Qwen3 and GPT-OSS, 0.02 for Mixtral, 0.0001 for
    DeepSeek-V3, and 0 if you add experts to a dense flavor."""
    moe_bias_update_rate: NotNegative | None = None
    """How far a step moves DeepSeek-V3's balancing bias: 0.001 if unset. 0 freezes the bias."""
    vocab_size: Count | None = None
    """The vocabulary size. If unset, a debug model's vocabulary grows to fit the tokenizer, or the largest id in token
    files."""
    tie_embeddings: bool | None = None
    """The output projection shares the embedding's weight."""
    rope_theta: Positive | None = None
    """The base of RoPE's frequencies."""
    norm_eps: Positive | None = None
    """The epsilon of RMSNorm."""
    dropout: Beta | None = None
    """The dropout probability of a word model (0.2 if unset). The decoders have no dropout."""
    args: FreeTable = {}  # noqa: RUF012 (pydantic copies it)
    """A free table of arguments for your own model."""

    @property
    def is_custom(self) -> bool:
        """Whether `name` names a user's function."""
        return ":" in self.name

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        if self.args and not self.is_custom:
            raise ValueError(f"args is read only by a model of your own, and not by {self.name}; remove it")
        return self

    def __hash__(self) -> int:
        return hash(tuple(value for key, value in self if key != "args"))


class Training(Section):
    """The data, the batch, the length of the run and the precision."""

    dataset: str = "builtin"
    """`builtin` (a small text that comes with Python), `synthetic` (random tokens), `synthetic_language` (generated
    tokens that can be learnt), `c4`, `c4_validation`, or a Hugging Face hub dataset."""
    dataset_path: str | None = None
    """A file, folder or glob of text, conversations or token ids, or a folder from `titan prepare`. It may be a URL,
    and has priority over `dataset`."""
    dataset_format: Literal["text", "chat"] = "text"
    """`text` is for pre-training. `chat` is for supervised fine-tuning (SFT) on conversations, with the loss on the
    answers only."""
    chat_template: str | None = None
    """The chat template: `llama3`, `chatml`, `plain`, a Jinja file, or another tokenizer. If unset, it is the
    tokenizer's own. `auto` is the same, but takes `plain` if the tokenizer has none."""
    add_bos: bool = True
    """Puts the BOS token before each document that does not already start with it."""
    add_eos: bool = True
    """Puts the EOS token after each document that does not already end with it."""
    mixture: Names = ()
    """Several sources, each as `WEIGHT:SOURCE`. It has priority over `dataset`, and cannot be combined with
    `dataset_path`."""
    phases: Phases = ()
    """Changes the data at given steps, and keeps the optimizer and the schedule. Each `[[training.phases]]` has
    `from_step`, its first step, and one of `dataset_path`, `dataset` and `mixture`. A resume may add, change or remove
    the phases that have not begun."""
    text_column: str | None = None
    """The column or field that holds the text, the token ids or the conversation. If unset, titan infers it."""
    prompt_column: str | None = None
    """The field that holds the prompt, if it has an unusual name. Set it together with `answer_column`."""
    answer_column: str | None = None
    """The field that holds the answer, if it has an unusual name."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file. Paragraphs are separated by blank lines."""
    token_dtype: TokenDtype | None = None
    """The integer type of token files that do not state their own."""
    max_left_out: Fraction = 0.05
    """The job is refused if more than this share of the data cannot be used: of a folder's bytes, of the tokens (as
    unknown to the tokenizer), or of the conversations."""
    split_by_name: bool = True
    """Reads only the files of a folder or glob whose names show the right split. If false, reads all files and ignores
    a `split` column."""
    local_batch_size: Count = 8
    """The sequences that a data-parallel rank processes at once (the micro-batch of gradient accumulation)."""
    shrink_local_batch: bool = False
    """If the local batch does not divide a rank's share of the global batch, uses the next smaller size that does."""
    limit_local_batch_to_ranks: bool = False
    """Limits the local batch to the number of ranks, because with fewer ranks each holds more of the model. An override
    of `local_batch_size` lifts the limit."""
    global_batch_size: CountOrAuto = -1
    """The sequences in one optimizer step. Gradients are accumulated to reach it. -1 means `default_accumulation` local
    batches on each data-parallel rank, or on resume the checkpoint's value."""
    default_accumulation: Count = 1
    """The gradient accumulation steps when `global_batch_size` is -1."""
    seq_len: Count = 2048
    """The sequence length, in tokens."""
    steps: Count = 10000
    """The number of optimizer steps."""
    epochs: Annotated[Positive, Field(le=1e9)] | None = None
    """The length in passes over the data, such as 2 or 0.5, rounded up to a whole step. It has priority over `steps`,
    unless `steps` is given as an override. Mixtures, streams and synthetic data have no epochs."""
    max_norm: NotNegative = 1.0
    """Clips the gradient to this norm. 0 turns clipping off."""
    on_spike: Literal["continue", "skip", "rollback", "stop"] = "continue"
    """What follows a loss spike or a NaN. `continue` warns of a spike, and fails at a NaN. `skip` leaves out that
    update. `rollback` goes back to a checkpoint and leaves out the batches around the spike; it needs
    `checkpoint.enable`. `stop` fails at once. With any but `continue`, the host waits for the device once a step."""
    dtype: Dtype = "float32"
    """The type in which weights, gradients and the optimizer's state are stored. `bfloat16` keeps no float32 copy,
    which halves their memory and changes what is learnt."""
    mixed_precision_param: Literal["auto"] | Dtype = "auto"
    """The compute type. `auto` is `bfloat16` on a GPU that supports it, and otherwise `training.dtype`."""
    mixed_precision_reduce: Dtype | Literal["float64"] = "float32"
    """The type in which FSDP2 sums gradients over ranks. With `bfloat16` it reduces after every local batch. With
    `float64` the order of the sum does not matter, so any number of FSDP2 ranks learns the same from the same local
    batches. That keeps 8 bytes per parameter unsharded while it accumulates, and doubles the reductions' traffic."""
    enable_cpu_offload: bool = False
    """Keeps weights, gradients and the optimizer in host memory."""
    gc_freq: CountOrZero = 50
    """All ranks run Python's garbage collector every this many steps, and at no other time. 0 leaves it to Python."""
    loss_chunks: CountOrZero = 8
    """Computes the loss in this many chunks of tokens, so that only one chunk's logits exist at a time. 0 computes the
    whole logits."""
    attention_backend: Literal["auto", "cudnn", "flash", "flash3", "efficient", "math", "flex", "varlen"] = "auto"
    """The attention kernel. A CPU has `flash` (the `auto` choice) and `math`. For causal attention on a GPU, `auto`
    times `cudnn`, `flash` and `efficient` and takes the fastest; `math` and `flash3` also work. Conversations, document
    masking and sliding windows on a GPU need `flex` (needs a C compiler) or `varlen` (from torch 2.13), and `auto`
    times both."""
    matmul_backend: Literal["auto", "blas", "onednn"] = "auto"
    """`blas` is PyTorch's own. `onednn` is for float32 on a CPU. `auto` takes it on AMD processors with AVX-512, which
    MKL leaves unused."""

    @property
    def data_names(self) -> set[str]:
        """The names and paths of all training sources, in all phases."""
        names: set[str] = set()
        phases = [Phase.model_validate(phase) for phase in self.phases]  # a stored config's are plain tables
        every: list[Training | Phase] = [self, *phases]
        for data in every:
            mixed = {entry.partition(":")[2].strip() for entry in data.mixture}
            names |= mixed or {data.dataset_path or data.dataset or ""}
        return names

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        """A phase from step 1 becomes the section's own data, so that every other phase is a change."""
        if self.phases and self.epochs is not None:
            raise ValueError("phases begin at steps, and cannot be combined with training.epochs; set training.steps")
        if not self.phases or self.phases[0].from_step > 1:
            return self
        if self.dataset_path or self.mixture:
            raise ValueError(
                "phases has from_step=1, so training.dataset_path or training.mixture would never be read; remove "
                "that key, or begin the phase later"
            )
        return self.model_copy(update=self.phases[0].data_settings | {"phases": self.phases[1:]})

    def compute_dtype(self, fast_bfloat16: bool) -> Dtype:
        if self.mixed_precision_param != "auto":
            return self.mixed_precision_param
        return "bfloat16" if fast_bfloat16 else self.dtype


class Optimizer(Section):
    """The optimizer."""

    name: Literal["AdamW", "Adam", "Muon"] = "AdamW"
    """`Muon` trains the blocks' matrices, with AdamW for the other parameters. On a GPU it orthogonalizes in the
    compute type."""
    lr: NotNegative = 8e-4
    """The peak learning rate."""
    muon_lr: NotNegative | None = None
    """The peak rate of the matrices that Muon trains, on the same schedule. If unset, it is `lr`. Muon's update is
    scaled to the size of AdamW's, as by `adjust_lr_fn="match_rms_adamw"` in `torch.optim.Muon`."""
    beta1: Beta = 0.9
    """Adam's first beta."""
    beta2: Beta = 0.95
    """Adam's second beta."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NotNegative = 0.1
    """Weight decay. It applies to every parameter that `no_decay` does not name."""
    no_decay: Names = ()
    """Spares a parameter from weight decay if one of these matches a part of its name, as in `["norm", "embed"]`. A `*`
    stands for anything. A pattern that matches nothing is an error."""
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"
    """Which of PyTorch's implementations of the Adam step runs."""
    state_dtype: Dtype = "float32"
    """The type of the optimizer's moments. If unset, it follows `training.dtype`. `bfloat16` halves their memory;
    updates are still computed in float32."""


class LrScheduler(Section):
    """The learning-rate schedule: warm-up, an optional plateau, and decay."""

    warmup_steps: CountOrZero = 200
    """The steps of linear warm-up. Step s of W runs at s / W of the peak rate. A shorter run is all warm-up."""
    total_steps: Count | None = None
    """The schedule's length, for a run that stops before the end of it. If unset, it is `training.steps`."""
    decay_ratio: Fraction | None = None
    """The share of the schedule that decays; a plateau comes before it. If unset, everything after the
    warm-up decays."""
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """The share of the peak rate that the decay ends at."""

    def decay_steps(self, total: int) -> int:
        """Returns the length of the decay at the end of a schedule of `total` steps."""
        after_warmup = total - min(self.warmup_steps, total)
        return after_warmup if self.decay_ratio is None else min(after_warmup, round(total * self.decay_ratio))


class Parallelism(Section):
    """How the model and the batch are split over the ranks.

    The degrees, except that of expert parallelism, multiply to the number of ranks.
    """

    data_parallel_replicate_degree: Count = 1
    """The number of model replicas: DDP alone, or HSDP together with sharding."""
    data_parallel_shard_degree: CountOrAuto = -1
    """The ranks over which FSDP2 shards each replica. -1 takes all the ranks that are left."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """`never` keeps gathered weights until the step ends: one all-gather a step, for 2 more bytes per parameter.
    `always` frees each layer after use. `default` frees all but the last layer, and is `never` under a pipeline or with
    one shard."""
    fsdp_keep_gradients: bool = True
    """While weights are kept gathered, also accumulates unsharded gradients and reduces them once a step, for 4 more
    bytes per parameter. Otherwise, and with bfloat16 reductions, each local batch is reduced."""
    fsdp_separate_reduce_scatter_group: bool = False
    """Gives reduce-scatters their own communicator, so they can overlap with the backward pass's all-gathers. It has
    PyTorch's default timeout. From torch 2.13."""
    fsdp_reduce_scatter_buffers: Count = 1
    """How many reduce-scatters may be in flight. Each extra one holds a layer's unsharded gradient."""
    enable_fsdp_symm_mem: bool = False
    """Puts FSDP2's buffers in symmetric memory, for NCCL's zero-copy kernels. It cannot be combined with async TP."""
    tensor_parallel_degree: Count = 1
    """Tensor parallelism (TP), with sequence parallelism and loss parallelism. It must divide the KV heads. Multiplied
    by the context degree, it must divide the sequence length."""
    disable_loss_parallel: bool = False
    """Under TP, each rank keeps the whole embedding and output projection, and takes a slice of the tokens."""
    enable_async_tensor_parallel: bool = False
    """Async TP: overlaps TP's collectives with its matmuls. It needs inductor, and GPUs of one node joined by NVLink.
    The run stops if nothing was fused."""
    pipeline_parallel_degree: Count = 1
    """Pipeline parallelism (PP). Stages are balanced by FLOPs, including the output projection."""
    pipeline_parallel_schedule: str = "1F1B"
    """`GPipe` or `1F1B`; or, with two stages on each rank, `Interleaved1F1B` or `InterleavedZeroBubble`."""
    pipeline_parallel_microbatch_size: Count = 1
    """The sequences in one pipeline micro-batch. The local batch is split into these."""
    context_parallel_degree: Count = 1
    """Context parallelism (CP), in the style of Ulysses: splits each sequence. Multiplied by the tensor degree, it must
    divide the attention heads."""
    expert_parallel_degree: Count = 1
    """Expert parallelism (EP): splits a MoE model's experts over ranks that it shares with FSDP2, CP and TP. It must
    divide the experts and those ranks."""


class ActivationCheckpoint(Section):
    """Activation checkpointing: saves memory by recomputing activations in the backward pass."""

    mode: Literal["none", "selective", "full", "memory_budget"] = "selective"
    """`full` recomputes every layer. `selective` follows `selective_ac_option`. `memory_budget` lets the compiler
    choose, and needs inductor."""
    selective_ac_option: str = "2"
    """A number n recomputes every n-th layer. `op` saves attention, communication and every second matmul in all
    layers. `pointwise` saves every matmul too, and recomputes only norms, RoPE, the activation and TP's all-gathers."""
    skip_last_layers: CountOrZero = 0
    """The model's last N layers recompute nothing, to use spare memory. It cannot be combined with `memory_budget`."""
    memory_budget: Fraction = 0.5
    """The share of the activations that the compiler may save."""
    early_stop: bool = True
    """Recomputes only as far as the backward pass needs. In compiled blocks the compiler decides."""

    @property
    def pattern(self) -> tuple[str, int]:
        """The kind of checkpointing ("none", "full", "op", "pointwise" or "memory_budget"), and n for
        every n-th layer.
        """
        if self.mode != "selective":
            return self.mode, 1
        option = self.selective_ac_option
        return ("full", int(option)) if option.isdecimal() else (option, 1)

    def describe(self) -> str:
        kind, every = self.pattern
        text = kind if every == 1 else f"1 layer in {every}"
        return f"{text}, except the last {self.skip_last_layers}" if self.skip_last_layers and kind != "none" else text

    def kind_of(self, layer: int, layers: int) -> str:
        """Returns the kind of checkpointing for one layer, counted from 0, of a model with `layers` layers."""
        kind, every = self.pattern
        return kind if (layer + 1) % every == 0 and layer < layers - self.skip_last_layers else "none"

    @model_validator(mode="after")
    def _check_option(self) -> Self:
        option = self.selective_ac_option
        if option not in ("op", "pointwise") and not (option.isdecimal() and int(option) > 0):
            raise ValueError(f'selective_ac_option={option!r} should be "op", "pointwise", or n for every n-th layer')
        return self


class Compile(Section):
    """torch.compile."""

    enable: bool = False
    """Compiles each block as one graph. A graph break in a built-in model is an error."""
    components: Annotated[tuple[Literal["model", "loss"], ...], BeforeValidator(as_list)] = ("model", "loss")
    """What is compiled."""
    backend: str = "inductor"
    """The backend of torch.compile."""

    def covers(self, component: str) -> bool:
        return self.enable and component in self.components


class Float8(Section):
    """Float8 (FP8) training with torchao. It is on when `model.converters` has `float8`."""

    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "tensorwise"
    """How tensors are scaled. Under TP each rank scales its own slice."""
    filter_fqns: Names = ()
    """Layers whose name contains one of these stay out of float8. An entry that matches nothing is an error.
    `auto_filter_small_kn` stands for the layers that are too small to gain."""
    emulate: bool = False
    """Gives float8's rounding without its speed. Needed on CPU, and on GPUs before compute capability 8.9."""
    enable_fsdp_float8_all_gather: bool = False
    """All-gathers the weights in float8. Only for the `tensorwise` recipe."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """Computes the scales of all weights with one all-reduce. It needs float8 all-gathers."""


class QuantizeLinear(Section):
    float8: Float8 = Float8()


class Quantize(Section):
    linear: QuantizeLinear = QuantizeLinear()


class LoraSettings(Section):
    """LoRA: the model stays frozen, and low-rank adapters on its blocks' linear layers are trained."""

    rank: CountOrZero = 0
    """The adapters' rank. 0 trains all weights, unless `initial_load_path` brings an adapter."""
    alpha: Positive | None = None
    """PEFT's `lora_alpha`: an adapter's output is multiplied by `alpha / rank`. If unset, it is twice the rank."""
    dropout: Beta = 0.0
    """PEFT's `lora_dropout`: the share of an adapter's inputs that training drops. Every layout drops the same."""
    targets: Names = ()
    """PEFT's names of the layers that get an adapter, such as `q_proj`. If empty, every linear layer of the blocks gets
    one. Routed experts do only if a target matches them, as `experts.gate_up_proj` and `experts.down_proj` do."""
    initial_load_path: str | None = None
    """A PEFT adapter to start from: a folder, which may be a URL, or a hub name. It brings its rank, alpha and targets.
    `checkpoint.initial_load_path` names its base model."""
    base_path: str | None = None
    """Where the base model of a LoRA checkpoint is now, if it has moved since the checkpoint was saved."""


class Checkpointing(Section):
    """Saving, resuming, and the weights that a new run starts from."""

    enable: bool | None = None
    """True saves checkpoints and resumes from them. False saves nothing. If unset, a job on your own data or from
    initial weights saves only its last weights."""
    folder: str = "checkpoint"
    """A folder within `job.dump_folder`, an absolute path, or a URL such as `s3://bucket/run`. Every node must see the
    same folder."""
    interval: Count = 500
    """The steps between checkpoints. The last step is always saved."""
    interval_minutes: Positive | None = None
    """Also saves when this many minutes have passed since the last save began."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """`async` copies the state to host memory and writes it while training goes on. `async_with_pinned_mem` (GPU only)
    copies faster, into pinned buffers that stay allocated. If unset, it is `async` where `folder` is a URL."""
    keep_latest_k: CountOrZero = 10
    """How many resumable checkpoints are kept; 0 keeps all. An old one is deleted only after the new one is complete.
    The last one before a loss spike is never deleted."""
    keep_every: Count | None = None
    """Milestones: every step that is a multiple of this is saved, and never deleted. Milestones do not count towards
    `keep_latest_k`."""
    load_step: Annotated[int, Number, Field(ge=-1)] = -1
    """Resumes from this step; -1 is the newest complete checkpoint. Once the job has saved a later step, running it
    again continues from there, unless its rate, schedule, clipping, precision or batch has changed."""
    initial_load_path: str | None = None
    """The weights that a new run starts from: a Hugging Face folder or hub name, a checkpoint, or a dump folder. A
    folder may be a URL. It also works without `enable`."""
    initial_load_weights: bool = True
    """If false, takes only the shape and the tokenizer from `initial_load_path`, and starts from random weights. A
    `config.json` is then enough."""
    last_save_model_only: bool = False
    """The last checkpoint holds only the weights. No run can resume from it, and it does not count towards
    `keep_latest_k`."""
    export_dtype: Literal["float16", "bfloat16", "float32"] = "float32"
    """The type of a weights-only checkpoint, and the default type of `titan export`."""


class Validation(Section):
    """Validation during training. It never changes the training losses."""

    enable: bool = False
    """Turns validation on. A job on your own data must then name validation data, or set `holdout`."""
    dataset: str = "builtin"
    """Like `training.dataset`."""
    dataset_path: str | None = None
    """Like `training.dataset_path`, in the same `training.dataset_format`."""
    text_column: str | None = None
    """Like `training.text_column`, which is the default."""
    token_dtype: TokenDtype | None = None
    """Like `training.token_dtype`, which is the default."""
    holdout: Beta = 0.0
    """The share of the training documents that is never trained on. Validation reads it unless other data is named."""
    at_start: bool = False
    """Also validates before step 1."""
    freq: Count = 10
    """The steps between validations. The last step has one too."""
    freq_sequences: Count | None = None
    """The training sequences between validations, rounded up to whole steps, so that runs with different batches
    validate at about the same tokens. It has priority over `freq`, unless `freq` is given as an override."""
    steps: CountOrAuto = -1
    """The local batches that each rank validates on, from the start of the data. -1 reads all of it."""
    sequences: Count | None = None
    """The sequences that all ranks together validate on, so that every layout reads the same. It has priority over
    `steps`. Under `--nnodes MIN:MAX`, it defaults to what `steps` gives on MAX nodes."""
    target_loss: Positive | None = None
    """Ends the run at the first validation whose loss is at or below this, and records the tokens, seconds and joules
    that it took. `training.steps` stays the limit, and the length of the learning-rate schedule."""

    @property
    def active_target(self) -> float | None:
        """The loss that ends the run, or None if it has no target or does not validate."""
        return self.target_loss if self.enable else None

    def interval(self, global_batch_size: int) -> int:
        """Returns the steps between validations."""
        return self.freq if self.freq_sequences is None else -(-self.freq_sequences // global_batch_size)

    @property
    def reads_all(self) -> bool:
        return self.steps == -1 and self.sequences is None

    @property
    def names_data(self) -> bool:
        """Whether the user has named validation data."""
        return bool(self.dataset_path) or self.dataset != "builtin"

    @property
    def reads_holdout(self) -> bool:
        return self.holdout > 0 and not self.names_data


class Metrics(Section):
    """What is measured and logged."""

    log_freq: Count = 10
    """The steps in a log window. The first and the last step also end a window."""
    enable_tensorboard: bool = False
    """Writes TensorBoard event files."""
    save_tb_folder: str = "tb"
    """The folder for them, within `job.dump_folder`."""
    disable_color_printing: bool = False
    """Prints the log without colours."""
    enable_wandb: bool = False
    """Logs to Weights & Biases. It needs the `wandb` extra, and reads wandb's own `WANDB_*` variables. If the service
    fails, the run goes on without it."""
    enable_mlperf_log: bool = False
    """Writes `mlperf.log` beside `run.json` when a launch ends: the whole run in MLPerf's format, for `titan mlperf`.
    It needs the `mlperf` extra and `validation.target_loss`."""
    enable_latency: bool = False
    """Times each training and validation batch. This synchronizes with the device after every batch."""
    enable_straggler_detection: bool = True
    """Names a rank that slows the others down, and tells communication from compute. To time each rank's waits, a run
    on several ranks patches PyTorch's wait functions; false leaves them unpatched."""
    peak_tflops: Positive | None = None
    """The peak TFLOP/s that MFU is computed against. If unset, it comes from the GPU's datasheet, or is measured."""
    warmup_steps: CountOrZero | None = None
    """A launch's first steps, which are left out of its speed. If unset, 2, or 1 in a launch of only one or
    two steps."""


class Profiling(Section):
    """Profiler traces and CUDA memory snapshots. Profiled steps are left out of the speed."""

    enable_profiling: bool = False
    """Writes a trace from each rank every `profile_freq` steps, and puts the largest operators into the record.
    SIGUSR2 asks a running job for one trace, also without this key."""
    save_traces_folder: str = "profile_traces"
    """The folder for traces, within `job.dump_folder`."""
    profile_freq: Count = 10
    """The steps between traces or snapshots."""
    profiler_active: Count = 1
    """The steps in one trace. A scheduled one ends at a multiple of `profile_freq`."""
    profiler_warmup: CountOrZero = 0
    """The steps before a trace in which the profiler is on but does not record."""
    enable_memory_snapshot: bool = False
    """Writes CUDA memory snapshots, also when memory runs out. The recording slows every step a little."""
    save_memory_snapshot_folder: str = "memory_snapshot"
    """The folder for snapshots, within `job.dump_folder`."""


class Comm(Section):
    """Timeouts between ranks, and dry runs. A job on a single rank has no timeout."""

    init_timeout_seconds: Count = 1800
    """The longest time without progress in start-up, the first step with its compilation, a checkpoint, a validation
    batch, or a wait for streamed data. Tokenizing, hashing, downloading and reading weights on any rank count as
    progress."""
    train_timeout_seconds: Count = 300
    """The time limit for one local batch of any other step."""
    trace_buf_size: CountOrZero = 20000
    """How many collectives the flight recorder keeps, to explain a hang."""
    mode: Literal["default", "fake_backend", "fake_tensors"] = "default"
    """`fake_backend` and `fake_tensors` are dry runs: one process plays one rank of `--nproc` x `--nnodes`. The first
    needs one GPU, and the second none."""
    simulated_rank: CountOrZero = 0
    """The rank that a dry run plays."""


class Debug(Section):
    """Seeds, determinism and checks."""

    seed: Annotated[int, Number, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights, the data order and dropout."""
    deterministic: bool = False
    """Uses only kernels that repeat bit for bit. A GPU run needs it to repeat exactly; a CPU run does not."""
    corruption_check_freq: CountOrZero = 0
    """Checks for silent data corruption every this many steps and before every checkpoint. A mismatch fails the run. 0
    turns it off."""
    moe_force_load_balance: bool = False
    """Routes tokens to the experts round-robin, as published MoE benchmarks do."""


class JobConfig(Section):
    """A whole job file. Each attribute is one of its tables."""

    job: Job = Job()
    model: Model = Model()
    training: Training = Training()
    optimizer: Optimizer = Field(default=Optimizer(), validate_default=True)
    lr_scheduler: LrScheduler = LrScheduler()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    compile: Compile = Compile()
    quantize: Quantize = Quantize()
    lora: LoraSettings = LoraSettings()
    checkpoint: Checkpointing = Checkpointing()
    validation: Validation = Validation()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()

    @property
    def is_chat(self) -> bool:
        return self.training.dataset_format == "chat"

    @property
    def trains_on_own_data(self) -> bool:
        return bool(self.training.dataset_path or self.training.data_names - BUILTIN_DATASETS)

    @property
    def keeps_last_weights(self) -> bool:
        """Whether the job saves its last weights although `checkpoint.enable` is unset, because someone
        may want them.
        """
        settings = self.checkpoint
        starts_from_weights = bool(settings.initial_load_path) and settings.initial_load_weights
        starts_from_weights |= bool(self.lora.initial_load_path)
        is_real = self.comm.mode == "default"
        return settings.enable is None and is_real and (self.trains_on_own_data or starts_from_weights)

    @property
    def saves(self) -> bool:
        return bool(self.checkpoint.enable) or self.keeps_last_weights

    @property
    def packs_conversations(self) -> bool:
        """Whether conversations share rows. A user's model is not given document ids, so it gets one conversation a
        row.
        """
        return self.is_chat and not self.model.is_custom

    @property
    def masks_documents(self) -> bool:
        return self.model.document_masking or self.packs_conversations

    @field_validator("optimizer")
    @classmethod
    def _state_follows_weights(cls, optimizer: Optimizer, known: ValidationInfo) -> Optimizer:
        """Defaults `state_dtype` to `training.dtype`. It stays unset, so it also follows a later override of that."""
        given = optimizer.model_fields_set
        if "state_dtype" in given or "training" not in known.data:
            return optimizer
        return Optimizer.model_construct(given, **dict(optimizer) | {"state_dtype": known.data["training"].dtype})
