"""Calls the compliance checker and the convergence checker of the `mlperf-logging` package."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from titan.mlperf.task import BENCHMARK, RULESET, USAGE

_RCP_PASS = "pruned_rcps"  # what MLPerf's package checker uses


@dataclass(frozen=True)
class Objections:
    by_key: dict[str, str]  # the checker's message about each key of the log that it objects to
    others: list[str]  # about the log as a whole, as when no validation reached the target


@dataclass(frozen=True)
class ReferenceCheck:
    """The runs' convergence, held against the reference convergence points (RCPs) of their batch size."""

    passed: bool
    reference_sequences: float | None  # the reference's mean; None if the batch size lies outside those of the RCPs
    normalization: float  # multiplies the score of runs that converge a little faster than the reference


@contextmanager
def _keeping_root_logger() -> Iterator[None]:
    """The checkers log through the root logger. Without a handler there, `logging` would add one that prints."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def check_compliance(lines: list[Any]) -> Objections:
    """`lines` are from `read_log`."""
    from mlperf_logging.compliance_checker import mlp_compliance

    checker = mlp_compliance.make_checker(USAGE, RULESET, quiet=True, werror=False)
    with _keeping_root_logger():
        checker.check_loglines(lines, f"{USAGE}_{RULESET}/common.yaml")
    return Objections(dict(checker.overwritable), list(checker.not_overwritable))


def check_convergence(logs: Sequence[list[Any]], global_batch_size: int) -> ReferenceCheck:
    """`logs` holds the lines of each run's log. A run without a log has none, which the checker takes as a miss."""
    import numpy as np
    from mlperf_logging.rcp_checker import rcp_checker

    # It refuses logs that do not state the same batch and benchmark, which a run that failed early could not write.
    fullest = max(logs, key=len)
    header = [line for line in fullest if line.key in ("submission_benchmark", "global_batch_size")]
    with tempfile.TemporaryDirectory() as folder, _keeping_root_logger():
        for number, lines in enumerate(logs):
            text = "".join(f"{line.full_string}\n" for line in (*header, *lines))
            Path(folder, f"result_{number}.txt").write_text(text, encoding="utf-8")
        # Without `set_scaling`, it would delete /scaling.json instead of the one in its folder.
        passed, _, normalization = rcp_checker.check_directory(
            folder, USAGE, RULESET, verbose=False, bert_train_samples=False, rcp_pass=_RCP_PASS, set_scaling=True
        )
        points = rcp_checker.RCP_Checker(USAGE, RULESET, BENCHMARK, verbose=False).pruned_rcp_data.values()
    sizes, means = zip(*sorted((point["BS"], point["RCP Mean"]) for point in points), strict=True)
    has_reference = sizes[0] <= global_batch_size <= sizes[-1]
    reference = float(np.interp(global_batch_size, sizes, means)) if has_reference else None
    return ReferenceCheck(bool(passed), reference, float(normalization))
