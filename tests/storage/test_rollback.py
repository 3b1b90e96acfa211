"""Rollbacks of a job whose checkpoints are in an object store."""

import pytest

from tests.checkpoint.jobs import curve, train
from tests.train.test_spikes import BAD, ROLLBACK, data, kill_before_call


@pytest.mark.slow
@pytest.mark.thorough
def test_repeated_rollbacks_and_a_kill_give_the_curve_of_a_local_job(url, tmp_path, monkeypatch):
    settings = data(tmp_path, bad=(BAD, BAD + 2)) | ROLLBACK | {"checkpoint.interval": 7}
    local = train(tmp_path / "local", settings)
    assert [one["first_step"] for one in local["summary"]["left_out"]] == [BAD - 1, BAD - 4]
    kill_before_call(monkeypatch, BAD + 2)
    remote = settings | {"checkpoint.folder": url}
    first, second = train(tmp_path, remote, code=1), train(tmp_path, remote)
    assert curve(first, second) == curve(local)
    assert second["summary"]["left_out"] == local["summary"]["left_out"]
