"""Shows a run over all its launches, for `titan status` and `titan report`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from titan.report.document import Block, Items, Paragraph, Table
from titan.report.plots import Plot, Series
from titan.results.launches import RunLaunch
from titan.results.whole_run import WholeRun
from titan.spec.lists import join_limited
from titan.spec.save_interval import SaveAdvice

_TIMES = ("total_s", "productive_s", "goodput", "lost_s", "device_hours", "kwh", "kwh_share", "save_advice")


def as_json(run: WholeRun) -> dict[str, Any]:
    advice = run.save_advice()
    figures = {
        "state": run.state,
        "step": run.step,
        "steps": run.steps,
        "target": run.target,
        "launches": [_launch_json(launch, kept) for launch, kept in zip(run.launches, run.kept_steps, strict=True)],
        "failures": [_failure_json(launch) for launch in run.failed],
        "left_out": _left_out(run),
        "total_s": run.total_s,
        "productive_s": run.productive_s,
        "goodput": run.goodput,
        "lost_s": run.lost_s,
        "device_hours": run.device_hours,
        "kwh": run.kwh,
        "kwh_share": run.kwh_share,
        "save_advice": advice.figures() if advice else None,
    }
    return figures if run.is_timed else figures | dict.fromkeys(_TIMES)


def _launch_json(launch: RunLaunch, kept: range) -> dict[str, Any]:
    return {
        "id": launch.record.id,
        "status": _status(launch),
        "began_at": _time(launch.began_at).isoformat(timespec="milliseconds"),
        "seconds": None if launch.record.stand_in else launch.ended_at - launch.began_at,
        "ranks": launch.ranks,
        "nodes": launch.record.environment.get("nodes"),
        "first_step": launch.first_step or None,
        "last_step": launch.step if launch.first_step else None,
        "kept_steps": len(kept),
    }


def _failure_json(launch: RunLaunch) -> dict[str, Any]:
    assert launch.failure is not None
    at = _time(launch.ended_at).isoformat(timespec="milliseconds")
    return {**asdict(launch.failure), "launch": launch.record.id, "at": at, "after_step": launch.step}


def _left_out(run: WholeRun) -> list[Any]:
    """Each launch's record lists the steps that `training.on_spike` left out in the whole run so far."""
    started = [launch for launch in run.launches if launch.first_step]
    return list(started[-1].record.summary.get("left_out", ())) if started else []


def _status(launch: RunLaunch) -> str:
    return "failed" if launch.record.status == "running" and not launch.is_running else launch.record.status


def as_blocks(run: WholeRun) -> list[Block]:
    length = f" of {run.steps:,}" if run.steps else ""
    counts = f"{_count(len(run.launches), 'launch', 'launches')} and {_count(len(run.failed), 'failure', 'failures')}"
    blocks: list[Block] = [Paragraph(f"{run.state.capitalize()} at step {run.step:,}{length}, with {counts}.")]
    blocks += _target(run)
    if run.is_timed:
        blocks += _account(run)
    blocks.append(_launch_table(run))
    if run.failed:
        numbers = {launch.record.id: number for number, launch in enumerate(run.launches, 1)}
        blocks.append(Items([f"launch {numbers[launch.record.id]}: {launch.failure}" for launch in run.failed]))
    if left_out := _left_out(run):
        steps = join_limited([f"{one['step']:,}" for one in left_out], 8, ", ")
        blocks.append(Paragraph(f"training.on_spike left out batches because of step {steps}; --json lists them."))
    if run.is_timed and (advice := run.save_advice()):
        blocks.append(Paragraph(f"Measured so far: {advice_text(advice)}"))
    if (losses := run.losses) and run.is_timed:
        curve = Series("the whole run", list(losses), list(losses.values()))
        blocks.append(Plot("whole-run-loss", "Training loss over all launches", "Step", "Loss", [curve]))
    return blocks


def _target(run: WholeRun) -> list[Block]:
    if (target := run.target) is None:
        return []
    name, tokens, seconds = f"target loss of {target['loss']:g}", target["tokens_to_target"], target["time_to_target_s"]
    if tokens is not None and seconds is not None:
        return [Paragraph(f"It reached its {name} after {tokens:,.0f} tokens, in {duration_text(seconds)}.")]
    return [Paragraph(f"It missed its {name}." if run.state == "finished" else f"It has not reached its {name} yet.")]


def _account(run: WholeRun) -> list[Block]:
    energy = "no energy was measured"
    if run.kwh is not None:
        energy = f"the GPUs drew {run.kwh:,.3g} kWh in the {run.kwh_share:.0%} of those that were measured"
    summary = (
        f"Goodput {run.goodput:.1%} of {duration_text(run.total_s)}. {run.device_hours:,.3f} device-hours; {energy}."
    )
    parts = [("training that was kept", run.productive_s), *sorted(run.lost_s.items(), key=lambda pair: -pair[1])]
    rows = [
        [cause.replace("_", " "), duration_text(seconds), f"{seconds / run.total_s:.1%}"]
        for cause, seconds in parts
        if seconds > 0.0005 * run.total_s
    ]
    return [Paragraph(summary), Table(["Spent on", "Time", "Share"], rows)]


def _launch_table(run: WholeRun) -> Table:
    rows = []
    for number, (launch, kept) in enumerate(zip(run.launches, run.kept_steps, strict=True), 1):
        failure = launch.failure
        rows.append(
            [
                str(number),
                launch.record.id,
                duration_text(launch.ended_at - launch.began_at) if run.is_timed else "-",
                str(launch.ranks or "-"),
                f"{kept[0]:,} to {kept[-1]:,}" if kept else "-",
                failure.kind if failure else _status(launch),
                join_limited(failure.hosts, 4, ", ") if failure and failure.hosts else "-",
            ]
        )
    return Table(["", "Launch", "Time", "Ranks", "Steps kept", "End", "Hosts at fault"], rows)


def advice_text(advice: SaveAdvice) -> str:
    """Returns the advice as sentences that follow a colon."""
    return (
        f"a failure every {duration_text(advice.mtbf_s)}, {duration_text(advice.save_s)} for a save and "
        f"{duration_text(advice.restart_s)} for a restart. Then checkpoint.interval_minutes = "
        f"{float(f'{advice.interval_s / 60:.2g}'):g} loses least, for a predicted goodput of "
        f"{advice.goodput_at(advice.interval_s):.1%}."
    )


def duration_text(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 3), ("h", 3600, 2), ("min", 60, 5)):
        if seconds >= least * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"


def _count(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
