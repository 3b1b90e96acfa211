"""`compare` and `bisect` on loss curves: recorded ones, generated ones, and those of the real trainer."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bench.records import WPS, record, titan, titan_json, write_runs
from tests.tiny import ROOT, TINY, flags
from titan.bench.bisect import bisect_loss
from titan.results.loss import loss_gap
from titan.results.migration import migrate_record
from titan.spec.record import RunRecord, read_record

RESULTS, RELEASED = ROOT / "benchmarks/results", ROOT / "tests/spec/fixtures/run-format-1.json"
FALLING = 5 + 3 * np.exp(-np.arange(100) / 30)
STEADY = [100, 101, 99, 100, 100]


def trained(losses=FALLING, every=1, lr=1e-3, **changes):
    """The changes that give a record these losses, logged as the trainer would."""
    ends = sorted({1, *range(every, len(losses), every), len(losses)})
    windows = [
        {"step": end, "loss": float(np.mean(losses[begin:end])), "lr": lr}
        for begin, end in zip([0, *ends], ends, strict=False)
    ]
    decoder = {"applied__shape": {"dim": 256, "n_kv_heads": 2}, "applied__dtype": "float32"}
    return decoder | {"windows": windows, "applied__data_fingerprint": "abc"} | changes


def as_record(changes):
    return migrate_record(RunRecord.model_validate(record(100, **changes)))


@pytest.fixture
def judged(tmp_path, capsys):
    def compare(a, b, *words):
        sides = [write_runs(tmp_path / name, STEADY, **changes) for name, changes in (("a", a), ("b", b))]
        return titan_json(capsys, "compare", *sides, *words)

    return compare


@pytest.mark.parametrize("sweep", ["loss_curves", "float8_loss"])
def test_recorded_layouts_and_float8_differ_only_by_rounding(sweep, capsys):
    first, *others = sorted((RESULTS / sweep).glob("run-*.json"))
    for other in others:
        code, found = titan_json(capsys, "compare", first, other, "--metric", "loss")
        assert (code, found["metrics"]["loss"]["verdict"]) == (0, "same")


def test_one_released_record_a_side_shows_a_changed_curve(tmp_path, capsys):
    data = json.loads(RELEASED.read_text())
    data["windows"][-1]["loss"] *= 1.001
    (tmp_path / "run.json").write_text(json.dumps(data))
    assert titan_json(capsys, "compare", RELEASED, RELEASED)[1]["metrics"]["loss"]["verdict"] == "same"
    code, found = titan_json(capsys, "compare", RELEASED, tmp_path)
    assert (code, found["metrics"]["loss"]["verdict"]) == (1, "worse")
    assert found["metrics"]["loss"]["ratio"] == pytest.approx(1.001)


@pytest.mark.parametrize(
    ("b", "verdict"),
    [
        (trained(FALLING[::-1] - FALLING[-1] + FALLING[0]), "worse"),
        (trained(FALLING[0] + 2 * (FALLING - FALLING[0])), "changed"),
        (trained(np.r_[FALLING[:70], FALLING[70:] + 1]), "worse"),
        (trained(np.r_[FALLING[:40], FALLING[40:] * 1.02]), "same"),
        (trained(np.r_[FALLING[:40], FALLING[40:] * 1.02], lr=2e-3), "worse"),
        (trained(np.r_[FALLING[:40], FALLING[40:] * 1.02], lr=None), "same"),
        (trained(FALLING * 1.001), "worse"),
        (trained(FALLING * 1.001, applied__dtype="bfloat16"), "same"),
    ],
    ids=[
        "rises",
        "falls faster",
        "diverges late",
        "amplified rounding",
        "another rate",
        "no rate",
        "shifted",
        "bfloat16",
    ],
)
def test_a_changed_curve_fails_the_gate_and_rounding_does_not(judged, b, verdict):
    code, found = judged(trained(), b, "--fail-on", "worse", "--metric", "loss")
    assert (code, found["metrics"]["loss"]["verdict"]) == (int(verdict != "same"), verdict)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config__debug__seed": 1}, "debug.seed is 0 against 1"),
        ({"applied__data_fingerprint": "xyz"}, "data_fingerprint"),
        ({"applied__data_fingerprint": None}, "data_fingerprint is abc against unset"),
        ({"config__training__steps": 50}, "the schedule's length"),
        ({"config__checkpoint__initial_load_path": "other"}, "initial_load_path"),
        ({"applied__trainer": "peer"}, "applied.trainer"),
        ({"windows": []}, "no whole loss curve"),
        ({"windows": [{"step": 1, "loss": None}]}, "no whole loss curve"),
        ({"windows": [{"step": 1, "loss": 8}, {"step": 777, "loss": 5}]}, "metrics.log_freq"),
    ],
)
def test_a_loss_that_cannot_be_judged_says_why_and_is_undecided(judged, tmp_path, capsys, change, named):
    code, found = judged(trained(), trained(FALLING * 2) | change)
    assert code == 3 and "loss" not in found["metrics"] and named in found["not_judged"]["loss"]
    code, out, _ = titan(capsys, "compare", tmp_path / "a", tmp_path / "b", "--fail-on", "worse")
    assert code == 3 and named in out
    assert titan(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", WPS)[0] == 0
    code, found = titan_json(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", "loss")
    assert (code, found["metrics"]["loss"]["verdict"]) == (3, "incomparable")


@pytest.mark.parametrize(("tp", "code"), [(1, 1), (2, 3)])
def test_a_model_that_may_have_dropout_is_judged_in_one_layout(judged, tp, code):
    own = {"applied__shape": {"family": "custom"}}
    assert judged(trained(**own), trained(FALLING * 1.1, applied__layout__tp=tp, **own))[0] == code


def test_the_loss_of_forced_routing_is_not_compared_with_that_of_learned_routing(judged):
    code, found = judged(trained(), trained(FALLING * 2, config__debug__moe_force_load_balance=True))
    assert code == 3 and "moe_force_load_balance" in found["not_judged"]["loss"]


def test_seeds_are_paired_and_one_bad_launch_counts(tmp_path, capsys):
    for side in "ab":
        for seed in range(3):
            write_runs(tmp_path / side, [100], **trained(FALLING + seed, config__debug__seed=seed))
    assert titan(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", "loss")[0] == 0
    write_runs(tmp_path / "b", [100], **trained(FALLING + 1, config__debug__seed=2))
    assert titan(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", "loss")[0] == 1


def test_a_launch_of_a_seed_that_the_baseline_lacks_is_not_passed_over(judged, tmp_path):
    write_runs(tmp_path / "b", [100], **trained(FALLING * 2, config__debug__seed=1))
    code, found = judged(trained(), trained())
    assert code == 3 and "debug.seed is 0 against 1" in found["not_judged"]["loss"]


@pytest.mark.parametrize(("scale", "code"), [(1, 0), (2, 3)])
def test_records_without_a_data_fingerprint_pass_only_if_their_curves_agree(judged, scale, code):
    unknown = {"applied__data_fingerprint": None}
    assert judged(trained(**unknown), trained(FALLING * scale, **unknown))[0] == code


def test_the_loss_is_not_compared_without_curves_or_between_two_models(judged, tmp_path):
    assert judged({"windows": []}, {"windows": []})[0] == 0
    shutil.rmtree(tmp_path)
    assert judged(trained(), trained(FALLING * 2, applied__shape__dim=128), "--any-model")[0] == 0


def test_the_loss_is_not_judged_against_a_baseline_that_does_not_repeat(judged, tmp_path):
    write_runs(tmp_path / "a", [100], **trained(FALLING * 1.01))
    assert "among themselves" in judged(trained(), trained(FALLING * 0.995))[1]["not_judged"]["loss"]


def test_judging_the_loss_does_not_widen_the_other_intervals(judged, tmp_path):
    with_loss = judged(trained(), trained())[1]["metrics"][WPS]
    shutil.rmtree(tmp_path)
    assert judged({}, {})[1]["metrics"][WPS] == with_loss


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 12), min_size=2, max_size=80), st.integers(1, 30), st.integers(1, 30))
def test_how_often_a_curve_is_logged_changes_nothing(losses, every_a, every_b):
    a, b, higher = (
        as_record(trained(np.add(losses, rise), every)) for rise, every in ((0, every_a), (0, every_b), (0.01, every_b))
    )
    assert loss_gap([a], [b]).share < 1e-6
    assert len(losses) == 2 or loss_gap([a], [higher]).changed


def test_bisect_finds_the_commit_that_changed_the_curve_and_trains_each_once():
    calls = []

    def train(commit):
        calls.append(commit)
        seed = {"config__debug__seed": 1} if commit == "9" else {}
        return as_record(trained(FALLING * (1.1 if int(commit) >= 5 else 1 + 1e-6 * int(commit)), **seed))

    outcome = bisect_loss([str(index) for index in range(18)], train)
    assert (outcome.status, outcome.suspects, list(outcome.skipped)) == ("confirmed", ["5"], ["9"])
    assert outcome.change.value == pytest.approx(1.1) and len(calls) == len(set(calls))


@pytest.mark.slow
def test_real_runs_in_another_layout_agree_and_at_another_rate_do_not(tmp_path, capsys):
    runs = {
        "plain": {},
        "accumulated": {"training.local_batch_size": 1, "activation_checkpoint.mode": "full", "metrics.log_freq": 2},
        "doubled": {"optimizer.lr": 4e-3},
        "frozen": {"optimizer.lr": 0},
    }
    for name, own in runs.items():
        shared = {"training.global_batch_size": 2, "job.dump_folder": tmp_path / name, "metrics.peak_tflops": 1}
        assert titan(capsys, "train", *flags(TINY | shared | own))[0] == 0
    assert read_record(next((tmp_path / "plain/runs").iterdir())).config["optimizer"]["lr"] == 2e-3
    codes = [titan(capsys, "compare", tmp_path / "plain", tmp_path / name, "--metric=loss")[0] for name in runs]
    assert codes == [0, 0, 1, 1]
