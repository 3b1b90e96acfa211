"""Counts the steps that a resumed launch has to repeat, from the logs of the same run's earlier launches."""

import json
from contextlib import suppress
from pathlib import Path

from titan.spec.errors import InputError
from titan.spec.paths import is_url
from titan.spec.record import read_record, run_folder
from titan.train.resume.start import Start


def steps_to_redo(start: Start) -> int:
    """Returns a lower bound, because steps after a launch's last log window leave no trace."""
    if start.resumed is None:
        return 0
    saved, folder = start.resumed.manifest, _folder_of(str(start.resumed.folder))
    reached = saved.step
    for log in run_folder(start.config.job.dump_folder, saved.series).parent.glob("*/metrics.jsonl"):
        with suppress(InputError, OSError):  # another launch's damaged files are no reason to stop this one
            if log.parent.name >= saved.series and (step := _last_step(log)) > reached:
                source = read_record(log.parent).applied.get("resumed_from")
                if log.parent.name == saved.series or (source and _folder_of(source) == folder):
                    reached = step
    return reached - saved.step


def _folder_of(checkpoint: str) -> str:
    return checkpoint.rpartition("/")[0] if is_url(checkpoint) else str(Path(checkpoint).parent.resolve())


def _last_step(log: Path) -> int:
    for line in reversed(log.read_bytes().splitlines()):
        with suppress(ValueError, KeyError, TypeError):  # a kill may have cut the last line
            return int(json.loads(line)["step"])
    return 0
