"""A failure keeps its data on its way through an error, another process and a record."""

import errno
import json
import os
import pickle

import pytest

from titan.runtime.dead_job import finish_dead_job
from titan.runtime.failure_file import FAILURE_VARIABLE, failure_file, read_reported, report_to_parent
from titan.spec.errors import ConfigError, DoesNotFit, InputError, TitanError, WriteError, error_from
from titan.spec.failure import Failure, stopped_by
from titan.spec.record import RunRecord, read_record

HANG = Failure("hang", "the job hung", "raise the limit", ranks=range(12), hosts=["a", "a", "b"])


@pytest.mark.parametrize(
    ("error", "kind", "status", "exit_code"),
    [
        (TitanError("x"), "error", "failed", 1),
        (ConfigError("x"), "bad_input", "failed", 2),
        (DoesNotFit("x"), "out_of_memory", "oom", 1),
        (WriteError(errno.ENOSPC, os.strerror(errno.ENOSPC), "x"), "write_error", "failed", 1),
        (error_from(stopped_by(15)), "interrupted", "interrupted", 143),
        (error_from(HANG), "hang", "failed", 1),
    ],
)
def test_the_kind_of_an_error_decides_status_and_exit_code_also_after_pickling(error, kind, status, exit_code):
    failure = pickle.loads(pickle.dumps(error)).failure
    assert (failure.kind, failure.status, failure.exit_code, failure.message) == (kind, status, exit_code, str(error))


def test_bad_input_from_another_process_is_an_input_error():
    assert isinstance(error_from(ConfigError("x").failure), InputError)


def test_a_record_stores_the_failure_and_takes_its_error_from_it(tmp_path):
    record = RunRecord()
    record.fail(HANG)
    record.write(tmp_path / "run.json")
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["status"], stored["error"]) == ("failed", "the job hung; raise the limit")
    assert (stored["failure"]["ranks"], stored["failure"]["hosts"]) == (list(range(12)), ["a", "b"])
    assert read_record(tmp_path).failure == HANG


def test_a_failed_record_without_a_failure_opens_and_is_written_without_one(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1, "status": "failed", "error": "rank 1 died"}')
    record = read_record(tmp_path)
    assert (record.error, record.failure) == ("rank 1 died", None)
    assert "failure" not in record.model_dump()


def test_only_a_running_record_is_finished_for_a_dead_job(tmp_path):
    path = tmp_path / "run.json"
    assert not finish_dead_job(path, HANG)
    RunRecord().write(path)
    assert finish_dead_job(path, HANG) and not finish_dead_job(path, stopped_by(15))
    assert read_record(path).failure == HANG


def test_the_parent_reads_the_first_failure_that_is_reported(monkeypatch):
    with failure_file() as path:
        monkeypatch.setenv(FAILURE_VARIABLE, str(path))
        assert read_reported(path) is None
        report_to_parent(HANG)
        report_to_parent(stopped_by(15))
        assert read_reported(path) == HANG
