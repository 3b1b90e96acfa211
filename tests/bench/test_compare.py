import json
import math
import shutil

import pytest

from tests.bench.records import MEMORY, WPS, record, titan, titan_json, write_runs, write_torchbench
from titan.bench.interleave import compare_until_decided, interleave
from titan.results.compare import Rules
from titan.results.read import load_results

STEADY = [100, 101, 99, 100, 100]


@pytest.fixture
def a(tmp_path):
    return write_runs(tmp_path / "a", STEADY)


@pytest.mark.parametrize(
    ("rates", "verdict", "code"),
    [
        ([90, 91, 89, 90, 90], "worse", 1),
        (STEADY, "same", 0),
        ([110, 111, 109, 110, 110], "better", 0),
        ([70, 120, 95, 80, 115], "inconclusive", 3),
        ([50], "inconclusive", 3),
    ],
)
def test_each_verdict_has_its_exit_code(a, tmp_path, capsys, rates, verdict, code):
    found, result = titan_json(capsys, "compare", a, write_runs(tmp_path / "b", rates))
    judged = result["metrics"][WPS]
    assert (found, judged["verdict"]) == (code, verdict)
    assert judged["ratio"] == pytest.approx(sorted(rates)[len(rates) // 2] / 100, abs=0.01)
    assert bool(judged["more_repeats"]) == (verdict == "inconclusive")


def test_higher_memory_is_worse(a, tmp_path, capsys):
    code, result = titan_json(
        capsys, "compare", a, write_runs(tmp_path / "b", STEADY, summary__peak_memory_bytes=2**32)
    )
    assert (code, result["metrics"][MEMORY]["verdict"]) == (1, "worse")
    assert titan(capsys, "compare", a, tmp_path / "b", "--metric", "tokens*")[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"environment__device_name": "NVIDIA A100"},
        {"environment__world_size": 4},
        {"config__training__seq_len": 1024},
        {"applied__layout__global_batch_size": 8},
        {"applied__shape__dim": 128},
        {"applied__dtype": "float32"},
        {"config__optimizer__name": "Muon"},
    ],
)
def test_other_hardware_or_work_is_incomparable(a, tmp_path, capsys, change):
    code, result = titan_json(capsys, "compare", a, write_runs(tmp_path / "b", STEADY, **change))
    assert code == 3 and {result["metrics"][name]["verdict"] for name in (WPS, MEMORY)} == {"incomparable"}
    assert next(iter(change)).rpartition("__")[2] in result["metrics"][WPS]["reason"]


def test_runs_with_the_same_work_are_compared_and_their_differences_listed(a, tmp_path, capsys):
    changes = {"config__compile__enable": True, "applied__trainer": "peer 1", "environment__cpu": "EPYC"}
    code, result = titan_json(capsys, "compare", a, write_runs(tmp_path / "b", STEADY, **changes), "--metric", WPS)
    assert code == 0
    assert result["differences"] == {
        "compile.enable": {"a": "false", "b": "true"},
        "applied.trainer": {"a": "titan", "b": "peer 1"},
        "environment.host_cpu": {"a": "Xeon", "b": "EPYC"},
    }


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(record(100))[:300],
        "",
        "[]",
        *(json.dumps(record(rate)) for rate in (math.nan, math.inf, None, 0, "100", True, 10**400)),
        *(json.dumps(record(100, status=status)) for status in ("running", "failed", "oom", "interrupted")),
        json.dumps(record(100, format_version=99)),
        json.dumps(record(100, simulated=True)),
        json.dumps(record(100, summary={})),
        json.dumps(record(100, started_at="yesterday")),
    ],
    ids=range(18),
)
def test_an_unusable_result_is_named_and_never_passes(a, tmp_path, capsys, text):
    b = write_runs(tmp_path / "b", STEADY)
    (b / "run.json").write_text(text)
    code, result = titan_json(capsys, "compare", a, b)
    assert (code, result["metrics"][WPS]["verdict"]) == (3, "inconclusive")
    assert str(b / "run.json") in result["problems"][0]
    assert str(b / "run.json") in titan(capsys, "compare", a, b)[1]
    assert titan(capsys, "compare", b / "run.json", b / "run.json")[0] == 3


