"""The report of a qualification, and how `compare`, `history` and `report` read its record."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.qualify.clusters import links, matmuls, ranks_of
from titan.cli.main import main
from titan.qualify.report.heat_maps import heat_maps
from titan.report.document import Table
from titan.spec.record import RunRecord, new_run_id, read_record

GOOD = Path(__file__).with_name("fixtures") / "qualification.json"
OLD = Path(__file__).parents[1] / "bench" / "fixtures" / "format_1"


def test_the_report_is_one_file_with_the_verdict_first_and_a_hosts_name_as_text(tmp_path):
    record = read_record(GOOD)
    for rank in record.summary["ranks"]:
        rank["host"] = "<script>x</script>"
    record.write(tmp_path / GOOD.name)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text()
    marks = [
        "PASS. Checks",
        "Date, hosts and versions",
        record.environment["torch"],
        "Limit",
        "Heat map",
        "Scaling</h2>",
    ]
    assert [page.index(mark) for mark in marks] == sorted(page.index(mark) for mark in marks)
    assert "<script" not in page and "&lt;script&gt;" in page
    assert [source[:5] for source in re.findall(r'src="([^"]*)"', page)] == ["data:"] * 2


def test_a_large_cluster_is_shown_by_its_worst_nodes():
    series = [
        *matmuls(*(50 if rank == 397 else 100 for rank in range(400))),
        *links(100, 4, lambda a, b: 0.4 if a == 300 else 1),
    ]
    record = RunRecord(summary={"ranks": ranks_of(100, 4), "series": [one.model_dump() for one in series]})
    by_rank, by_link = (block.rows for block in heat_maps(record) if isinstance(block, Table))
    assert len(by_rank) == len(by_link) == 32

    def red(rows):
        return {row[0] for row in rows for cell in row if getattr(cell, "colour", "") == "#e86a60"}

    assert (red(by_rank), red(by_link)) == ({"99"}, {"75 on node75"})


def nights(folder, speeds):
    for night, speed in enumerate(speeds):
        record = read_record(GOOD)
        record.id, record.started_at = new_run_id(), f"2026-01-{night + 1:02}T00:00:00+00:00"
        record.applied["marks_file"] = f"marks-{night}"
        for one in record.summary["series"]:
            if (one["measure"], one["ranks"]) == ("matmul", [1]):
                one["values"] = [1e10 * speed * (1 + night % 3 / 1000)] * 9
        record.write(folder / str(night) / GOOD.name)
        shutil.copytree(OLD, folder / str(night) / "launches")
    return str(folder)


def test_compare_and_history_see_one_rank_get_slower(tmp_path, capsys):
    a, b = nights(tmp_path / "a", [1] * 6), nights(tmp_path / "b", [0.8] * 6)
    assert main(["compare", a, b, "--json"]) == 1
    verdicts = {name: one["verdict"] for name, one in json.loads(capsys.readouterr().out)["metrics"].items()}
    assert verdicts.pop("matmul_flops_per_s") == "worse" and set(verdicts.values()) == {"same"}
    assert {"links_within_nodes_bytes_per_s@4MiB", "scaling_efficiency"} < verdicts.keys()
    assert main(["compare", b, a]) == 0
    assert main(["history", nights(tmp_path / "c", [1] * 15 + [0.8] * 8), "--fail-on", "worse"]) == 1
    assert main(["history", nights(tmp_path / "d", [0.8] * 15 + [1] * 8), "--fail-on", "worse"]) == 0


def test_qualifications_of_different_jobs_are_not_compared(tmp_path, capsys):
    record = read_record(GOOD)
    record.applied["work"]["model.flavor"] = "8B"
    record.write(tmp_path / GOOD.name)
    assert main(["compare", str(GOOD), str(tmp_path)]) == 3
    assert "different work: applied.work.model.flavor" in capsys.readouterr().out


@pytest.mark.parametrize("source", [OLD / "machine.json", GOOD])
def test_every_reader_takes_a_machines_record(source, tmp_path, capsys):
    for words in (["report"], ["history"], ["report", "--json"], ["report", f"--out={tmp_path / 'a.csv'}"]):
        assert main([*words, str(source)]) == (3 if words == ["history"] else 0)  # one point is no series
    assert main(["compare", str(source), str(source)]) == 3
    output = capsys.readouterr()
    assert "missing" not in output.out + output.err
    assert "matmul_flops_per_s" in output.out and "matmul_flops_per_s" in (tmp_path / "a.csv").read_text()


def test_a_report_of_runs_shows_the_machine_beside_them(capsys):
    main(["report", str(OLD)])
    assert "No rank is slow" in capsys.readouterr().out.partition("The machine")[2]


def test_earlier_qualifications_in_a_folder_are_read_and_listed(tmp_path, capsys):
    record = read_record(GOOD)
    record.write(tmp_path / GOOD.name)
    record.id, record.summary["verdict"], record.summary["checks"][0]["verdict"] = "earlier", "fail", "fail"
    record.write(tmp_path / "launches" / "earlier" / GOOD.name)
    assert main(["report", str(tmp_path)]) == 0
    assert re.search(r"earlier +\S+ +node +fail +Matmul", capsys.readouterr().out)


@pytest.mark.parametrize("key", ["ranks", "checks", "series", "verdict"])
def test_a_damaged_qualification_is_named(tmp_path, capsys, key):
    record = read_record(GOOD)
    del record.summary[key]
    record.write(tmp_path / GOOD.name)
    assert main(["report", str(tmp_path)]) == 2
    assert f"is damaged: summary.{key}" in capsys.readouterr().err
