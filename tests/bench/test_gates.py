"""`--fail-on worse`, and what an undecided comparison advises."""

import json
import os
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bench.records import MEMORY, WPS, record, titan, titan_json, write_runs, write_torchbench
from titan.results import stats

STEADY, GATE = [100, 101, 99, 100, 100], ("--fail-on", "worse")
VERDICTS, ENDINGS = {0: "pass", 1: "fail", 3: "undecided"}, {0: "passes", 1: "fails", 3: "is undecided"}


@pytest.mark.parametrize(
    ("rates", "changes", "plain", "gated"),
    [
        ([90, 91, 89, 90, 90], {}, 1, 1),
        ([110, 111, 109, 110, 110], {}, 0, 0),
        ([70, 120, 95, 80, 115], {}, 3, 0),
        ([1], {}, 3, 3),
        ([100], {}, 3, 3),
        (STEADY, {"environment__device_name": "A100"}, 3, 3),
        (STEADY, {"applied__dtype": "float32"}, 3, 3),
        (STEADY, {"status": "failed"}, 3, 1),
        (STEADY, {"status": "oom"}, 3, 1),
        (STEADY, {"status": "running"}, 3, 1),
        (STEADY, {"summary__steps": 0}, 3, 1),
        ([*STEADY, None], {}, 3, 1),
    ],
)
def test_compare_fails_on_a_regression_or_a_candidate_without_results(tmp_path, capsys, rates, changes, plain, gated):
    sides = write_runs(tmp_path / "a", STEADY), write_runs(tmp_path / "b", rates, **changes)
    assert titan(capsys, "compare", *sides)[0] == plain
    code, out, _ = titan(capsys, "compare", *sides, *GATE)
    assert code == gated and f"The gate {ENDINGS[gated]}" in out
    for words, expected in (((), plain), (GATE, gated)):
        assert titan_json(capsys, "compare", *sides, *words)[1]["verdict"] == VERDICTS[expected]


@pytest.mark.parametrize("rates", [[0.5, 2], [40, 75], [5, 10, 110]])
def test_the_gate_does_not_pass_a_large_slowdown_that_noise_leaves_unproven(tmp_path, capsys, rates):
    sides = write_runs(tmp_path / "a", [100, 101]), write_runs(tmp_path / "b", rates)
    code, found = titan_json(capsys, "compare", *sides, *GATE)
    assert (code, found["metrics"][WPS]["verdict"]) == (3, "inconclusive") and WPS in found["undecided"][0]


def test_the_gate_is_undecided_if_every_launch_of_the_baseline_failed(tmp_path, capsys):
    a, b = write_runs(tmp_path / "a", STEADY, status="failed", case="x"), write_runs(tmp_path / "b", STEADY, case="y")
    assert titan(capsys, "compare", a, b, *GATE)[0] == 3
    write_runs(a, STEADY, case="y")
    assert titan_json(capsys, "compare", a, b, *GATE)[1]["undecided"] == ["neither side has a usable result for x"]
    assert titan(capsys, "compare", a, b, *GATE, "--metric", "loss", "--metric", WPS)[0] == 3


def test_an_unusable_baseline_launch_does_not_fail_the_candidate(tmp_path, capsys):
    a, b = write_runs(tmp_path / "a", STEADY), write_runs(tmp_path / "b", STEADY)
    write_runs(a, [100], status="failed")
    assert [titan(capsys, "compare", *sides, *GATE)[0] for sides in ((a, b), (b, a))] == [0, 1]


@pytest.mark.parametrize("crashed", [False, True])
def test_a_lost_case_fails_unless_it_is_left_out(tmp_path, capsys, crashed):
    for side, cases in {"a": "xyz", "b": "xy"}.items():
        for case in cases:
            write_runs(tmp_path / side, STEADY, case=case)
    write_runs(tmp_path / "b", [100] * crashed, case="z", status="failed")
    words = ["compare", tmp_path / "a", tmp_path / "b", *GATE]
    code, found = titan_json(capsys, *words)
    assert code == 1 and ("status failed" if crashed else "no result for z") in found["gate_failures"][0]
    assert titan(capsys, *words, "--metric", "x/*")[0] == 0


