"""Writes the records of runs that validate, for the tests of the quality metrics."""

import json
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

from tests.bench.records import record

LOSS, TOKENS, TIME = "validation_loss", "tokens_to_target", "time_to_target_s"
STEP_TOKENS = 16 * 2048
STEPS, EVERY, TARGET = 200, 2, 3.0
MISS, DIVERGES, TIMES_OUT = "miss", "not_finite", "timeout"

_launches = count()


def write_launch(folder: Path, seed: int, step_s: float = 1.0, first: int = 1, last: int = STEPS, **changes) -> Path:
    """Writes a launch that trains the steps `first` to `last`. Each one starts later than the one before."""
    number = next(_launches)
    windows = [
        {"step": step, "loss": 10 / step, LOSS: 3 + 10 / step, "tokens_seen": step * STEP_TOKENS, "elapsed_s": step * step_s}
        for step in range(first + EVERY - 1, last + 1, EVERY)
    ]  # fmt: skip
    fields = {
        "id": str(number),
        "started_at": (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=number)).isoformat(),
        "windows": windows[-3:],
        "config__debug__seed": seed,
        "config__validation__enable": True,
        "config__validation__freq": EVERY,
        "applied__first_step": first,
        "applied__validation_fingerprint": "abc",
        "summary__steps": last - first + 1,
        "summary__tokens_seen": last * STEP_TOKENS,
        "summary__validation_tokens": 4096,
        "summary__clock_began_at": 1000.0 + number,
    }
    path = folder / "runs" / f"{number:06}" / "run.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(record(100 / step_s, **fields | changes)))
    return path


def failure(kind: str) -> dict:
    return {"status": "failed", "error": "it failed", "failure": {"kind": kind, "cause": "it failed"}}


def write_losses(folder: Path, losses, seeds=None, **changes) -> Path:
    """Writes a run without a target for each of `losses`: a number, or DIVERGES."""
    for seed, loss in zip(seeds or count(), losses, strict=False):
        outcome = failure(loss) if loss == DIVERGES else {"summary__validation_loss": loss}
        write_launch(folder, seed, **outcome | changes)
    return folder


def write_targets(folder: Path, outcomes, seeds=None, step_s: float = 1.0, **changes) -> Path:
    """Writes a run for each of `outcomes`: the step that reached the target, or MISS, DIVERGES or TIMES_OUT."""
    for seed, outcome in zip(seeds or count(), outcomes, strict=False):
        fields = {
            "config__validation__target_loss": TARGET,
            "summary__tokens_to_target": None,
            "summary__time_to_target_s": None,
            "summary__validation_loss": TARGET + 0.1,
        }
        if isinstance(outcome, int):
            fields |= {
                "last": outcome,
                "summary__tokens_to_target": outcome * STEP_TOKENS,
                "summary__time_to_target_s": outcome * step_s,
                "summary__validation_loss": TARGET - 0.01,
            }
        elif outcome != MISS:
            fields |= failure(outcome) | {"last": 20}
        write_launch(folder, seed, step_s, **fields | changes)
    return folder
