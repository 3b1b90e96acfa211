"""Writes and reads `mlperf.log`, in the format of the `mlperf-logging` package."""

import io
import logging
import re
from pathlib import Path
from typing import Any

from titan.mlperf.events import events_of
from titan.mlperf.runs import run_ending_with
from titan.spec.errors import InputError
from titan.spec.files import read_text, write_atomically
from titan.spec.record import RunRecord

COPY_AGAIN = "copy the run's whole dump folder again"


def wants_log(record: RunRecord) -> bool:
    return record.kind == "train" and bool(record.config.get("metrics", {}).get("enable_mlperf_log"))


def write_log(folder: Path) -> None:
    """Writes the log of the whole run beside the finished record in `folder`."""
    from mlperf_logging.mllog.mllog import MLLogger

    run, text = run_ending_with(folder), io.StringIO()
    private = logging.Logger("mlperf")  # not registered, so no other handler sees it
    private.manager = logging.Manager(logging.RootLogger(logging.INFO))  # or `logging.disable` would empty the file
    private.addHandler(logging.StreamHandler(text))
    logger = MLLogger(private, root_dir=re.escape(str(Path(__file__).parents[2])))
    methods = {"start": logger.start, "end": logger.end, "event": logger.event}
    for event in events_of(run):
        methods[event.kind](event.key, event.value, event.metadata, time_ms=event.time_ms)
    write_atomically(run.log_path, text.getvalue())


def read_log(path: Path) -> list[Any]:
    """Returns the package's `LogLine` for each event. Raises `InputError` for a log that is missing or not whole."""
    from mlperf_logging.compliance_checker.mlp_parser.ruleset_610 import parse_generator

    if not path.exists():
        raise InputError(f"{path} is missing, although its launch was to write it", remedy=COPY_AGAIN)
    try:
        lines, unreadable = parse_generator(read_text(path).splitlines())
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: a line lacks a field of MLPerf's format", remedy=COPY_AGAIN) from None
    if unreadable:
        raise InputError(f"{path} is damaged: a line is cut short or not valid JSON", remedy=COPY_AGAIN)
    if not any(line.key == "run_stop" for line in lines):
        raise InputError(f"{path} is cut short or not an MLPerf log: it has no run_stop", remedy=COPY_AGAIN)
    return list(lines)
