"""No command takes a record of the stand-in GPU for a measurement. These tests run without the stand-in."""

import importlib
import json
import runpy
import subprocess
from functools import reduce

import pytest

from scripts import check_records, update_performance
from tests.bench.records import MEMORY, WPS, record, titan, write_runs
from tests.tiny import ROOT, TINY, flags, last_record, run_python
from titan.bench import job, measure
from titan.bench.job import BenchJob
from titan.bench.launcher import ProcessExit
from titan.qualify.judge.baseline import load_baseline
from titan.qualify.judge.single_launch import add_verdict
from titan.results.read import load_results
from titan.spec.errors import InputError
from titan.spec.record import RunRecord, read_record
from titan.spec.stand_in import is_stand_in

REFUSAL = "ran on the stand-in GPU"
RATES = [100, 101, 102]


@pytest.fixture
def runs(tmp_path):
    """They even have speeds, as if something had failed to drop them."""
    return write_runs(tmp_path / "stand_in", RATES, stand_in=True)


@pytest.fixture
def machine(tmp_path):
    ranks = [{"rank": 0, "host": "a", "node": 0}]
    one = RunRecord(kind="machine", stand_in=True, status="ok", applied={"device": "cuda"})
    one.summary = {"ranks": ranks, "series": [], "mismatches": [], "busy_hosts": {}}
    add_verdict(one)
    (tmp_path / "machine").mkdir()
    one.write(path := tmp_path / "machine/machine.json")
    return path


@pytest.fixture
def launches(monkeypatch):
    """The driver is loaded, and a launch writes a speed, as a titan from before the stand-in would."""
    started = []

    def launch(_job, arguments, log, _timeout_s):
        started.append(arguments)
        write_runs(log.parent, [100]) if arguments[0] == "train" else None
        log.write_text("")
        return ProcessExit(0, log)

    monkeypatch.setattr(BenchJob, "run", launch)
    for module in (job, measure):
        monkeypatch.setattr(module, "is_stand_in", lambda device_type: device_type == "cuda")
    return started


@pytest.mark.slow
def test_the_stand_in_is_known_by_its_loaded_driver_and_never_stands_for_a_cpu(tmp_path):
    assert not is_stand_in("cuda")
    (tmp_path / "driver.c").write_text("long stand_in_launches;")
    subprocess.run(["gcc", "-shared", "-fPIC", tmp_path / "driver.c", "-o", tmp_path / "driver.so"], check=True)
    asked = "from titan.spec.stand_in import is_stand_in; print(is_stand_in('cuda'), is_stand_in('cpu'))"
    assert run_python("-c", asked, env={"LD_PRELOAD": str(tmp_path / "driver.so")}).stdout.split() == ["True", "False"]


def test_a_marked_record_is_simulated_for_an_older_titan_and_an_older_record_is_unmarked(tmp_path):
    RunRecord(stand_in=True).write(path := tmp_path / "run.json")
    written = json.loads(path.read_text())
    assert (written["format_version"], written["simulated"], written["stand_in"]) == (1, True, True)
    path.write_text(json.dumps(real := record(100)))
    assert "stand_in" not in real and not read_record(path).stand_in and len(load_results(path).launches) == 1


def test_only_counts_and_memory_are_kept_so_a_new_figure_is_dropped():
    one = RunRecord.model_validate(record(100, summary__some_new_rate=7, summary__parameters=5))
    one.drop_measurements()
    assert one.stand_in and one.simulated
    assert one.summary == {MEMORY: 2**31, "parameters": 5} and one.windows == [{"step": 1}, {"step": 2}, {"step": 4}]


