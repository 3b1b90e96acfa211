"""`titan report` shows what runs learnt, and names the winner or says why there is none."""

import csv
import json
import re

import pytest

from scripts.update_performance import main as update_performance
from tests.bench.records import WPS, titan, titan_json, write_runs
from tests.bench.trained import (
    DIVERGES,
    LOSS,
    MISS,
    STEP_TOKENS,
    TARGET,
    TIME,
    TIMES_OUT,
    TOKENS,
    failure,
    write_launch,
    write_losses,
    write_targets,
)
from titan.report.load import load_report
from titan.report.quality_plots import learning_curves

MUON = {"case": "muon", "config__optimizer__name": "Muon"}


def rows_of(capsys, folder):
    return {(row["case"], row["metric"]): row for row in titan_json(capsys, "report", folder)[1]["rows"]}


def ranking(capsys, folder, metric):
    (found,) = titan_json(capsys, "report", folder, "--rank-by", metric)[1]["rankings"]
    return found


def words(capsys, folder, metric):
    return " ".join(titan(capsys, "report", folder, "--rank-by", metric)[1].split())


def test_the_winner_by_tokens_need_not_win_by_time(tmp_path, capsys):
    write_targets(tmp_path, [100, 104, 98, 102, 100], case="adamw")
    write_targets(tmp_path, [70, 74, 68, 70, 72], step_s=2, **MUON)
    by_tokens, by_time = titan_json(capsys, "report", tmp_path, "--rank-by", TOKENS, "--rank-by", TIME)[1]["rankings"]
    assert (by_tokens["winner"], by_time["winner"]) == ("muon", "adamw")
    assert by_tokens["interval"][0] < 0.7 < by_tokens["interval"][1] < 0.75
    assert f'The winner of 2 cases is "muon", with {70 * STEP_TOKENS:,} tokens' in words(capsys, tmp_path, TOKENS)


def test_batch_and_precision_may_differ_in_a_ranking_by_loss(tmp_path, capsys):
    write_losses(tmp_path, [3.0, 3.2, 3.1], case="plain")
    other = {"applied__layout__global_batch_size": 64, "applied__dtype": "float32"}
    write_losses(tmp_path, [2.95, 3.15, 3.04], case="other", **other)
    write_losses(tmp_path, [DIVERGES] * 3, case="too fast")
    found = ranking(capsys, tmp_path, LOSS)
    assert (found["winner"], found["cases"]) == ("other", ["other", "plain", "too fast"])


@pytest.mark.parametrize("miss", [MISS, DIVERGES, TIMES_OUT])
def test_a_case_that_is_quick_only_when_it_arrives_does_not_win(tmp_path, capsys, miss):
    write_targets(tmp_path, [100, 104, 98, 102, 100], case="steady")
    write_targets(tmp_path, [40, miss, miss, 42, miss], case="lucky")
    found = ranking(capsys, tmp_path, TOKENS)
    assert (found["winner"], found["cases"]) == (None, ["steady", "lucky"])
    row = rows_of(capsys, tmp_path)["lucky", TOKENS]
    assert (row["median"], row["seeds"], row["misses"]) == (None, 5, 3)
    assert "reached 2 of 5" in words(capsys, tmp_path, TOKENS)


@pytest.mark.parametrize(
    ("a", "b", "seeds", "reason"),
    [
        ([MISS] * 3, [MISS, DIVERGES, MISS], None, "no run reached the target"),
        ([100] * 5, [50] * 5, [7] * 5, "a verdict needs seeds"),
        ([100, 80, 120], [90, 110, 84], None, "More seeds may tell them apart"),
        ([20] * 5, [18] * 5, None, "validate more often"),
        ([100] * 5, [100] * 5, None, "the same within 3.0%"),
    ],
)
def test_the_report_says_why_there_is_no_winner(tmp_path, capsys, a, b, seeds, reason):
    write_targets(tmp_path, a, seeds, case="adamw")
    write_targets(tmp_path, b, seeds, **MUON)
    assert ranking(capsys, tmp_path, TOKENS)["winner"] is None
    assert re.search(f"No winner: .*{reason}", words(capsys, tmp_path, TOKENS))


def test_a_case_with_a_crashed_launch_is_not_the_winner(tmp_path, capsys):
    write_targets(tmp_path, [100, 104, 98], case="adamw")
    write_targets(tmp_path, [50, 52, 50, "error"], **MUON)
    assert ranking(capsys, tmp_path, TOKENS)["winner"] is None
    assert "some of its launches are unusable" in words(capsys, tmp_path, TOKENS)


def test_a_case_on_other_validation_data_is_not_ranked(tmp_path, capsys):
    write_losses(tmp_path, [3.0, 3.1, 3.2], case="a")
    write_losses(tmp_path, [2.9, 3.0, 3.1], case="b")
    write_losses(tmp_path, [1.0, 1.1, 1.2], case="easy", applied__validation_fingerprint="other")
    assert ranking(capsys, tmp_path, LOSS)["cases"] == ["b", "a"]
    assert "easy: different validation data or tokenizer" in words(capsys, tmp_path, LOSS)


