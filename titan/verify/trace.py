"""Records a few training steps in full: once with the real trainer, and once with a plain single-process reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from titan.batch import BatchInfo, loss_token_share
from titan.data.corpus import Corpus
from titan.data.loader import TrainLoader
from titan.models.balancing_bias import reset_biases, update_biases
from titan.models.decoder import Decoder
from titan.models.dropout import with_dropout_seeds
from titan.models.latent_attention import fused_rows
from titan.models.lora import add_adapters, initial_stds
from titan.models.moe import stacked_matrices
from titan.models.router import force_load_balance
from titan.optim.no_decay import is_spared
from titan.optim.optimizer import ShardOptimizer
from titan.optim.schedule import lr_factor, muon_learning_rate
from titan.parallel.float8 import convert_to_float8
from titan.parallel.shards import draw_rows, initialize
from titan.runtime.progress import note_progress
from titan.spec.config import JobConfig
from titan.spec.lora import resolve_lora
from titan.spec.shapes import CustomShape, Shape
from titan.train.trainer import Trainer
from titan.verify.routing import FLOAT32_SLACK, follow_choices, take_choices, watch_choices
from titan.workloads.choose import plain_model
from titan.workloads.custom.workload import CustomWorkload
from titan.workloads.workload import Workload, seed_host_generators

# LoRA's B starts at zero. So would the gradient of A, however wrongly it was computed; a trace starts elsewhere.
_LORA_B_STD = 0.02


@dataclass
class Trace:
    """Each step's loss and gradient norm, and the first step's whole tensors, on the CPU."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    clipped: dict[str, Tensor] = field(default_factory=dict)
    choices: list[Tensor] = field(default_factory=list)  # the trainer's MoE routing in each step
    biases: dict[str, Tensor] = field(default_factory=dict)  # the routers' balancing biases after the last step


def trace_trainer(trainer: Trainer) -> Trace:
    """Runs all the trainer's steps. Every rank must call it, and gets the same result."""
    trace, world, seed = Trace(), trainer.world, trainer.config.debug.seed

    def whole(kind: str) -> dict[str, Tensor]:
        shards = trainer.model.shards if kind == "weight" else trainer.model.trained
        own = {shard.name: shard.gather(getattr(shard, kind)).to("cpu", copy=True) for shard in shards}
        speaks = not any(trainer.model.mesh.storage.get_coordinate() or ())  # one rank of each pipeline position
        return {name: tensor for stage in world.gather(own if speaks else {}) for name, tensor in stage.items()}

    if isinstance(trainer.workload, CustomWorkload) and trainer.workload.has_dropout:  # masks differ between layouts
        trainer.workload.module.eval()
    if trainer.workload.lora:  # a B that was loaded stays as it is
        zeros = [shard for shard in trainer.model.trained if _is_lora_b(shard.name) and not shard.weight.any()]
        initialize(zeros, lambda _: _LORA_B_STD, seed)
    trace.weights = whole("weight")
    watch_choices(trainer)
    for step in range(trainer.config.training.steps):
        note_progress()
        shares = world.gather([float(part) for part in trainer.backward(next(trainer.loader))])
        trace.losses.append(sum(total for total, _ in shares) / sum(tokens for _, tokens in shares))
        if (choices := take_choices(trainer)) is not None:
            trace.choices.append(choices)
        if step == 0:
            trace.gradients = whole("grad")
        trace.grad_norms.append(float(trainer.update()[0]))
        if step == 0:
            trace.clipped = whole("grad")
        trainer.model.zero_grad()
    trainer.loader.close()
    if not trainer.workload.is_custom:
        trace.biases = _merged_biases(world.gather(_copies(trainer.buffers())))
    return trace


