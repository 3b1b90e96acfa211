"""Renders the result of `titan tune` as tables and as JSON."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from titan.report.document import Block, Items, Paragraph, Table, number
from titan.results import stats
from titan.spec.hardware import GIB
from titan.spec.overrides import override_words
from titan.tune.results import Entry, Tuning


def as_json(tuning: Tuning, notes: Sequence[str], job_file: Path, command: str) -> dict[str, Any]:
    gain = None
    if tuning.gain and tuning.finalist:
        gain = {
            "candidate": tuning.finalist.name,
            "verdict": stats.verdict(tuning.gain, True),
            "ratio": tuning.gain.value,
            "interval": tuning.gain.interval,
            "launches": len(tuning.finalist.final),
        }
    return {
        "winner": tuning.winner and tuning.winner.name,
        "changed": tuning.winner not in (None, tuning.current),
        "gain": gain,
        "config": str(job_file) if tuning.winner else None,
        "command": command if tuning.winner else None,
        "notes": list(notes),
        "candidates": [
            {
                "name": entry.name,
                "overrides": entry.settings,
                "layout": asdict(entry.layout),
                "status": entry.status,
                "reason": entry.reason,
                "launches": len(entry.screening_runs + entry.final),
                "predicted": _figures(entry.predicted_speed, entry.predicted_memory_bytes),
                "measured": _figures(entry.speed, entry.memory_bytes),
            }
            for entry in (tuning.current, *tuning.challengers)
        ],
    }


def _figures(speed: float | None, memory_bytes: float | None) -> dict[str, float | None] | None:
    return None if speed is None else {"tokens_per_s_per_device": speed, "peak_memory_bytes": memory_bytes}


def conclusion(tuning: Tuning) -> str:
    """Says in one or two sentences which settings won, and by how much."""
    current, winner, finalist, gain = tuning.current, tuning.winner, tuning.finalist, tuning.gain
    if winner is None:
        return "Neither the current settings nor any candidate ran."
    if not current.screening_runs:
        return (
            f"The current settings do not run, so there is no gain to measure. The fastest that runs is {winner.name}."
        )
    if finalist is None or gain is None or gain.interval is None:
        if current.status != "measured":
            cause = "they failed in the final comparison"
        elif tuning.challengers:
            cause = "no other candidate ran to the end"
        else:
            cause = "there is no other candidate"
        return f"No gain is proven, and the current settings are kept: {cause}."
    low, high = gain.interval
    interval = "unbounded" if high > 1e4 * low else f"{low - 1:+.1%} to {high - 1:+.1%}"
    size = f"{gain.value - 1:+.1%} (95% interval: {interval}), from {len(finalist.final)} new launches of each"
    if winner is finalist:
        return f"Candidate {finalist.name} wins. Its gain over the current settings is {size}."
    return f"No gain is proven, and the current settings are kept. The best candidate, {finalist.name}, gave {size}."


def as_blocks(tuning: Tuning, notes: Sequence[str], job_file: Path, command: str) -> list[Block]:
    entries = [tuning.current, *tuning.challengers]
    header = [
        "",
        "Layout",
        "Local batch",
        "Activation checkpointing",
        "Predicted tokens/s/device",
        "Measured",
        "Predicted GiB",
    ]
    blocks: list[Block] = [
        Table([*header, "Measured", "Launches", "Outcome"], [_row(tuning, entry) for entry in entries])
    ]
    if tuning.challengers:
        changes = [[entry.name, shlex.join(override_words(entry.settings))] for entry in tuning.challengers]
        blocks.append(Table(["", "Overrides"], changes))
    faults = [f"{entry.name}: {entry.reason}" for entry in entries if entry.status in ("failed", "other_loss")]
    if faults or notes:
        blocks.append(Items([*faults, *notes]))
    blocks.append(Paragraph(conclusion(tuning)))
    return [*blocks, Paragraph(f"Wrote {job_file}. To train:"), Paragraph(command)] if tuning.winner else blocks


def _outcome(tuning: Tuning, entry: Entry) -> str:
    losses = {"oom": "out of memory", "failed": "failed", "other_loss": "different loss", "dropped": entry.reason}
    if entry.status in losses:
        return losses[entry.status]
    if entry is tuning.winner:
        return "kept" if entry is tuning.current else "winner"
    return "finalist" if entry is tuning.finalist else ""


def _row(tuning: Tuning, entry: Entry) -> list[str]:
    return [
        entry.name,
        entry.layout.describe(),
        str(entry.layout.local_batch_size),
        entry.recomputation,
        *(number(speed, ",.0f") for speed in (entry.predicted_speed, entry.speed)),
        *(number(size and size / GIB, ",.2f") for size in (entry.predicted_memory_bytes, entry.memory_bytes)),
        str(len(entry.screening_runs + entry.final)),
        _outcome(tuning, entry),
    ]
