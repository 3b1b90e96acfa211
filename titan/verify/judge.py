"""Verifies a config's layout and optimizations against one plain float64 process.

Both train a scaled-down model for a few steps. Their initial weights, gradients and losses must agree within a
tolerance, which is wider under reduced precision.
"""

import logging
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from titan.data.corpus import Corpus
from titan.kernels.choose import choose_attention
from titan.runtime.dtypes import compute_dtype, dtype_name
from titan.runtime.supervised import run_supervised
from titan.runtime.world import World
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.layout import resolve_layout
from titan.spec.load import with_overrides
from titan.spec.pipeline import split_stages
from titan.spec.shapes import DecoderShape, Shape, WordShape
from titan.spec.stand_in import is_stand_in
from titan.train.agreement import job_facts, shape_facts
from titan.train.build import build_trainer
from titan.verify.routing import FLOAT32_SLACK, REDUCED_SLACK
from titan.verify.small_decoder import small_decoder
from titan.verify.trace import Trace, trace_plainly, trace_trainer
from titan.workloads.custom.importing import explained

log = logging.getLogger(__name__)

STEPS = 5
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
# Under reduced precision, the tolerance is this many times the error of plain eager mode in that precision.
HEADROOM = 3
# The errors of single tokens can almost cancel in the mean loss, so its tolerance has a lower bound.
REDUCED_LOSS_FLOOR = 2e-3
_WIDEST_FLOAT32, _WIDEST_REDUCED = 1e-3, 0.1  # the upper bounds on the tolerances of a user's model
_LARGEST_MODEL, _LONGEST_SEQUENCE = 10_000_000, 128
_LARGEST_CUSTOM_MODEL = 100_000_000  # titan cannot scale one down, and its traces take about 100 bytes per parameter


