"""A benchmark writes only into its own folder, and never reports stale figures as new ones."""

import importlib.metadata
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.bench.records import record, titan
from titan.bench import call
from titan.bench.isolation import isolating_overrides
from titan.bench.job import BenchJob, Slurm, launch_job, slurm_command
from titan.bench.launcher import ProcessExit
from titan.qualify.jobs import config_of, whole_job
from titan.spec.errors import ConfigError, TitanError
from titan.spec.failure import Failure
from titan.spec.load import load_config, setting_of
from titan.spec.overrides import parse_overrides
from titan.spec.record import RunRecord
from titan.tune.job_file import job_text

FOLDERS = ["checkpoint.folder", "metrics.save_tb_folder", "profiling.save_traces_folder", "profiling.save_memory_snapshot_folder"]  # fmt: skip
BENCH = ("bench", "sweep.toml", "--out=out")


def settings_in(words):
    return parse_overrides([word for word in words if "." in word.partition("=")[0] and word.startswith("--")])


@pytest.fixture(autouse=True)
def launches(tmp_path, monkeypatch):
    """The settings of each launch. A launch only writes a record, and fails while the file `broken` exists."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    Path("job.toml").write_text("")
    Path("sweep.toml").write_text('config = "job.toml"\nrepeats = 1')
    Path("titan").mkdir()
    Path("titan/__init__.py").write_text("")
    seen = []

    def run(job, words, log, _timeout_s):
        seen.append(settings_in(words))
        status = "failed" if Path("broken").exists() else "ok"
        done = RunRecord.model_validate(record(100, environment__torch=None, status=status))
        done.write(log.parent / "runs" / done.id / "run.json")
        if Path("editing").exists():
            Path("titan/__init__.py").write_text("edited = True")
        return ProcessExit(0, log)

    monkeypatch.setattr(BenchJob, "run", run)
    return seen


def commit():
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", "Change"]):
        subprocess.run(["git", *words], check=True)


@pytest.mark.parametrize("place", ["/real/job", "../../real", "~/real"])
@pytest.mark.parametrize(
    "words",
    [
        BENCH,
        ("compare", "job.toml", "job.toml", "--run=configs", "--max-repeats=2"),
        ("compare", "HEAD~", "HEAD", "--run=commits", "--config=job.toml", "--max-repeats=2"),
        ("bisect", "--good=HEAD~", "--config=job.toml", "--max-repeats=2"),
    ],
    ids=["bench", "configs", "commits", "bisect"],
)
def test_every_folder_of_a_launch_lies_in_its_dump_folder(launches, capsys, words, place):
    folders = "".join(f'{key} = "{place}"\n' for key in FOLDERS)
    Path("job.toml").write_text(f"{folders}checkpoint.enable = true\ncheckpoint.load_step = 500")
    commit(), commit()
    titan(capsys, *words)
    config = load_config("job.toml", launches[0])
    assert [setting_of(config, key) for key in FOLDERS] == ["checkpoint", "tb", "profile_traces", "memory_snapshot"]
    assert (config.checkpoint.enable, config.checkpoint.load_step) == (True, -1)


def test_overridden_folders_are_confined_under_slurm_and_in_a_qualification():
    overrides = {"checkpoint.enable": "true", "checkpoint.folder": "/real", "metrics.save_tb_folder": "curves/a"}
    submitted = load_config("job.toml", settings_in(slurm_command(BenchJob("job.toml", overrides), Slurm(), None)))
    for config in (submitted, config_of(whole_job("job.toml", overrides, 1, 1, gpu=False))):
        assert (config.checkpoint.folder, config.metrics.save_tb_folder) == ("checkpoint", "curves/a")


def test_a_launch_keeps_no_weights_unless_the_job_enables_checkpoints(launches, capsys):
    Path("job.toml").write_text('[checkpoint]\nfolder = "/real"\ninterval = 5\nload_step = 5')
    assert titan(capsys, *BENCH)[0] == 0
    assert {key: value for key, value in launches[0].items() if "checkpoint" in key} == {"checkpoint.enable": "false"}


@pytest.mark.parametrize("given", [{}, {"checkpoint.enable": False}, {"checkpoint.enable": True}])
def test_a_tuned_job_and_titan_run_leave_checkpoint_enable_as_it_was_given(monkeypatch, given):
    config, words = load_config(None, given | {"checkpoint.interval": 7}), []
    Path("best.toml").write_text(job_text(config, []))
    assert load_config("best.toml").checkpoint.enable == given.get("checkpoint.enable")
    monkeypatch.setattr(
        call, "_launch", lambda launched, _: (words.extend(launched), Failure("error", "not launched"))[1]
    )
    with pytest.raises(TitanError, match="not launched"):
        call.run(config)
    assert [key in settings_in(words) for key in ("checkpoint.enable", "checkpoint.interval")] == [bool(given)] * 2


def edit_json(pattern, change):
    (path,) = Path("out").glob(pattern)
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def upgrade_torch(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9" if name == "torch" else version(name))


CHANGES = {
    "another commit of titan": lambda _: commit(),
    "another version of torch": upgrade_torch,
    "another value of NCCL_ALGO (none then, Ring now)": lambda patch: patch.setenv("NCCL_ALGO", "Ring"),
    "another processor": lambda patch: patch.setattr("titan.bench.provenance.cpu_name", lambda: "a faster one"),
    "another version of torch (1.0": lambda _: edit_json("**/run.json", lambda one: one["environment"].update(torch="1.0")),
    "another source code of titan": lambda _: Path("titan/__init__.py").write_text("edited = True"),
    "another source code of the model": lambda _: Path("swept_model.py").write_text("edited = True"),
    "another train data": lambda _: Path("data/more.txt").write_text("more"),
    "another content of model.tokenizer_path": lambda _: Path("tokenizer/tokenizer.json").write_text("{ }"),
    "an earlier version of titan": lambda _: edit_json("sweep.json", lambda one: one.pop("software", None)),
}  # fmt: skip


@pytest.mark.parametrize("cause", CHANGES)
def test_a_sweep_does_not_continue_with_other_software_or_inputs(launches, capsys, monkeypatch, cause):
    for name in ("data/a.txt", "tokenizer/tokenizer.json", "swept_model.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
    model = 'model = { name = "swept_model:build", tokenizer_path = "tokenizer" }'
    Path("job.toml").write_text(f'{model}\ntraining.dataset_path = "data"')
    commit()
    assert [titan(capsys, *BENCH)[0] for _ in range(2)] == [0, 0] and len(launches) == 1
    CHANGES[cause](monkeypatch)
    code, out, err = titan(capsys, *BENCH)
    assert (code, out, len(launches)) == (2, "", 1) and cause in err and "choose another --out" in err
    assert titan(capsys, "report", "out")[0] == 0


def test_failures_of_code_that_has_since_changed_are_repeated(launches, capsys):
    Path("broken").touch()
    assert titan(capsys, *BENCH)[0] == 1
    Path("broken").unlink()
    Path("titan/__init__.py").write_text("mended = True")
    assert (titan(capsys, *BENCH)[0], len(launches)) == (0, 2)


def test_a_sweep_stops_when_the_code_changes_under_it(launches, capsys):
    Path("editing").touch()
    code, _, err = titan(capsys, *BENCH, "--repeats=3")
    assert (code, len(launches)) == (1, 1) and "another source code of titan" in err


def test_a_sweep_refuses_an_override_that_needs_checkpoints():
    with pytest.raises(ConfigError, match=r"checkpoint.interval needs checkpoint.enable"):
        BenchJob("debug_model", {"checkpoint.interval": 2}).check()


def test_a_record_that_cannot_be_read_stays_as_it_is(tmp_path, monkeypatch):
    newer = tmp_path / "runs/one/run.json"
    newer.parent.mkdir(parents=True)
    newer.write_text('{"format_version": 99}')
    monkeypatch.setattr(BenchJob, "run", lambda *_: SimpleNamespace(failure=None))
    path, record = launch_job(BenchJob("debug_model", {}, 1), tmp_path, None)
    assert (record.status, newer.read_text()) == ("failed", '{"format_version": 99}') and path != newer


def test_a_launch_does_not_save_to_the_jobs_object_store():
    job = {"checkpoint.enable": True, "checkpoint.folder": "s3://bucket/run"}
    assert isolating_overrides(None, job, None) == {"checkpoint.folder": "checkpoint"}