def test_an_undecided_comparison_says_what_would_decide_it(tmp_path, capsys):
    a, b = write_runs(tmp_path / "a", STEADY), write_runs(tmp_path / "b", [90, 110, 97, 94, 105])
    more = titan_json(capsys, "compare", a, b)[1]["more_repeats"]
    assert more > 5 and f"About {more} more launches per side" in titan(capsys, "compare", a, b)[1]
    assert titan_json(capsys, "compare", a, b, "--margin", "6%")[1]["more_repeats"] < more
    assert "at least 2 more" in titan(capsys, "compare", a, write_runs(tmp_path / "one", [100]))[1]
    assert titan_json(capsys, "compare", a, a)[1]["more_repeats"] is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from([1.0, 2.0]) | st.floats(1e-3, 1e3), min_size=1, max_size=12)] * 2, st.integers(1, 6))
def test_the_advice_is_a_count_for_any_samples(a, b, metrics):
    assert 1 <= stats.more_repeats_for_all([(a, b)] * metrics, 0.05, 0.03) <= 10**6


def write_nights(folder, levels, first=0, **changes):
    noise = np.random.default_rng(0).lognormal(0, 0.005, len(levels))
    for night, rate in enumerate(np.multiply(levels, noise).tolist(), first):
        began = datetime.fromtimestamp(1767225600 + 86400 * night, UTC).isoformat()  # from 2026-01-01
        write_runs(folder, [rate], started_at=began, environment__git_commit=f"{night:08}abcd", **changes)
    return folder


@pytest.mark.parametrize(
    ("levels", "code"),
    [
        ([100] * 20, 0),
        ([100] * 12 + [80] * 8, 1),
        ([100] * 12 + [120] * 8, 0),
        ([100] * 8 + [80] * 8 + [100] * 8, 0),
        ([100] * 8 + [80] * 8 + [90] * 8, 1),
        ([100] * 8 + [120] * 8 + [110] * 8, 1),
        ([100] * 19 + [70], 0),
        ([100] * 19 + [10], 3),
        ([100] * 18 + [80] * 2, 3),
        ([100] * 16 + [10] * 4, 3),
        ([100] * 6 + [70] * 4, 3),
        ([100] * 16 + [130] * 4, 0),
        ([100] * 15 + [80, 60, 40, 20, 10], 1),
        ([100] * 4 + [50] * 8, 3),
        ([100] * 9, 3),
    ],
    ids=[
        "flat",
        "slower",
        "faster",
        "mended",
        "half mended",
        "a gain half lost",
        "one slow night",
        "one night at a tenth",
        "two slow nights",
        "four nights at a tenth",
        "four of ten",
        "four fast nights",
        "falling",
        "slower from the fifth",
        "too short",
    ],
)
def test_history_fails_while_a_regression_stands(tmp_path, capsys, levels, code):
    write_nights(tmp_path, levels)
    for words, expected in (((), 3 if code else 0), (GATE, code)):
        found, result = titan_json(capsys, "history", tmp_path, *words)
        assert (found, result["verdict"]) == (expected, VERDICTS[expected])
    assert f"The gate {ENDINGS[code]}" in titan(capsys, "history", tmp_path, *GATE)[1]


@pytest.mark.parametrize(
    ("loss", "changes", "code"),
    [(5, {}, 1), (5, {"config__debug__seed": 1}, 1), (5, {"applied__data_fingerprint": "xyz"}, 3), (2, {}, 0), (None, {}, 3)],
)  # fmt: skip
def test_history_follows_the_final_loss(tmp_path, capsys, loss, changes, code):
    write_nights(tmp_path, [100] * 10, case="x")
    write_nights(tmp_path, [100] * 10, 10, case="x", windows=[{"step": 4, "loss": loss}], **changes)
    found, result = titan_json(capsys, "history", tmp_path, *GATE)
    assert found == code and [text[:4] for text in result["gate_failures"] + result["undecided"]] == ["loss"] * bool(
        code
    )


@pytest.mark.parametrize(
    ("nights", "code"), [(range(24), 0), (range(23), 3), (range(12), 3), (range(0, 24, 2), 0), (range(0, 21, 2), 3)]
)
def test_a_series_that_ended_is_undecided_and_a_rarer_one_is_not(tmp_path, capsys, nights, code):
    write_nights(tmp_path, [100] * 24, case="x")
    for night in nights:
        write_nights(tmp_path, [100], night, case="y")
    found, result = titan_json(capsys, "history", tmp_path, *GATE)
    assert (found, result["metrics"][f"y/{WPS}"]["ended"]) == (code, bool(code))
    assert titan(capsys, "history", tmp_path, *GATE, "--metric", "x/*")[0] == 0


def test_a_metric_that_the_newest_results_lack_is_undecided(tmp_path, capsys):
    write_torchbench(tmp_path, {"kept": [1] * 14, "lost": [1] * 12 + [None] * 2})
    code, found = titan_json(capsys, "history", tmp_path, *GATE)
    assert code == 3 and [text.split()[0] for text in found["undecided"]] == ["lost"]


