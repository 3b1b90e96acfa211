"""Derives the events of a run's log from its records. Nothing else decides what a log says."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple

from titan.mlperf.runs import TimedRun
from titan.mlperf.settings import hyperparameters, layout_settings, precisions
from titan.mlperf.task import BENCHMARK, DIVISION

SAMPLES, STATUS = "samples_count", "status"  # the keys of the metadata


class LogEvent(NamedTuple):
    kind: Literal["start", "end", "event"]
    key: str
    time_ms: int
    value: Any = None
    metadata: dict[str, Any] | None = None


def events_of(run: TimedRun) -> list[LogEvent]:
    """Returns the whole log. All times are 0 in that of a simulated run, which holds only its settings."""
    began_ms = 0 if run.last.record.simulated else _in_ms(run.launches[0].record.started_at)
    clock = run.last.clock_began_at
    start_ms = began_ms if clock is None else round(1000 * clock)
    init_ms = min(began_ms, start_ms)
    events = [
        # The checker requires the key. titan leaves the system's page cache as it is.
        LogEvent("event", "cache_clear", init_ms, False),
        LogEvent("start", "init_start", init_ms),
        *(LogEvent("event", key, init_ms, value) for key, value in _settings(run)),
        LogEvent("end", "init_stop", start_ms),
        LogEvent("start", "run_start", start_ms),
        *_blocks(run, start_ms),
    ]
    if run.time_to_target_s is None:  # it stops at its last window, because a launcher may change `finished_at` later
        status, stop_ms = "aborted", events[-1].time_ms
    else:
        status, stop_ms = "success", start_ms + round(1000 * run.time_to_target_s)
    return [
        *events,
        LogEvent("end", "run_stop", stop_ms, metadata={STATUS: status, SAMPLES: run.sequences}),
        LogEvent("event", "train_samples", stop_ms, run.sequences),
    ]


def _in_ms(moment: str) -> int:
    return round(1000 * datetime.fromisoformat(moment).timestamp())


def _settings(run: TimedRun) -> Iterator[tuple[str, Any]]:
    """A hyperparameter that changed between launches appears with each of its values, so that the checker objects."""
    yield "submission_benchmark", BENCHMARK
    yield "submission_division", DIVISION
    yield "submission_org", "unofficial"
    yield "submission_platform", _platform(run)
    if not run.built:
        return
    yield from dict.fromkeys(pair for launch in run.built for pair in hyperparameters(launch).items())
    yield from (("eval_samples", count) for count in _validated_sequences(run))
    yield from (layout_settings(run.built[-1]) | precisions(run.built)).items()


def _platform(run: TimedRun) -> str:
    record = run.last.record
    if record.simulated:
        return "a stand-in GPU; nothing is measured" if record.stand_in else "a dry run; nothing is measured"
    return f"{record.environment['world_size']} x {record.environment['device_name']}"


def _validated_sequences(run: TimedRun) -> list[int]:
    """Returns the whole sequences that were validated on, which are fewer than asked for if the data is short.

    Until a validation has counted them, there is only the setting.
    """
    launch = run.built[-1]
    if counts := sorted({row["validation_tokens"] // launch.layout.seq_len for row in run.validations}):
        return counts
    asked = launch.config.validation.sequences
    return [] if asked is None else [asked]


def _blocks(run: TimedRun, start_ms: int) -> Iterator[LogEvent]:
    """A block is the training between two validations."""
    block_ms, block_sequences = start_ms, 0

    def at(elapsed_s: float) -> int:
        return 0 if run.last.record.simulated else start_ms + round(1000 * elapsed_s)

    for row in run.validations:
        done = {SAMPLES: run.sequences_at(row)}
        began_ms, ended_ms = at(row["elapsed_s"] - row["validation_s"]), at(row["elapsed_s"])
        yield LogEvent("start", "block_start", block_ms, metadata={SAMPLES: block_sequences})
        yield LogEvent("end", "block_stop", began_ms, metadata=done)
        yield LogEvent("start", "eval_start", began_ms, metadata=done)
        if row["validation_loss"] is not None:  # a record stores NaN as null
            yield LogEvent("event", "eval_accuracy", ended_ms, row["validation_loss"], done)
        yield LogEvent("end", "eval_stop", ended_ms, metadata=done)
        block_ms, block_sequences = ended_ms, done[SAMPLES]
    if run.sequences > block_sequences:
        yield LogEvent("start", "block_start", block_ms, metadata={SAMPLES: block_sequences})
        yield LogEvent("end", "block_stop", at(run.windows[-1].get("elapsed_s", 0)), metadata={SAMPLES: run.sequences})