def test_a_copied_record_counts_once(a, capsys):
    shutil.copytree(a / "runs", a / "backup")
    assert titan_json(capsys, "compare", a, a)[1]["metrics"][WPS]["launches"] == [5, 5]


@pytest.mark.timeout(20)
def test_links_upward_are_not_followed_and_other_links_are_read_once(a, tmp_path, capsys):
    write_runs(tmp_path / "sibling", [1] * 3)
    elsewhere = write_runs(tmp_path / "elsewhere", [100])
    for link, target in {"up": "..", "runs/up": "..", "runs/again": "..", "latest": "runs", "more": elsewhere}.items():
        (a / link).symlink_to(target)
    (elsewhere / "back").symlink_to(a)
    code, result = titan_json(capsys, "compare", a, a)
    assert (code, result["metrics"][WPS]["launches"]) == (0, [6, 6])
    assert titan(capsys, "report", a)[::2] == (0, "")


def test_cases_are_paired_by_name_and_a_lost_case_does_not_pass(tmp_path, capsys):
    for side, cases in {"a": {"x": 1, "y": 2, "z": 3}, "b": {"y": 2, "x": 1}}.items():
        for case, scale in cases.items():
            write_runs(tmp_path / side, [rate * scale for rate in STEADY], case=case)
    code, result = titan_json(capsys, "compare", tmp_path / "a", tmp_path / "b")
    assert code == 3
    assert [result["metrics"][f"{case}/{WPS}"]["verdict"] for case in "xyz"] == ["same", "same", "incomparable"]


def test_different_configs_in_one_folder_are_not_pooled(a, capsys):
    write_runs(a, [50] * 5, config__activation_checkpoint__mode="full")
    code, result = titan_json(capsys, "compare", a, a)
    assert code == 0 and result["metrics"][f"activation_checkpoint.mode=full/{WPS}"]["launches"] == [5, 5]


def test_torchbench_files_are_compared(tmp_path, capsys):
    name, slower = "test_train[bert-cuda]", [110, 111, 109, 110, 110]
    a = write_torchbench(tmp_path / "a", {name: STEADY, "gone": STEADY, "patchy": STEADY})
    b = write_torchbench(tmp_path / "b", {name: slower, "new": STEADY, "patchy": [*STEADY[:4], None]})
    code, result = titan_json(capsys, "compare", a, b)
    verdicts = {key: one["verdict"] for key, one in result["metrics"].items()}
    assert code == 1
    assert verdicts == {name: "worse", "gone": "incomparable", "new": "incomparable", "patchy": "inconclusive"}
    assert titan(capsys, "compare", b, a, "--metric", name)[0] == 0
    assert (
        titan(capsys, "compare", a, write_torchbench(tmp_path / "c", {name: STEADY}, "H100"), "--metric", name)[0] == 3
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "does not exist"),
        (["empty"], "holds no run.json"),
        (["a", "--metric", "mfu"], "matches nothing"),
        (["a", "--nproc", "2"], "add --run"),
        (["a", "--training.steps", "2"], "add --run"),
        (["b", "--run", "commits"], "need --config"),
        (["b", "--run", "pythons", "--config", "debug_model"], "not a Python"),
    ],
)
def test_bad_input_is_refused_with_a_message(a, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    code, out, err = titan(capsys, "compare", "a", *words)
    assert (code, out) == (2, "") and message in err


def test_a_config_that_changes_between_rounds_is_listed(tmp_path):
    def side(name):
        folders = (write_runs(tmp_path / f"{name}{n}", [100], config__training__gc_freq=n) for n in range(3))
        return lambda: load_results(next(folders))

    steady = load_results(write_runs(tmp_path / "steady", [100]))
    comparison = compare_until_decided(lambda: steady, side("b"), Rules())
    assert comparison.differences == {"training.gc_freq": ("50", "0, 1, 2")}


def test_sides_take_turns_and_the_interim_tests_share_alpha():
    order = []
    alphas = [alpha for _, _, alpha in interleave(lambda: order.append("A"), lambda: order.append("B"), 0.05, 6)]
    assert "".join(order) == "ABBA" * 3
    assert sum(alphas) == pytest.approx(0.05)
