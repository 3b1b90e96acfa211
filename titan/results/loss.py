"""Judges whether two sets of training runs follow the same loss curve, up to rounding errors.

Early steps must agree almost exactly. Training then amplifies rounding errors, so later steps are averaged over longer
spans and get a wider tolerance. Curves are compared only if their seed, data, model and schedule are the same.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from titan.results.groups import facts_of
from titan.results.migration import first_step
from titan.results.read import LATENCIES, MEMORY, THROUGHPUT, is_number
from titan.spec.errors import TitanError
from titan.spec.record import RunRecord

LOSS = "loss"
LAUNCH_METRICS = (THROUGHPUT, MEMORY, *LATENCIES, LOSS)  # of training; `quality.py` has those of a whole run
# The tolerance for early steps, as a share of the loss.
ROUNDING = {"float32": 5e-5, "bfloat16": 2e-3, "float8": 1e-2}
# Errors grow as the weights move. Steps count as early up to this number, and up to this sum of learning rates.
EARLY_STEPS, EARLY_LR_SUM = 20, 0.1
# Later, even float32 curves can differ by percents. The tolerance adds these shares of the loss and of its fall so far.
LATE_LOSS, LATE_FALL = 0.01, 0.1
_SPAN_GROWTH = 1.25  # a late span ends this many times as far into the run as it begins, which averages out spikes

# The facts that two runs must share for their curves to agree.
_NEEDED = ("debug.seed", "applied.data_fingerprint", "applied.layout.global_batch_size")
_DEFINING = (
    *_NEEDED,
    "applied.trainer",
    "applied.phases",
    "applied.tokenizer_fingerprint",
    "applied.layout.seq_len",
    "applied.first_step",
    "applied.shape.",
    "applied.weights_dtype",
    "debug.moe_force_load_balance",
    "optimizer.name",
    "checkpoint.initial_load_",
    "applied.lora.",
    "lora.initial_load_path",
)
_MODEL = ("model.name", "model.args", "applied.model_code")
# The facts that decide which rows share a batch, and which random numbers they get.
_SPLIT = ("applied.layout.", "applied.device", "applied.compiled")
_TYPES = ("applied.dtype", "applied.weights_dtype", "optimizer.state_dtype", "training.mixed_precision_reduce")

_Facts = tuple[tuple[str, str], ...]


class CannotJudge(TitanError):
    """Raised if two curves need not agree, so that a difference between them proves nothing."""


@dataclass(frozen=True)
class Gap:
    """The mean loss of A and of B over a span of steps, and the difference that rounding may explain."""

    first_step: int
    last_step: int
    a: float
    b: float
    allowed: float

    @property
    def share(self) -> float:
        """The share of the tolerance that the difference uses."""
        return abs(self.b - self.a) / self.allowed

    @property
    def changed(self) -> bool:
        return self.share > 1

    def describe(self) -> str:
        one_step = self.first_step == self.last_step
        where = f"step {self.last_step}" if one_step else f"steps {self.first_step} to {self.last_step}"
        sizes = f"{self.b - self.a:+.2g} at {where}, where rounding explains {self.allowed:.2g}"
        return f"the curve changed: {sizes}" if self.changed else f"nearest to its limit: {sizes}"


@dataclass(frozen=True)
class _Curve:
    identity: _Facts  # curves with the same identity should agree
    split: _Facts  # the layout, if the model's dropout or state may depend on it
    rounding: float
    edges: tuple[int, ...]  # the step before the first, then each window's last
    losses: tuple[float, ...]
    rates: tuple[float, ...]  # the learning rates; empty in a record that was trimmed for publishing


def loss_gap(a: Sequence[RunRecord], b: Sequence[RunRecord], any_model: bool = False) -> Gap:
    """Returns the largest gap between a launch of B and its nearest launch in A. Raises `CannotJudge`.

    The records must have passed through `migrate_record`.
    """
    baselines, candidates = _curves(a, "A", any_model), _curves(b, "B", any_model)
    shared = [identity for identity in candidates if identity in baselines]
    unmatched = [identity for identity in candidates if identity not in baselines]
    if not shared:
        raise CannotJudge(_difference(dict(next(iter(baselines))), dict(unmatched[0])))
    nearest = [
        min(((_gap(x, y), x.split == y.split) for x in baselines[identity]), key=lambda pair: pair[0].share)
        for identity in shared
        for y in candidates[identity]
    ]
    gap, same_split = max(nearest, key=lambda pair: (pair[0].changed and pair[1], pair[0].share))
    if gap.changed and not same_split:
        raise CannotJudge(
            "the loss curves diverge, but this model's dropout or state may depend on the layout",
            remedy="use one layout",
        )
    if gap.changed:
        if missing := [key for key in _NEEDED if any(key not in dict(identity) for identity in shared)]:
            raise CannotJudge(
                f"the loss curves diverge, and the records have no {missing[0]} to show that they should agree"
            )
        own = (_gap(x, y) for x, *others in (baselines[identity] for identity in shared) for y in others)
        if any(2 * one.share > gap.share and one.changed for one in own):
            raise CannotJudge(
                "the launches of A differ about as much among themselves", remedy="set debug.deterministic"
            )
    elif unmatched:
        difference = _difference(dict(shared[0]), dict(unmatched[0]))
        raise CannotJudge(f"a launch of B has no launch in A with the same settings: {difference}")
    return gap


def final_loss(record: RunRecord) -> float | None:
    """Returns the loss of the last log window, or None if it is not a positive number."""
    loss = record.windows[-1].get("loss") if record.windows else record.summary.get("final_loss")
    return float(loss) if loss is not None and is_number(loss) and loss > 0 else None


def why_losses_differ(a: RunRecord, b: RunRecord) -> str:
    """Returns the first setting, other than the seed, that may give two runs different losses, or ""."""
    x, y = (_identity(facts_of(record), any_model=False) | {"debug.seed": ""} for record in (a, b))
    return _difference(x, y) if x != y else ""


def same_model(a: RunRecord, b: RunRecord) -> bool:
    x, y = ({k: v for k, v in facts_of(one).items() if k.startswith(("applied.shape.", *_MODEL))} for one in (a, b))
    return x == y


def _difference(x: dict[str, str], y: dict[str, str]) -> str:
    key = next(key for key in x | y if x.get(key) != y.get(key))
    return f"{key} is {x.get(key, 'unset')} against {y.get(key, 'unset')}"


def _identity(facts: dict[str, str], any_model: bool) -> dict[str, str]:
    prefixes = _DEFINING + _MODEL if any_model else _DEFINING
    identity = {key: value for key, value in facts.items() if key.startswith(prefixes)}
    identity["the schedule's length"] = facts.get("lr_scheduler.total_steps") or facts.get("training.steps", "unset")
    return identity


def _curves(records: Sequence[RunRecord], side: str, any_model: bool) -> dict[_Facts, list[_Curve]]:
    """Returns the curves by their identity. Equal curves, such as repeats on a CPU, count once."""
    found = defaultdict(list)
    with_curves = [record for record in records if record.windows] or records  # published repeats have none
    for curve in dict.fromkeys(_curve(record, side, any_model) for record in with_curves):
        found[curve.identity].append(curve)
    return dict(found)


def _curve(record: RunRecord, side: str, any_model: bool) -> _Curve:
    facts = facts_of(record)
    windows = record.windows
    steps, losses, rates = ([row.get(key) for row in windows] for key in ("step", "loss", "lr"))
    start = first_step(record)
    if not (windows and all(map(is_number, [start, *steps, *losses])) and np.all(np.diff([start - 1, *steps]) > 0)):
        raise CannotJudge(f"a record of {side} has no whole loss curve")
    # titan's decoders have neither dropout nor state. For other models, the record does not tell.
    is_decoder = "applied.shape.n_kv_heads" in facts
    split = {key: value for key, value in facts.items() if key.startswith(_SPLIT) and not is_decoder}
    precision = "float32"
    if record.applied.get("float8_layers"):
        precision = "float8"
    elif any(facts.get(key, "float32") != "float32" for key in _TYPES):
        precision = "bfloat16"
    return _Curve(
        identity=tuple(sorted(_identity(facts, any_model).items())),
        split=tuple(sorted(split.items())),
        rounding=ROUNDING[precision],
        edges=tuple(np.array([start - 1, *steps], dtype=int).tolist()),
        losses=tuple(np.array(losses, dtype=float).tolist()),
        rates=tuple(np.array(rates, dtype=float).tolist()) if all(map(is_number, rates)) else (),
    )


def _gap(x: _Curve, y: _Curve) -> Gap:
    """Returns the span of steps in which the two curves use the most of their tolerance."""
    edges = np.intersect1d(x.edges, y.edges)
    if len(edges) < 2 or edges[-1] - edges[0] < 2 < min(x.edges[-1], y.edges[-1]) - edges[0]:
        raise CannotJudge("their log windows end at different steps", remedy="give both one metrics.log_freq")
    done = edges - edges[0]
    sums_x, sums_y = _sums(x, x.losses, edges), _sums(y, y.losses, edges)
    with_rates, strict = [one for one in (x, y) if one.rates], done <= EARLY_STEPS
    if with_rates:
        strict &= (_sums(with_rates[0], with_rates[0].rates, edges) <= EARLY_LR_SUM) | (done <= 1)
        rates = [np.interp(edges, one.edges[1:], one.rates) for one in with_rates]
        # Where the learning rates differ, amplified rounding does not explain a difference.
        strict |= ~np.isclose(rates[0], rates[-1], atol=0)
    gaps, begin = [], 0
    for end in range(1, len(edges)):
        if strict[end] or done[end] >= _SPAN_GROWTH * done[begin] or end == len(edges) - 1:
            a, b = (float((sums[end] - sums[begin]) / (done[end] - done[begin])) for sums in (sums_x, sums_y))
            # Near zero, a loss is a difference of larger numbers and has their rounding.
            size = max(abs(a), 1)
            late = 0 if strict[end] else LATE_LOSS * size + LATE_FALL * max(x.losses[0] - a, 0)
            gaps.append(Gap(int(edges[begin]) + 1, int(edges[end]), a, b, max(x.rounding, y.rounding) * size + late))
            begin = end
    return max(gaps, key=lambda gap: gap.share)


def _sums(curve: _Curve, values: Sequence[float], edges: np.ndarray) -> np.ndarray:
    """Returns the running sum of a per-window value over the steps up to each of `edges`."""
    return np.interp(edges, curve.edges, np.cumsum([0, *np.multiply(values, np.diff(curve.edges))]))
