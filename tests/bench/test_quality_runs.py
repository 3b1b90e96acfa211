"""Which launches make up one run, which runs can be compared, and what a damaged record does."""

import pytest

from tests.bench.records import titan, titan_json
from tests.bench.trained import (
    DIVERGES,
    LOSS,
    MISS,
    TARGET,
    TIME,
    TOKENS,
    failure,
    write_launch,
    write_losses,
    write_targets,
)
from titan.results.read import load_results
from titan.results.trained_runs import trained_runs

SAME_RUN = {"summary__clock_began_at": 5.0, "config__validation__target_loss": TARGET}
EARLIER_RELEASE = {"summary__clock_began_at": None, "config__checkpoint__enable": True}


def runs_in(folder):
    return [(len(run.launches), run.ending) for run in trained_runs(load_results(folder))]


def test_a_run_with_a_rollback_can_be_prolonged(tmp_path):
    write_targets(tmp_path, [MISS], summary__steps=230, **SAME_RUN)  # 30 of them were rolled back
    write_targets(tmp_path, [210], first=201, **SAME_RUN)
    assert runs_in(tmp_path) == [(2, "reached")]


def test_a_launch_continues_only_the_newest_branch(tmp_path):
    write_targets(tmp_path, [MISS], **SAME_RUN)
    write_launch(tmp_path, 0, first=101, last=220, **SAME_RUN | failure("rank_died"))
    write_targets(tmp_path, [240], first=221, **SAME_RUN)
    assert runs_in(tmp_path) == [(1, "finished"), (2, "reached")]


@pytest.mark.parametrize(("lr", "runs"), [(8e-4, [(2, "reached")]), (1e-4, [(1, "diverged"), (2, "reached")])])
def test_a_divergence_stays_with_its_recipe_if_the_run_goes_on_with_another(tmp_path, lr, runs):
    write_targets(tmp_path, [DIVERGES], **SAME_RUN)
    write_targets(tmp_path, [100], first=11, config__optimizer__lr=lr, **SAME_RUN)
    assert runs_in(tmp_path) == runs


def test_a_resume_of_an_earlier_release_leaves_the_other_runs_of_its_folder_alone(tmp_path):
    write_losses(tmp_path, [DIVERGES], last=20, **EARLIER_RELEASE)
    write_launch(tmp_path, 0, last=100, **EARLIER_RELEASE | failure("rank_died"))
    write_losses(tmp_path, [4.0], last=10, **EARLIER_RELEASE | {"config__checkpoint__enable": False})
    write_losses(tmp_path, [3.0], first=101, applied__resumed_from="checkpoint/step-100", **EARLIER_RELEASE)
    assert runs_in(tmp_path) == [(1, "diverged"), (1, "finished"), (2, "finished")]


@pytest.mark.parametrize(("kind", "ending"), [("write_error", "reached"), ("corruption", "unusable")])
def test_a_target_counts_after_a_failure_unless_the_hardware_computed_wrongly(tmp_path, kind, ending):
    write_targets(tmp_path, [100], **failure(kind))
    assert runs_in(tmp_path) == [(1, ending)]


def test_the_time_of_a_run_that_began_on_other_hardware_is_not_compared(tmp_path, capsys):
    write_targets(tmp_path / "a", [100, 102, 104])
    for seed in range(3):
        same_run = SAME_RUN | {"summary__clock_began_at": 5.0 + seed}
        write_launch(tmp_path / "b", seed, last=90, environment__world_size=16, **same_run | failure("node_lost"))
        write_targets(tmp_path / "b", [100 + 2 * seed], [seed], step_s=0.2, first=91, **same_run)
    found = titan_json(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", TIME, "--metric", TOKENS)[1]
    assert found["metrics"][TIME]["verdict"] == "incomparable" and "2 against 16" in found["metrics"][TIME]["reason"]
    assert found["metrics"][TOKENS]["ratio"] == 1


def test_a_record_without_a_fingerprint_does_not_hide_that_two_others_differ(tmp_path, capsys):
    write_losses(tmp_path / "a", [3.0], applied__validation_fingerprint=None)
    write_losses(tmp_path / "a", [3.01, 3.02], [1, 2])
    write_losses(tmp_path / "b", [2.0, 2.01, 2.02], applied__validation_fingerprint="other")
    code, found = titan_json(capsys, "compare", tmp_path / "a", tmp_path / "b", "--metric", LOSS)
    assert code == 3 and "different validation data or tokenizer" in found["metrics"][LOSS]["reason"]


@pytest.mark.parametrize(("a", "b", "code"), [([200], [MISS], 3), ([MISS], [MISS], 0), ([MISS], [200], 0)])
def test_a_gate_does_not_pass_a_candidate_that_no_longer_reaches_the_target(tmp_path, capsys, a, b, code):
    write_targets(tmp_path / "a", a * 3, [0] * 3)
    write_targets(tmp_path / "b", b * 3, [0] * 3)
    assert titan(capsys, "compare", tmp_path / "a", tmp_path / "b", "--fail-on", "worse")[0] == code


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("config.debug", None),
        ("config.debug.seed", [1]),
        ("config.validation", "on"),
        ("config.validation.freq", None),
        ("config.validation.freq_sequences", "64"),
        ("config.training", []),
        ("applied.layout", None),
        ("applied.dtype", None),
        ("applied.first_step", "1"),
        ("summary.tokens_to_target", "many"),
        ("windows", [{"step": 2, LOSS: "3.1"}]),
    ],
)
def test_a_damaged_record_is_named_and_the_others_count(tmp_path, capsys, key, value):
    write_targets(tmp_path, [100, 102])
    write_targets(tmp_path, [104], [2], **{key.replace(".", "__"): value})
    found = titan_json(capsys, "report", tmp_path)[1]
    (problem,) = found["problems"]
    assert "is damaged" in problem and key in problem
    assert [row["seeds"] for row in found["rows"] if row["metric"] == TOKENS] == [2]