@dataclass(frozen=True)
class Check:
    what: str  # "initial value", "gradient", "clipped gradient" or "loss"
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def scale_down(config: JobConfig, shape: Shape, world_size: int) -> tuple[JobConfig, Shape]:
    """Returns a short job with the same layout and optimizations, on a model that fits one process in float64."""
    layout = resolve_layout(config, world_size)
    split = layout.tp * layout.cp
    if isinstance(shape, WordShape):
        # Dropout masks differ between layouts. With fewer ReLUs, rounding is less likely to move an input across zero.
        width, ffn_dim = min(shape.dim, 32 * (shape.n_heads or 1)), shape.ffn_dim and min(shape.ffn_dim, 16)
        shape = replace(shape, dim=width, ffn_dim=ffn_dim, vocab_size=min(shape.vocab_size, 257), dropout=0.0)
    elif isinstance(shape, DecoderShape) and shape.parameters > _LARGEST_MODEL:
        shape = small_decoder(shape, layout, len(split_stages(shape, config.parallelism, layout)))
    seq_len = min(layout.seq_len, -(-_LONGEST_SEQUENCE // split) * split)
    if isinstance(shape, DecoderShape) and seq_len <= shape.sliding_window < layout.seq_len:
        shape = replace(shape, sliding_window=seq_len // 3)  # so that it still masks something
    rows = 2 * layout.pp * config.parallelism.pipeline_parallel_microbatch_size
    local_batch = min(layout.local_batch_size, rows)
    overrides = {
        "model.tokenizer_path": "builtin",
        "training.dataset": "builtin" if config.model.document_masking and not config.is_chat else "synthetic",
        "training.dataset_path": None,
        "training.steps": STEPS,
        "training.seq_len": seq_len,
        "training.local_batch_size": local_batch,
        "training.global_batch_size": local_batch * layout.dp * min(layout.accumulation, 2),
        # Low enough that clipping takes place, unless it is off.
        "training.max_norm": min(config.training.max_norm, 0.1),
        "lr_scheduler.warmup_steps": 2,
        "lr_scheduler.total_steps": None,
        "metrics.warmup_steps": None,
        "validation.enable": False,
        "validation.holdout": 0,
        "training.add_bos": True,
        "training.add_eos": True,
        "training.mixture": (),
        "training.phases": (),
    }
    return with_overrides(config, overrides), shape


def relative_error(value: Tensor, reference: Tensor, whole: float = 0.0) -> float:
    """Returns the error's norm divided by the reference's norm.

    A reference that is tiny beside `whole`, the norm of all tensors, is only rounding noise; the gradient of a key bias
    is one. Its error is divided by `whole`.
    """
    size = float(reference.double().norm())
    return float((value.double() - reference.double()).norm()) / max(whole if size < 1e-7 * whole else size, 1e-30)


def _errors(trace: Trace, reference: Trace) -> dict[tuple[str, str], float]:
    """Returns each error, causes first: a wrong gradient also makes the clipped gradient and the loss wrong."""
    errors: dict[tuple[str, str], float] = {}
    for kind, what in (("weights", "initial value"), ("gradients", "gradient"), ("clipped", "clipped gradient")):
        expected = getattr(reference, kind)
        whole = math.hypot(*(float(tensor.double().norm()) for tensor in expected.values()))
        errors |= {
            (what, name): relative_error(getattr(trace, kind)[name], one, whole) for name, one in expected.items()
        }
    errors |= {
        ("balancing bias", name): relative_error(trace.biases[name], one) for name, one in reference.biases.items()
    }
    pairs = enumerate(zip(trace.losses, reference.losses, strict=True), 1)
    return errors | {("loss", f"step {step}"): abs(loss - expected) for step, (loss, expected) in pairs}


def judge(
    trace: Trace, reference: Trace, plain_reduced: Trace | None = None, loss_floor: float = REDUCED_LOSS_FLOOR
) -> list[Check]:
    """Compares `trace` with `reference`. The errors of a plain run in lower precision widen the limits."""
    limits = {"initial value": 0.0, "gradient": GRADIENT_TOLERANCE, "clipped gradient": GRADIENT_TOLERANCE}
    limits["balancing bias"] = GRADIENT_TOLERANCE
    plain_errors = {} if plain_reduced is None else _errors(plain_reduced, reference)
    loss_limits = [HEADROOM * error for (what, _), error in plain_errors.items() if what == "loss"]
    limits["loss"] = max(loss_floor, *loss_limits) if plain_errors else LOSS_TOLERANCE
    return [
        Check(what, name, error, max(limits[what], HEADROOM * plain_errors.get((what, name), 0.0)))
        for (what, name), error in _errors(trace, reference).items()
    ]


def _references_of_a_users_model(
    plain: tuple[JobConfig, Shape, Corpus, int], device: torch.device, job_dtype: torch.dtype
) -> tuple[torch.dtype, Trace, Trace]:
    """Returns the reference's dtype, the reference, and a plain run in the job's dtype.

    The plain run is needed even in float32, because the rounding errors of a user's model are not known.
    """
    with explained(plain[0].model.name, "its plain run"):
        reduced = trace_plainly(*plain, device, job_dtype)
    try:
        double = trace_plainly(*plain, torch.device("cpu"), torch.float64)
        if job_dtype != torch.float32 or HEADROOM * max(_errors(reduced, double).values()) <= _WIDEST_FLOAT32:
            return torch.float64, double, reduced
        cause = "gives other results in float64, as with an epsilon that follows the type"
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = f"does not run in float64 on the CPU ({error})"
    log.warning(f"the model {cause}, so the reference is in float32")
    with explained(plain[0].model.name, "its plain run"):
        single = reduced if job_dtype == torch.float32 else trace_plainly(*plain, device, torch.float32)
    return torch.float32, single, reduced


def verify(config: JobConfig, shape: Shape, world: World) -> dict[str, Any] | None:
    """Verifies the job. Every rank must call it; rank 0 gets the result, and the others get None."""
    small, small_shape = scale_down(config, shape, world.size)
    # Check the attention kernel that the full-size model would use.
    layout, dtype = resolve_layout(config, world.size), compute_dtype(config.training, world.device.type)
    attention = choose_attention(config, shape, layout, world, dtype) if isinstance(shape, DecoderShape) else None
    if attention is not None:
        small = with_overrides(small, {"training.attention_backend": attention})
    trainer = build_trainer(small, world, small_shape)
    if (parameters := trainer.workload.shape.parameters) > _LARGEST_CUSTOM_MODEL and trainer.workload.is_custom:
        raise ConfigError(
            f"{config.model.name} has {parameters:,} parameters, past the {_LARGEST_CUSTOM_MODEL:,} that verify takes; "
            "make it smaller through the keys that it reads, such as --model.n_layers 2"
        )
    trace = trace_trainer(trainer)
    again = trace_trainer(build_trainer(small, world, small_shape))
    if world.rank != 0:
        return None
    if is_stand_in(world.device.type):
        return {"passed": False, "stand_in": True, "layout": trainer.layout.describe(), "checks": []}
    float8 = "float8" in config.model.converters
    plain = (small, trainer.workload.shape, trainer.corpus, trainer.layout.global_batch_size)
    # Reducing gradients in bfloat16 loses as much precision as computing in it.
    job_dtype = torch.bfloat16 if config.training.mixed_precision_reduce == "bfloat16" else trainer.dtype
    reduced_precision = float8 or job_dtype != torch.float32
    reduced: Trace | None
    if trainer.workload.is_custom:
        reference_dtype, reference, reduced = _references_of_a_users_model(plain, world.device, job_dtype)
    else:
        slack = REDUCED_SLACK if reduced_precision else FLOAT32_SLACK
        run = partial(trace_plainly, *plain, choices=trace.choices, slack=slack, frozen_dtype=trainer.dtype)
        reference_dtype = torch.float64
        reference = run(torch.device("cpu"), reference_dtype)
        reduced = run(world.device, job_dtype, float8) if reduced_precision else None
    checks = judge(trace, reference, reduced, REDUCED_LOSS_FLOOR if reduced_precision else LOSS_TOLERANCE)
    if trainer.workload.is_custom:  # a nondeterministic model must not widen its own limits
        ceiling = _WIDEST_REDUCED if reduced_precision else _WIDEST_FLOAT32
        checks = [replace(check, limit=min(check.limit, ceiling)) for check in checks]
    difference = max(_errors(again, trace).values())
    first_failed = next((check for check in checks if not check.passed), None)
    return {
        "passed": first_failed is None and not (config.debug.deterministic and difference != 0),
        "first_off": first_failed and asdict(first_failed),
        "repeatable": difference == 0,
        "repeat_difference": difference,
        "layout": trainer.layout.describe(),
        "dtype": dtype_name(trainer.dtype) + (" with float8 matmuls" if float8 else ""),
        "reference_dtype": dtype_name(reference_dtype),
        "attention_backend": trainer.workload.attention_backend,
        "judged_against_plain_eager": reduced is not None,
        "scaled_down": small_shape != shape,
        "shape": asdict(trainer.workload.shape),
        "dropout_off": isinstance(shape, WordShape) or getattr(trainer.workload, "has_dropout", False),
        "seq_len": small.training.seq_len,
        "checks": [asdict(check) | {"passed": check.passed} for check in checks],
    }


def verify_rank(config: JobConfig, shape: Shape) -> dict[str, Any] | None:
    """Joins the job and verifies it, under a watchdog. Returns the result on rank 0, and None on the others."""
    facts = {**job_facts(config), **shape_facts(shape)}
    limit = (config.comm.init_timeout_seconds, "comm.init_timeout_seconds")
    return run_supervised(partial(verify, config, shape), config.job.device, facts, *limit)