def test_the_launches_of_one_run_are_one_result_with_one_curve(tmp_path, capsys):
    same_run = {"case": "x", "summary__clock_began_at": 5.0, "config__validation__target_loss": TARGET}
    write_launch(tmp_path, 0, first=1, last=6, **same_run | failure("not_finite"))
    write_targets(tmp_path, [10], first=5, **same_run)
    row = rows_of(capsys, tmp_path)["x", TOKENS]
    assert (row["launches"], row["misses"], row["median"]) == (1, 0, 10 * STEP_TOKENS)
    by_tokens, by_time, *training = learning_curves(load_report([tmp_path]).recipes)
    assert [list(one.x) for one in by_time.series] == [[2, 4, 6, 8, 10]]
    assert by_tokens.series[0].x == [step * STEP_TOKENS for step in (2, 4, 6, 8, 10)]
    assert (by_tokens.series[0].y[0], training[0].series[0].y[0], by_time.levels[0][0]) == (8, 5, TARGET)


def test_a_resumed_run_stays_with_the_other_seeds_of_its_recipe(tmp_path):
    same_run = {"summary__clock_began_at": 5.0, "config__validation__target_loss": TARGET}
    write_launch(tmp_path, 0, last=6, status="running", **same_run)
    write_targets(tmp_path, [10], first=5, config__training__global_batch_size=16, **same_run)
    write_targets(tmp_path, [12, 14], seeds=[1, 2])
    assert [(one.seeds, one.reached) for one in load_report([tmp_path]).recipes] == [(3, 3)]


def test_a_case_without_a_validation_does_not_shift_the_colours_of_the_others(tmp_path):
    write_losses(tmp_path, [DIVERGES], case="early", windows=[{"step": 1, "loss": 9, "tokens_seen": 8, "elapsed_s": 1}])
    write_losses(tmp_path, [3.0], case="fine")
    plots = learning_curves(load_report([tmp_path]).recipes)
    assert [[one.label for one in plot.series] for plot in plots] == [["fine"]] * 2 + [["fine", "early"]] * 2


def test_repeats_of_a_seed_give_no_interval(tmp_path, capsys):
    write_losses(tmp_path, [3.0, 3.001, 3.002, 3.0], [1] * 4, case="x")
    row = rows_of(capsys, tmp_path)["x", LOSS]
    assert (row["launches"], row["seeds"], row["low"]) == (4, 1, None)


def test_a_target_that_is_met_before_the_first_step_takes_no_tokens(tmp_path, capsys):
    write_targets(tmp_path, [0] * 3, case="pretrained", summary__time_to_target_s=2.5)
    write_targets(tmp_path, [100, 102, 98], case="scratch")
    assert rows_of(capsys, tmp_path)["pretrained", TOKENS]["median"] == 0
    assert ranking(capsys, tmp_path, TOKENS)["winner"] == "pretrained"


def test_the_exports_hold_quality_and_keep_a_name_as_text(tmp_path, capsys):
    name, runs = "=1+<b>", tmp_path / "runs"
    write_targets(runs, [10, 12, 14], case=name, summary__joules_to_target=900.0)
    write_targets(runs, [MISS] * 3, case="slow")
    for suffix in ("csv", "json", "html"):
        assert titan(capsys, "report", runs, "--out", tmp_path / f"out.{suffix}")[0] == 0
    rows = {(row["case"], row["metric"]): row for row in csv.DictReader((tmp_path / "out.csv").open())}
    assert [float(rows[f"'{name}", metric]["median"]) for metric in (TIME, "joules_to_target")] == [12, 900]
    assert (rows["slow", TOKENS]["median"], rows["slow", TOKENS]["misses"]) == ("", "3")
    metrics = json.loads((tmp_path / "out.json").read_text())["metrics"]
    assert (metrics[f"{name}/{TOKENS}"], metrics[f"slow/{TOKENS}"]) == (12 * STEP_TOKENS, None)
    assert f"{name}/{LOSS}" not in metrics
    page = (tmp_path / "out.html").read_text()
    assert "<b>" not in page and "Joules to target" in page
    assert all(f"{loss} loss against {x}" in page for loss in ("Training", "Validation") for x in ("tokens", "time"))


def test_a_metric_that_the_results_lack_cannot_rank_them(tmp_path, capsys):
    code, _, err = titan(capsys, "report", write_runs(tmp_path, [100]), "--rank-by", TOKENS)
    assert code == 2 and f"cannot be ranked by {TOKENS}; use one of ['{WPS}']" in err


def test_a_ranked_sweep_is_published_as_its_report_shows_it(tmp_path, capsys):
    sweep, folder, page = tmp_path / "sweep", tmp_path / "benchmarks/results/x", tmp_path / "docs/performance.md"
    write_targets(sweep, [100, 104, 98, 102], case="adamw")
    write_targets(sweep, [70, 74, 68, 70], step_s=2, **MUON)
    write_targets(sweep, [MISS, DIVERGES, MISS, MISS], case="slow")
    write_targets(sweep, [10, 10, 12, 10], case="hidden")
    folder.mkdir(parents=True)
    page.parent.mkdir()
    page.write_text("<!-- results: x -->\n<!-- end -->\n")
    block = f'sections = ["quality", "winner"]\nrank_by = ["{TOKENS}", "{TIME}"]\nhidden = ["hidden"]'
    (folder / "block.toml").write_text(block)
    assert update_performance([f"--root={tmp_path}", "--add", "x", str(sweep)]) == 0
    text = page.read_text()
    assert re.findall(r'The winner of 3 cases is "(\w+)"', text) == ["muon", "adamw"]
    assert "0 of 4" in text and "1 diverged" in text and "hidden" not in text and "status failed" not in text
    capsys.readouterr()
    assert rows_of(capsys, folder) == rows_of(capsys, sweep)
