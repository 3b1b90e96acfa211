import base64
import csv
import json
import re
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.bench.records import MEMORY, WPS, titan, titan_json, write_runs
from titan.report.document import Code, Table, one_line, to_markdown

AWKWARD = "=1+1 | <script>x</script> `a` *b* $\\frac{$ [c](d) &amp; 模型"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.images, self.in_cell = set(), [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True
        elif tag == "img":
            self.images.append(dict(attributes)["src"])

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.in_cell:
            self.rows[-1][-1] += data


def render(markdown):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "results"
    profile = {"summary__breakdown": {"matmul": 0.3, "idle": 0.1}, "summary__matmul_floor_s": 0.25}
    write_runs(folder, [990, 995, 1000, 1000, 1005, 1010], case="base", **profile)
    command = ["titan", "train", "--job.description", AWKWARD, "--job.dump_folder=x"]
    write_runs(folder, [1200] * 6, case=AWKWARD, command=command, summary__straggler={"rank": 1, "ratio": 1.3})
    write_runs(folder, [900] * 2, case="four", environment__world_size=4)
    write_runs(folder, [None], case="huge", status="oom", error="Traceback\nout of memory")
    write_runs(folder, [5555], case="dry", simulated=True)
    return folder


@pytest.mark.parametrize("name", ["report.html", "my report.md"])
def test_a_report_shows_the_numbers_and_keeps_text_as_text(results, tmp_path, capsys, name):
    out = tmp_path / name
    code, _, err = titan(capsys, "report", results, "--out", out, "--baseline", "base")
    text = out.read_text()
    page = Page(text) if name.endswith("html") else render(text)
    assert code == 0 and "oom (out of memory)" in err and "oom (out of memory)" in text
    assert page.rows[1][:4] == ["base", "6", "1,000 (990 to 1,010)", "50.0 (50.0 to 50.0)"]
    assert page.rows[2][0] == AWKWARD and page.rows[2][-1] == "rank 1 in 6 of 6"
    assert [AWKWARD, "base", "WPS", "1.200", "1.188 to 1.212", "better"] in page.rows
    assert any(row[0] == "four" and row[-1] == "incomparable (different hardware)" for row in page.rows)
    assert ["base", "300.0 (75%)", "100.0 (25%)", "250.0"] in page.rows
    assert shlex.split(page.rows[-2][1]) == ["titan", "train", "--job.description", AWKWARD]
    assert "5,555" not in text and not page.tags & {"script", "a", "em", "link"}
    if name.endswith("html"):
        images = [base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in page.images]
    else:
        images = [(tmp_path / source.replace("%20", " ")).read_bytes() for source in page.images]
    throughput, _, scaling, loss = (" ".join(ElementTree.fromstring(image).itertext()) for image in images)
    assert "<script>x</script>" in throughput and "Scaling" in scaling and AWKWARD in loss


@given(st.text("ab `*_|\\<>&#[]()~$!-\n\x1b", min_size=1), st.sampled_from([str, Code]))
def test_any_text_survives_a_markdown_table(text, kind):
    page = render(to_markdown([Table(["x", "y"], [[kind(text), "end"]])]))
    assert [cell.strip() for cell in page.rows[1]] == [one_line(text).strip(), "end"]


@pytest.mark.parametrize(("in_turns", "verdict"), [(True, "better"), (False, "inconclusive")])
def test_launches_are_paired_only_if_they_took_turns(tmp_path, capsys, in_turns, verdict):
    for number, machine in enumerate([700, 1300, 900, 1100, 800, 1200, 1000]):
        for side, (case, gain) in enumerate([("base", 1), ("new", 1.1)]):
            minute = 2 * number + (side + number) % 2 if in_turns else 7 * side + number
            write_runs(tmp_path, [machine * gain], case=case, started_at=f"2026-01-01T00:{minute:02}:00+00:00")
    out = titan(capsys, "report", tmp_path, "--baseline", "base")[1]
    interval = r"1\.100 to 1\.100" if in_turns else r"0\.\d+ to 1\.\d+"
    assert re.search(rf"WPS +1\.100 +{interval} +{verdict}", out)


def test_csv_has_full_precision_and_no_formula(results, tmp_path, capsys):
    titan(capsys, "report", results, "--out", tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(encoding="utf-8", newline="") as file:
        rows = {(row["case"], row["metric"]): row for row in csv.DictReader(file)}
    assert [float(rows["base", WPS][key]) for key in ("median", "low", "high")] == [1000, 990, 1010]
    assert (f"'{AWKWARD}", MEMORY) in rows


def test_torchbench_export_is_lower_is_better_and_reads_back(results, tmp_path, capsys):
    out = tmp_path / "metrics-20260101000000.json"
    titan(capsys, "report", results, "--out", out)
    data = json.loads(out.read_text())
    assert data.keys() == {"name", "environ", "metrics"} and data["metrics"]["base/device_ms_per_token"] == 1
    assert re.search(r"four/device_ms_per_token +1 +1.111", titan(capsys, "report", out)[1])


def test_the_same_case_from_two_folders_gets_two_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "old", [100], case="x")
    write_runs(tmp_path / "new", [200], case="x")
    assert re.search(r"old: x +1 +100 .*\nnew: x +1 +200 ", titan(capsys, "report", "old", "new")[1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "r.pdf"], "names no format"),
        (["--baseline", "nothing"], "matches no case"),
        (["--out", "results/runs/0000/run.json"], "is a run record"),
        (["--out", "results/runs/0000/run.json/r.csv"], "cannot write"),
    ],
)
def test_bad_input_is_refused_with_a_message(results, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = titan(capsys, "report", "results", *words)
    assert code == 2 and message in err


@pytest.mark.parametrize("changes", [{"summary__peak_disturbed": True}, {"summary__mfu_causal": 9}])
def test_a_disturbed_ceiling_gives_no_mfu(tmp_path, capsys, changes):
    write_runs(tmp_path, [100], summary__mfu=9.5, summary__peak_source="measured", **changes)
    assert {row["metric"] for row in titan_json(capsys, "report", tmp_path)[1]["rows"]} == {WPS, MEMORY}
    out = titan(capsys, "report", tmp_path)[1]
    assert "950" not in out and "MFU leaves out 1 of the launches" in " ".join(out.split())