def _merged_biases(by_rank: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Returns one copy of each bias. Any difference between the ranks' copies is added, so that it fails the check."""
    biases: dict[str, Tensor] = {}
    for name in {name for rank in by_rank for name in rank}:
        first, *others = (rank[name] for rank in by_rank if name in rank)
        biases[name] = first + sum((other - first).abs() for other in others)
    return biases


def trace_plainly(
    config: JobConfig,
    shape: Shape,
    corpus: Corpus,
    global_batch_size: int,
    device: torch.device,
    dtype: torch.dtype,
    float8: bool = False,
    choices: Sequence[Tensor] = (),
    slack: float = FLOAT32_SLACK,
    frozen_dtype: torch.dtype = torch.float32,
) -> Trace:
    """Trains the textbook way, as a reference: one process, eager mode, whole batches and whole logits, in `dtype`.

    `frozen_dtype` is the type in which the job stores the weights that LoRA freezes.
    """
    training, seed = config.training, config.debug.seed
    model, values, block_names = _plain_start(config, shape, device, dtype)
    if float8:
        unsharded = {"enable_fsdp_float8_all_gather": False}
        convert_to_float8(model, config.quantize.linear.float8.model_copy(update=unsharded))
    stored = getattr(torch, training.dtype)
    kept = torch.float32 if dtype == torch.float64 else stored  # the float64 reference rounds only its initial weights
    lora, everything = resolve_lora(config.lora, shape), {}
    for name, p in model.named_parameters():
        rounded = _cast(values(name, p.shape), frozen_dtype if lora and not p.requires_grad else stored)
        everything[name] = nn.Parameter(_cast(rounded, kept).to(device), p.requires_grad)
    weights = {name: weight for name, weight in everything.items() if weight.requires_grad}
    wholes = [
        Whole(name, weight, stacked_matrices(shape, name), fused_rows(shape, name)) for name, weight in weights.items()
    ]
    update = _plain_update(config, wholes, dtype, block_names)
    loader = TrainLoader(
        corpus, seq_len=training.seq_len, global_batch_size=global_batch_size, dp_rank=0, dp_size=1, seed=seed
    )
    trace = Trace(weights=_copies(everything))
    for step in range(1, training.steps + 1):
        note_progress()
        batch = next(loader)
        if lora and lora.dropout:
            batch = with_dropout_seeds(batch, seed, step, first_row=0)
        loss_tokens = int((batch.labels >= 0).sum())
        inputs: dict[str, Any] = batch.to(device).tensors
        tokens, labels = inputs.pop("tokens"), inputs.pop("labels")
        if isinstance(model, Decoder) and not config.model.is_custom:
            inputs["info"] = BatchInfo(1 / loss_tokens, loss_token_share(batch))
        if config.model.is_custom:
            seed_host_generators(seed, step)
        if choices:
            follow_choices(model, choices[step - 1], slack, device)
        cast = {name: _cast(weight, dtype) for name, weight in everything.items()}
        loss = functional_call(model, cast, (tokens, labels), inputs) / loss_tokens
        grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        gradients = dict(zip(weights, grads, strict=True))
        for name, weight in weights.items():
            weight.grad = gradients[name]
        trace.losses.append(loss.item())
        trace.gradients = trace.gradients or _copies(gradients)
        trace.grad_norms.append(float(nn.utils.clip_grad_norm_(weights.values(), training.max_norm or float("inf"))))
        trace.clipped = trace.clipped or _copies(gradients)
        update(step, config.optimizer.lr * lr_factor(step, training.steps, config.lr_scheduler))
        if isinstance(model, Decoder) and (totals := model.routing_statistics.take()) is not None and not lora:
            update_biases(model, totals[:, 1:])
    loader.close()
    if not config.model.is_custom:
        trace.biases = _copies(dict(model.named_buffers()))
    return trace


def _plain_start(
    config: JobConfig, shape: Shape, device: torch.device, dtype: torch.dtype
) -> tuple[nn.Module, Callable[[str, torch.Size], Tensor], tuple[str, ...]]:
    """Returns the model on the meta device, a function for its initial values, and its blocks' name prefixes."""
    std_of: Callable[[str], float | None]
    if isinstance(shape, CustomShape):
        own = CustomWorkload(config, shape, device, dtype)
        own.reset_buffers(device, widened=dtype == torch.float64)
        model, std_of, given, names = own.module, own.initial_std, own.initial_values, own.block_names
        if own.has_dropout:
            model.eval()
    else:
        (model, std_of), given, names = plain_model(shape), {}, Workload.block_names
        model.build_position_tables(range(config.training.seq_len), device, torch.promote_types(dtype, torch.float32))
        force_load_balance(model, config.debug.moe_force_load_balance)
        if isinstance(model, Decoder):
            reset_biases(model, device)
            given = _add_random_adapters(model, config)

    def values(name: str, size: torch.Size) -> Tensor:
        return given[name] if name in given else draw_rows(name, size, range(size[0]), std_of(name), config.debug.seed)

    return model, values, names


def _add_random_adapters(model: Decoder, config: JobConfig) -> dict[str, Tensor]:
    """Adds the job's adapters, if it has any, and returns their initial values."""
    if (lora := resolve_lora(config.lora, model.shape)) is None:
        return {}
    with torch.device("meta"):
        add_adapters(model, model.shape, lora)
    values = {}
    for name, std in initial_stds(lora.adapters(model.shape)).items():
        size = model.get_parameter(name).shape
        values[name] = draw_rows(
            name, size, range(size[0]), _LORA_B_STD if _is_lora_b(name) else std, config.debug.seed
        )
    return values


def _is_lora_b(name: str) -> bool:
    return name.endswith("lora_b")


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@dataclass
class Whole:
    """An unsharded parameter, with the interface that `ShardOptimizer` expects."""

    name: str
    weight: nn.Parameter
    stacked: int = 0
    fused_rows: tuple[int, ...] = ()

    @property
    def grad(self) -> Tensor:
        assert self.weight.grad is not None
        return self.weight.grad

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def device_type(self) -> str:
        return self.weight.device.type

    @staticmethod
    def map_whole(
        pieces: Sequence["Whole"], piece_of: Callable[["Whole"], Tensor], function: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple["Whole", Tensor]]:
        return ((one, torch.cat([*map(function, piece_of(one).chunk(one.stacked or 1))])) for one in pieces)


def _plain_update(
    config: JobConfig, wholes: list[Whole], dtype: torch.dtype, block_names: tuple[str, ...]
) -> Callable[[int, float], None]:
    settings, stored = config.optimizer, config.training.dtype
    if settings.name == "Muon" or settings.state_dtype != stored:  # torch.optim has no equivalent of these
        ours = ShardOptimizer(wholes, settings, dtype, block_names)
        return lambda step, lr: ours.step(step, lr, torch.ones(()), muon_learning_rate(step, config))
    decayed = [whole.weight for whole in wholes if not is_spared(whole.name, settings.no_decay)]
    spared = [whole.weight for whole in wholes if is_spared(whole.name, settings.no_decay)]
    theirs = getattr(torch.optim, settings.name)(
        [{"params": decayed}, {"params": spared, "weight_decay": 0.0}],
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        foreach=False,
    )

    def update(_step: int, lr: float) -> None:
        for group in theirs.param_groups:
            group["lr"] = lr
        theirs.step()

    return update