def test_a_regression_is_accepted_by_starting_after_it(tmp_path, capsys):
    write_nights(tmp_path, [100] * 12 + [80] * 12)
    code, found = titan_json(capsys, "history", tmp_path, *GATE, "--since", "2026-01-13")
    assert (code, found["metrics"][WPS]["points"]) == (0, 12)
    code, _, err = titan(capsys, "history", tmp_path, "--since", "2027-01-01")
    assert code == 2 and "earlier --since" in err


@pytest.mark.parametrize("fault", ["crash", "no speed", "truncated", "missing"])
def test_history_fails_on_a_broken_night_until_a_later_one_runs(tmp_path, capsys, fault):
    write_nights(tmp_path, [100] * 12, case="x")
    (night := tmp_path / "night").mkdir()
    if fault == "truncated":
        (night / "run.json").write_text("{")
        os.utime(night / "run.json", (0, datetime(2026, 1, 13, tzinfo=UTC).timestamp()))
    elif fault == "missing":
        manifest = {"id": "20260113-000000-000-abcd", "cases": {"x": {"repeats": 2, "settings": {}}}}
        (night / "sweep.json").write_text(json.dumps(manifest))
    else:
        broken = {"status": "failed"} if fault == "crash" else {"summary__tokens_per_s_per_device": None}
        write_nights(night, [100], 12, case="x", sweep="20260113-000000-000-abcd", **broken)
    if fault != "truncated":  # a repeat of the same night does not make up for it
        repeat = record(100, case="x", sweep="20260113-000000-000-abcd", started_at="2026-01-13T01:00:00+00:00")
        (night / "run-2.json").write_text(json.dumps(repeat))
    code, found = titan_json(capsys, "history", tmp_path, *GATE)
    assert code == 1 and str(night) in found["gate_failures"][0]
    write_nights(tmp_path, [100], 13, case="x")
    assert titan(capsys, "history", tmp_path, *GATE)[0] == 0


@pytest.mark.parametrize(("newest", "words"), [([70], "lower"), ([130, 70, 70, 70], "lower"), ([130] * 2, "higher")])
def test_history_gives_size_and_direction_of_the_newest_points(tmp_path, capsys, newest, words):
    write_nights(tmp_path, [100] * 20 + newest)
    metrics = titan_json(capsys, "history", tmp_path)[1]["metrics"]
    found = metrics[WPS]["newest"]
    assert (found["points"], found["worse"]) == (newest.count(newest[-1]), words == "lower")
    assert found["ratio"] == pytest.approx(newest[-1] / 100, rel=0.01) and metrics[MEMORY]["newest"] is None
    assert f"{abs(found['ratio'] - 1):.1%} {words}" in titan(capsys, "history", tmp_path)[1]


def test_history_plots_by_date_or_commit(tmp_path, capsys):
    folder = write_nights(tmp_path / "nights", [100] * 25 + [80] * 15)

    def image(*words):
        assert titan(capsys, "history", folder, "--metric", WPS, "--out", tmp_path / "h.md", *words)[0] == 3
        return (tmp_path / "h-plots/history-1.svg").read_text()

    assert "2026-Feb" in image() and ">00000025<" in image("--plot-by", "commit")


def test_an_axis_that_the_results_lack_is_refused(tmp_path, capsys):
    write_runs(tmp_path / "runs", STEADY)
    next(write_torchbench(tmp_path / "tb", {"m": [1]}).iterdir()).rename(tmp_path / "tb/metrics-a.json")
    out = ["--out", tmp_path / "h.html"]
    for words, message in (
        (["runs", "--plot-by=commit", *out], "names no commit"),
        (["tb", "--plot-by=date", *out], "no time in its name"),
        (["runs", "--plot-by=date"], "add --out"),
    ):
        code, _, err = titan(capsys, "history", tmp_path / words[0], *words[1:])
        assert code == 2 and message in err and not (tmp_path / "h.html").exists()


@pytest.mark.parametrize(
    ("ending", "code"),
    [([10, 10, 10, 100], 3), ([10, 10, 10, 100] * 3, 3), ([10, 100] * 6, 3), ([10] * 3 + [100] * 5, 0)],
)
def test_one_good_night_does_not_clear_repeated_drops(tmp_path, capsys, ending, code):
    write_nights(tmp_path, [100] * 15 + ending)
    assert titan_json(capsys, "history", tmp_path, *GATE)[0] == code
