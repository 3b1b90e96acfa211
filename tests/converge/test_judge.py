"""`titan converge`: its statistics, its verdicts on stored runs, and what it refuses."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from scipy import stats

from tests.bench.trained import failure, write_launch
from titan.cli.main import main
from titan.converge import judge
from titan.converge.reference import load_reference
from titan.converge.task import PRESET, preset_settings
from titan.spec.layout import Layout
from titan.spec.load import load_config

REFERENCE = load_reference()
LOSSES = np.array(list(REFERENCE.losses.values()))
USUAL = dict(zip(REFERENCE.steps, LOSSES.mean(0).tolist(), strict=True))
NORMS = dict(zip(REFERENCE.steps, np.mean(list(REFERENCE.grad_norms.values()), 0).tolist(), strict=True))


def shifted(by):
    return {step: loss + by for step, loss in USUAL.items()}


def write_run(folder, curve=USUAL, seed=0, overrides=None, first=1, last=None, norm_factor=1, **changes):
    """Writes a launch of the preset that follows `curve` until it reaches the target."""
    reached = next((step for step, loss in curve.items() if loss <= REFERENCE.target_loss), None)
    last = last or reached or max(curve)
    fields = {
        "config": load_config(PRESET, {"debug.seed": seed} | (overrides or {})).model_dump(mode="json"),
        "windows": [
            {"step": step, "validation_loss": loss, "grad_norm": norm_factor * NORMS[step]}
            for step, loss in curve.items()
            if first <= step <= last
        ],
        "applied__layout": asdict(Layout(1, 1, 1, 1, 1, 32, 32, 64)),
        "applied__data_fingerprint": REFERENCE.data_fingerprint,
        "applied__validation_fingerprint": REFERENCE.validation_fingerprint,
        "summary__tokens_to_target": last * REFERENCE.tokens_per_step if last == reached else None,
    }
    return write_launch(folder, seed, first=first, last=last, **fields | changes)


def judged(folder, capsys):
    code = main(["converge", "--results", str(folder), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_the_reference_is_of_the_preset_as_it_is_now():
    """If this fails, run scripts/converge_reference.py."""
    now = preset_settings()
    assert {key: now[key] for key in REFERENCE.settings if key in now} == REFERENCE.settings
    assert len(REFERENCE.losses) >= 10 and not REFERENCE.measured_with["git_dirty"]


def test_a_prediction_interval_ends_where_a_two_sample_t_test_does():
    values = np.random.default_rng(0).lognormal(1, 0.1, 12)
    logs = np.log(values)
    for bound in judge.prediction_interval(values, 0.02):
        test = stats.ttest_ind_from_stats(logs.mean(), logs.std(ddof=1), 12, math.log(bound), 0, 1)
        assert test.pvalue == pytest.approx(0.02)


def test_the_tokens_are_interpolated_at_the_first_crossing():
    target = REFERENCE.target_loss
    curve = {10: target + 1, 20: target + 0.3, 30: target - 0.1, 40: target + 0.1, 50: target - 1}
    assert judge.tokens_to_target(curve, REFERENCE) == pytest.approx(27.5 * REFERENCE.tokens_per_step)
    assert judge.tokens_to_target({10: target + 1, 20: target + 1e-9}, REFERENCE) is None


def test_each_reference_run_passes_against_the_others():
    for seed, curves in zip(REFERENCE.losses, REFERENCE.runs, strict=True):
        others = {other: losses for other, losses in REFERENCE.losses.items() if other != seed}
        checks = judge.check_curves(curves, REFERENCE.model_copy(update={"losses": others}))
        assert all(check.passed for check in checks), seed


@pytest.mark.parametrize(
    ("curve", "code", "said"),
    [
        (USUAL, 0, "passed"),
        (shifted(0.08), 1, "too high"),
        (shifted(-0.08), 1, "too low"),
        (shifted(1), 1, "missed"),
        (shifted(-2), 1, "ended earlier"),
        (USUAL | {step: loss + 0.1 for step, loss in USUAL.items() if step > 160}, 1, "too high"),
        (USUAL | {step: loss + 0.2 for step, loss in USUAL.items() if step < 80}, 1, "too high"),
    ],
)
def test_a_curve_fails_on_either_side_and_in_any_stretch(tmp_path, capsys, curve, code, said):
    write_run(tmp_path, curve)
    assert main(["converge", "--results", str(tmp_path)]) == code
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_gradient_of_the_wrong_size_fails_although_the_loss_is_right(tmp_path, capsys, factor):
    write_run(tmp_path, norm_factor=factor)
    code, result = judged(tmp_path, capsys)
    assert (code, [check["passed"] for check in result["runs"][0]["checks"]]) == (1, [True, True, False, True])


def test_healthy_runs_do_not_hide_one_that_diverged(tmp_path, capsys):
    for seed in range(3):
        write_run(tmp_path, seed=seed)
    assert judged(tmp_path, capsys)[0] == 0
    write_run(tmp_path, last=20, **failure("not_finite"))
    code, result = judged(tmp_path, capsys)
    assert (code, [run["verdict"] for run in result["runs"]]) == (1, ["pass"] * 3 + ["fail"])


def test_the_launches_of_a_resumed_run_are_judged_as_one(tmp_path, capsys):
    clock = {"summary__clock_began_at": 5.0, "overrides": {"checkpoint.enable": True}}
    write_run(tmp_path, last=120, **failure("rank_died"), **clock)
    second = write_run(tmp_path, first=101, **clock)
    code, result = judged(tmp_path, capsys)
    assert (code, len(result["runs"])) == (0, 1)
    code, result = judged(second, capsys)
    assert code == 3 and "whole dump folder" in result["runs"][0]["reason"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"overrides": {"optimizer.lr": 0.1}}, "optimizer.lr is 0.1, not 0.003"),
        ({"applied__data_fingerprint": "other"}, "its data"),
        ({"last": 50, **failure("rank_died")}, "did not finish"),
    ],
)
def test_a_run_that_says_nothing_leaves_it_undecided(tmp_path, capsys, changes, reason):
    write_run(tmp_path, seed=1)
    write_run(tmp_path, **changes)
    code, result = judged(tmp_path, capsys)
    assert (code, result["verdict"]) == (3, "undecided") and reason in result["runs"][1]["reason"]


def test_a_damaged_or_simulated_record_leaves_it_undecided(tmp_path, capsys):
    write_run(tmp_path / "damaged")
    write_run(tmp_path / "damaged").write_text("{")
    write_run(tmp_path / "simulated", stand_in=True)
    for name in ("damaged", "simulated"):
        code, result = judged(tmp_path / name, capsys)
        assert (code, len(result["problems"])) == (3, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--optimizer.name Muon", "optimizer.name is 'Muon', not 'AdamW'"),
        ("--training.steps 10", "training.steps is 10"),
        ("--validation.target_loss 9", "validation.target_loss is 9"),
        ("--checkpoint.initial_load_path x", "checkpoint.initial_load_path"),
        ("--checkpoint.enable", "--results"),
        ("--comm.mode fake_tensors", "nothing to judge"),
        ("--results . --nproc 2", "leave out --nproc"),
    ],
)
def test_what_the_reference_does_not_cover_is_refused_at_once(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    assert main(["converge", *words.split()]) == 2
    assert said in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_run_whose_first_launch_died_while_it_started_is_judged(tmp_path, capsys):
    died = write_run(tmp_path, windows=[], **failure("rank_died"))
    died.write_text(json.dumps(json.loads(died.read_text()) | {"applied": {}, "summary": {"clock_began_at": 5.0}}))
    write_run(tmp_path, summary__clock_began_at=5.0)
    code, found = judged(tmp_path, capsys)
    assert (code, len(found["runs"])) == (0, 1)


def test_a_record_without_its_layout_is_not_judged(tmp_path, capsys):
    write_run(tmp_path, applied__layout={"tp": 1})
    assert main(["converge", "--results", str(tmp_path)]) == 3
    assert "damaged" in capsys.readouterr().out