@pytest.mark.slow
def test_a_run_writes_and_prints_its_memory_and_no_speed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("titan.train.recorder.is_stand_in", lambda _device_type: True)
    code, out, _ = titan(capsys, "train", *flags(TINY), f"--job.dump_folder={tmp_path}", "--metrics.enable_latency")
    written = last_record(tmp_path)
    assert (code, written["status"], written["stand_in"], written["simulated"]) == (0, "ok", True, True)
    assert written["summary"][MEMORY] > 0 and "peak memory" in out and "stand-in GPU" in out
    (log,) = tmp_path.glob("runs/*/metrics.jsonl")
    text = json.dumps([written["summary"], written["windows"]]) + log.read_text() + out
    assert not [word for word in ("per_s", '_s"', "mfu", "MFU", "tok/s", "goodput", "joules") if word in text]


@pytest.mark.parametrize("command", ["compare", "report", "history", "plan"])
def test_a_command_that_reads_runs_refuses_them(runs, tmp_path, capsys, caplog, command):
    words = {
        "compare": [write_runs(tmp_path / "real", RATES), runs],
        "plan": ["--config=llama_8b", "--gpus=8", "--calibrate", runs],
    }
    code, out, err = titan(capsys, command, *words.get(command, [runs]))
    assert code != 0 and REFUSAL in " ".join((out + err + caplog.text).split())


def test_a_machine_record_is_undecided_and_neither_a_result_nor_a_calibration(machine, capsys):
    assert read_record(machine).summary["verdict"] == "undecided"
    found = load_results(machine)
    assert not found.launches and not found.machines and REFUSAL in found.problems[0].message
    code, _, err = titan(capsys, "plan", "--config=llama_8b", "--gpus=8", "--calibrate", machine)
    assert code == 2 and REFUSAL in err


def test_a_qualification_is_no_baseline(tmp_path):
    RunRecord(kind="qualification", stand_in=True, status="ok").write(tmp_path / "qualification.json")
    with pytest.raises(InputError, match=REFUSAL):
        load_baseline(tmp_path, "NVIDIA H100 80GB HBM3", None, None)


def test_the_scripts_neither_publish_nor_pass_them(runs, machine, tmp_path, capsys):
    assert update_performance.main(["--root", str(tmp_path), "--add", "new", str(runs)]) == 2
    assert REFUSAL in capsys.readouterr().err and not (tmp_path / "benchmarks").exists()
    with pytest.raises(InputError, match=REFUSAL):
        update_performance.folder_blocks(machine.parent, "")
    assert check_records.main(["async-tp", str(runs)]) == 1 and REFUSAL in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", [["compare", "debug_model", "debug_model", "--run=configs"], ["tune", "--job.device=cpu"]], ids=["compare", "tune"]
)  # fmt: skip
def test_a_search_ends_at_its_first_launch_and_keeps_no_speed(launches, tmp_path, capsys, words):
    code, _, err = titan(capsys, *words, f"--out={tmp_path}")
    assert code == 2 and "stand-in GPU" in err
    assert [arguments[0] for arguments in launches].count("train") == 1
    (kept,) = map(read_record, tmp_path.rglob("run.json"))
    assert kept.stand_in and WPS not in kept.summary


def test_bisect_does_not_time_a_command_there(launches, tmp_path):
    with pytest.raises(InputError, match="stand-in GPU"):
        measure.measure_command("true", measure.WALL_TIME, tmp_path, tmp_path, 60)


def test_a_sweep_has_no_result_and_repeats_such_launches_when_it_is_continued(launches, tmp_path, capsys):
    (sweep := tmp_path / "sweep.toml").write_text('config = "debug_model"\nrepeats = 1\n[[cases]]\nname = "one"\n')
    for calls in (1, 2):
        code, out, _ = titan(capsys, "bench", sweep, f"--out={tmp_path / 'out'}")
        assert (code, len(launches)) == (1, calls) and REFUSAL in " ".join(out.split())


def test_every_function_that_the_stand_in_answers_exists():
    """One that is renamed would read what happens to lie in memory."""
    plausible = runpy.run_path(str(ROOT / "tools/stand_in_gpu/python/plausible.py"))
    for module, name in [*plausible["ANSWERS"], plausible["TIMES_ATTENTION"]]:
        assert callable(reduce(getattr, name.split("."), importlib.import_module(module)))
