"""`titan compare` and `titan history` judge what runs learnt, and leave the gates on speed as they are."""

import pytest

from tests.bench.records import MEMORY, WPS, titan, titan_json, write_runs
from tests.bench.trained import DIVERGES, LOSS, MISS, TIME, TIMES_OUT, TOKENS, write_losses, write_targets

MUON = {"config__optimizer__name": "Muon"}
LOSSES = [3.0, 3.2, 3.1, 2.9, 3.05]
STEPS = [100, 104, 98, 102, 100]


def compare(capsys, folder, *options):
    code, found = titan_json(capsys, "compare", folder / "a", folder / "b", *options)
    return code, {name: one["verdict"] for name, one in found["metrics"].items()}, found


def scaled(factor):
    return [loss * factor + 1e-4 * place for place, loss in enumerate(LOSSES)]


@pytest.mark.parametrize(
    ("factor", "options", "verdict", "code"),
    [(0.99, [], "better", 0), (1.01, [], "worse", 1), (1.002, [], "same", 0), (1.01, ["--loss-margin", "2%"], "same", 0)],
)  # fmt: skip
def test_two_optimizers_are_compared_by_their_loss_with_its_own_margin(
    tmp_path, capsys, factor, options, verdict, code
):
    write_losses(tmp_path / "a", LOSSES)
    write_losses(tmp_path / "b", scaled(factor), **MUON)
    found = compare(capsys, tmp_path, *options)
    assert found[:2] == (code, {LOSS: verdict}) and found[2]["metrics"][LOSS]["paired"]
    assert found[2]["quality_only"] == {"": "optimizer.name is AdamW against Muon"}


def test_one_run_of_each_optimizer_gives_the_ratio_and_asks_for_seeds(tmp_path, capsys):
    write_losses(tmp_path / "a", [6.0])
    write_losses(tmp_path / "b", [5.25], **MUON)
    code, out, _ = titan(capsys, "compare", tmp_path / "a", tmp_path / "b")
    assert (
        code == 3 and "0.875" in out and "A 6.0000, B 5.2500" in out and "values of debug.seed" in " ".join(out.split())
    )


def test_two_optimizers_that_did_not_validate_are_told_to(tmp_path, capsys):
    code, out, _ = titan(capsys, "compare", write_runs(tmp_path / "a", [1]), write_runs(tmp_path / "b", [1], **MUON))
    assert code == 3 and "--validation.enable" in out


