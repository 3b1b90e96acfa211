"""`titan.run`, `titan.load_config` and `titan.read_record`."""

import io
import os
import re

import pytest

import titan
from tests.tiny import ROOT, TINY, last_record, run_python
from titan.spec.load import with_overrides

SCRIPT = """
import sys, titan
settings = {settings!r} | {{"model.name": "beside:build", "model.args.sizes": [1, "2"], "model.dropout": None}}
record = titan.run("debug_model", settings, nproc=2)
assert "torch" not in sys.modules
print(record.id, record.environment["world_size"], record.config["model"]["args"]["sizes"])
"""


@pytest.mark.slow
def test_a_script_without_a_guard_gets_the_record_of_its_own_launch(tmp_path):
    (tmp_path / "beside.py").write_text((ROOT / "tests/custom/models.py").read_text())
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=TINY | {"job.dump_folder": str(tmp_path)}))
    done = run_python(tmp_path / "script.py", env={"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3"})
    (folder,) = (tmp_path / "runs").iterdir()
    assert done.stdout == f"{folder.name} 2 [1, '2']\n", done.stderr
    assert "final loss" in done.stderr
    assert titan.read_record(str(folder / "run.json")).status == "ok"


@pytest.mark.slow
def test_a_failed_run_is_no_input_error(tmp_path):
    before = dict(os.environ)
    with pytest.raises(titan.TitanError, match=r"NaN or infinite.*run\.json") as caught:
        titan.run(config := titan.load_config(None, TINY | {"job.dump_folder": tmp_path}), {"optimizer.lr": 1e30})
    assert not isinstance(caught.value, titan.InputError)
    assert dict(os.environ) == before
    (folder,) = (tmp_path / "runs").iterdir()
    assert titan.read_record(folder).config == with_overrides(config, {"optimizer.lr": 1e30}).model_dump(mode="json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("debug_model", {"training.step": 3}), "did you mean training.steps"),
        (("debug_model", {"training.dataset_path": "no such file"}), "^data path no such file matches no file"),
        (("debug_model", {"training.mixture": ["1:a,b"]}), "has a comma"),
        (("debug_model", {}, 0), "at least 1"),
        (({"training.steps": 3},), "not a dict"),
    ],
)
def test_bad_input_is_an_input_error(arguments, message):
    with pytest.raises(titan.InputError, match=message):
        titan.run(*arguments)


def test_the_short_names_are_the_released_ones():
    from titan.spec import config, errors, load, record

    assert (titan.load_config, titan.read_record) == (load.load_config, record.read_record)
    assert (titan.JobConfig, titan.RunRecord, titan.InputError) == (
        config.JobConfig,
        record.RunRecord,
        errors.InputError,
    )
    assert all(hasattr(titan, name) for name in titan.__all__) and not hasattr(titan, "nothing")


@pytest.mark.slow
def test_an_interrupt_saves_and_shows_that_it_did(tmp_path, monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            super().write(text)
            if re.match(r"step +2/", text):
                raise KeyboardInterrupt

    monkeypatch.setattr("sys.stderr", output := Interrupting())
    endless = {"training.steps": 10**6, "checkpoint.enable": True, "checkpoint.interval": 10**6}
    with pytest.raises(KeyboardInterrupt):
        titan.run("debug_model", TINY | endless | {"job.dump_folder": tmp_path})
    assert "checkpoint: saved" in output.getvalue() and last_record(tmp_path)["status"] == "interrupted"
