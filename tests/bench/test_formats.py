"""Files of format 1 stay readable. The fixtures were written by that format's code: never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.bench.records import MEMORY, WPS, titan, titan_json, write_runs
from titan.qualify.report.machine_tables import as_blocks
from titan.results.groups import group_launches, why_incomparable
from titan.results.manifest import read_manifest
from titan.results.read import load_results
from titan.spec.record import read_record

FIXTURE = Path(__file__).parent / "fixtures" / "format_1"


@pytest.mark.parametrize("name", ["machine.json", "run-optimizer.json", "run-embeddings.json", "sweep.json"])
def test_every_field_is_read(name):
    read = read_manifest if name == "sweep.json" else read_record
    assert read(FIXTURE / name).model_dump(mode="json") == json.loads((FIXTURE / name).read_text())


def test_the_records_are_reported(capsys):
    code, found = titan_json(capsys, "report", FIXTURE)
    assert (code, found["problems"]) == (0, [])
    assert {row["case"] for row in found["rows"]} == read_manifest(FIXTURE / "sweep.json").cases.keys()
    assert {row["world_size"] for row in found["rows"]} <= {1, 2}
    assert as_blocks(read_record(FIXTURE / "machine.json"))[-1].text == "No rank is slow."


def test_a_newer_sweep_is_refused_and_left_alone(tmp_path, capsys):
    shutil.copytree(FIXTURE, tmp_path / "out")
    (tmp_path / "out/sweep.json").write_text(newer := '{"format_version": 2, "cases": []}')
    code, _, err = titan(capsys, "bench", "cpu_quick", "--out", tmp_path / "out")
    assert code == 2 and "has format version 2" in err and (tmp_path / "out/sweep.json").read_text() == newer
    assert "upgrade titan" in titan_json(capsys, "report", tmp_path / "out")[1]["problems"][0]


def test_an_exported_report_among_its_records_is_not_counted_as_a_launch(tmp_path, capsys):
    a = write_runs(tmp_path / "a", [100] * 4, case="x")
    b = write_runs(tmp_path / "b", [100] * 4, case="x", summary__peak_memory_bytes=2**32)
    titan(capsys, "report", b, "--out", b / "report.json")
    code, found = titan_json(capsys, "compare", a, b)
    assert (code, {name: one["verdict"] for name, one in found["metrics"].items()}) == (
        1,
        {WPS: "same", MEMORY: "worse", "loss": "same"},
    )


def test_starting_a_finished_job_again_adds_no_launch(tmp_path, capsys):
    write_runs(tmp_path, [100] * 4)
    write_runs(tmp_path, [None], summary__steps=0, summary__peak_memory_bytes=5)
    code, found = titan_json(capsys, "compare", tmp_path, tmp_path)
    assert code == 0 and found["metrics"][MEMORY]["launches"] == [4, 4] and "already finished" in found["skipped"][0]


@pytest.mark.parametrize(("weights", "comparable"), [("float32", True), ("bfloat16", False)])
def test_a_record_that_names_no_type_of_weights_had_float32_ones(tmp_path, weights, comparable):
    write_runs(tmp_path / "old", [100])
    write_runs(tmp_path / "new", [100], applied__weights_dtype=weights)
    old, new = (group_launches(load_results(tmp_path / side).launches)[0] for side in ("old", "new"))
    reason = "" if comparable else "different work: applied.weights_dtype is float32 against bfloat16"
    assert why_incomparable(old, new) == reason


def test_runs_that_leave_checkpoints_unset_continue_a_series_that_had_them_off(tmp_path):
    for enable in (False, None):
        write_runs(tmp_path, [100], config__checkpoint__enable=enable)
    assert len(group_launches(load_results(tmp_path).launches)) == 1