@pytest.mark.parametrize(
    ("changes", "refused", "reason"),
    [
        ({"applied__validation_fingerprint": "other"}, [TOKENS, TIME], "validation data or tokenizer"),
        ({"summary__validation_tokens": 8192}, [TOKENS, TIME], "numbers of validation tokens"),
        ({"config__validation__target_loss": 3.5}, [TOKENS, TIME], "targets"),
        ({"applied__shape": {"dim": 512}}, [TOKENS, TIME], "--any-model"),
        ({"environment__device_name": "NVIDIA H200"}, [TIME], "hardware"),
        ({"applied__dtype": "float32", "config__optimizer__lr": 1.0, **MUON}, [], ""),
    ],
)
def test_what_may_differ_between_two_runs_to_a_target(tmp_path, capsys, changes, refused, reason):
    write_targets(tmp_path / "a", STEPS)
    write_targets(tmp_path / "b", [step // 2 for step in STEPS], **changes)
    code, verdicts, found = compare(capsys, tmp_path, "--metric", TOKENS, "--metric", TIME)
    assert verdicts == {metric: "incomparable" if metric in refused else "better" for metric in (TOKENS, TIME)}
    assert code == (3 if refused else 0) and all(reason in found["metrics"][one]["reason"] for one in refused)


def test_a_loss_gives_no_verdict_at_a_target_or_after_more_training(tmp_path, capsys):
    write_targets(tmp_path / "target/a", STEPS)
    write_targets(tmp_path / "target/b", STEPS, summary__validation_loss=2.0)
    write_losses(tmp_path / "longer/a", LOSSES)
    write_losses(tmp_path / "longer/b", scaled(0.5), last=400)
    for folder, reason in (("target", "the run ended there"), ("longer", "different amounts of training")):
        code, verdicts, found = compare(capsys, tmp_path / folder, "--metric", LOSS)
        assert (code, verdicts) == (3, {LOSS: "incomparable"}) and reason in found["metrics"][LOSS]["reason"]


@pytest.mark.parametrize(
    ("b", "code"),
    [
        (STEPS, 0),
        ([MISS] * 5, 1),
        ([DIVERGES] * 5, 1),
        ([TIMES_OUT] * 5, 1),
        ([50, 50, MISS, MISS, MISS], 3),
        ([*STEPS[:4], "error"], 1),
        (["error"] * 5, 1),
    ],
    ids=str,
)
def test_a_gate_on_tokens_passes_neither_misses_nor_crashes(tmp_path, capsys, b, code):
    write_targets(tmp_path / "a", STEPS)
    write_targets(tmp_path / "b", b)
    assert compare(capsys, tmp_path, "--metric", TOKENS, "--fail-on", "worse")[0] == code


def test_validation_does_not_change_a_gate_on_speed(tmp_path, capsys):
    write_losses(tmp_path / "a", [3.0] * 4, [0] * 4)
    write_losses(tmp_path / "b", [3.3] * 4, [0] * 4)
    for options in ([], ["--fail-on", "worse"]):
        code, verdicts, found = compare(capsys, tmp_path, *options)
        assert (code, found["optional"]) == (0, [LOSS])
        assert verdicts == {WPS: "same", MEMORY: "same", "loss": "same", LOSS: "inconclusive"}


def test_a_gate_does_not_pass_on_quality_where_it_could_not_judge_speed(tmp_path, capsys):
    write_losses(tmp_path / "a", LOSSES)
    write_losses(tmp_path / "b", scaled(0.9), **MUON)
    assert compare(capsys, tmp_path, "--fail-on", "worse")[0] == 3
    assert compare(capsys, tmp_path, "--fail-on", "worse", "--metric", LOSS)[0] == 0


def test_the_margin_of_speed_is_refused_for_the_loss(tmp_path, capsys):
    code, _, err = titan(capsys, "compare", tmp_path, tmp_path, "--metric", LOSS, "--margin", "1%")
    assert code == 2 and "use --loss-margin" in err


def history(capsys, folder, *options):
    return titan_json(capsys, "history", folder, "--fail-on", "worse", *options)


@pytest.mark.parametrize(("later", "code", "ratio"), [(100, 0, None), (102, 0, None), (120, 1, 1.2), (MISS, 1, None)])
def test_history_finds_when_a_recipe_began_to_need_more_tokens(tmp_path, capsys, later, code, ratio):
    """A step of one validation, from 100 to 102, is no change."""
    for night, outcome in enumerate([100] * 6 + [later] * 6):
        write_targets(tmp_path, [outcome] * 3, case="x", sweep=str(night))
    found_code, found = history(capsys, tmp_path, "--metric", TOKENS, "--min-change", "1%")
    trend = found["metrics"][TOKENS]
    assert (found_code, trend["points"], len(trend["misses"])) == (code, 12, 6 if later == MISS else 0)
    changes = [(one["index"], one["ratio"], one["worse"]) for one in trend["changes"]]
    assert changes == ([(6, pytest.approx(ratio), True)] if code else [])


def test_history_shows_misses_and_does_not_pass_a_series_of_nothing_else(tmp_path, capsys):
    write_targets(tmp_path / "runs", [MISS, DIVERGES] * 5, case="x")
    assert history(capsys, tmp_path / "runs", "--metric", TOKENS)[0] == 3
    assert titan(capsys, "history", tmp_path / "runs", "--metric", TOKENS, "--out", tmp_path / "h.html")[0] == 3
    assert "reached 0 of 1" in (tmp_path / "h.html").read_text()


def test_history_gates_on_the_validation_loss_only_if_asked(tmp_path, capsys):
    write_losses(tmp_path, [3.0] * 6 + [3.3] * 6, [0] * 12, case="x")
    code, found = history(capsys, tmp_path)
    assert code == 0 and found["metrics"][LOSS]["changes"][0]["index"] == 6
    assert history(capsys, tmp_path, "--metric", LOSS)[0] == 1


@pytest.mark.parametrize(("changes", "code"), [(MUON, 1), ({"applied__validation_fingerprint": "other"}, 3)])
def test_a_series_of_losses_goes_on_with_another_optimizer_but_not_other_data(tmp_path, capsys, changes, code):
    write_losses(tmp_path, [3.0] * 6, [0] * 6, case="x")
    write_losses(tmp_path, [3.03] * 6, [0] * 6, case="x", **changes)
    assert history(capsys, tmp_path, "--metric", LOSS)[0] == code


def test_bisect_refuses_a_metric_that_needs_seeds(capsys):
    code, _, err = titan(capsys, "bisect", "--good", "HEAD", "--config", "debug_model", "--metric", TOKENS)
    assert code == 2 and f"cannot follow {TOKENS}" in err and "--metric loss" in err
