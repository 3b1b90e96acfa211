"""Older run records are brought up to date when they enter an analysis, and only there."""

import json
from pathlib import Path

import pytest

import titan
from tests.bench.records import record
from titan.results.migration import first_step, migrate_record
from titan.results.read import load_results
from titan.spec.record import RunRecord

TESTS = Path(__file__).parents[1]
TRAINING = TESTS / "spec/fixtures/run-format-1.json"
MICROBENCHMARKS = TESTS / "bench/fixtures/format_1"
FIXTURES = [TRAINING, MICROBENCHMARKS / "run-optimizer.json", MICROBENCHMARKS / "run-embeddings.json"]


def loaded(path):
    (launch,) = load_results(path).launches
    return launch.record


def test_an_old_training_record_gets_the_values_that_it_ran_with():
    stored, migrated = titan.read_record(TRAINING), loaded(TRAINING)
    assert "weights_dtype" not in stored.applied and "head_dim" not in stored.applied["shape"]
    assert migrated.applied["weights_dtype"] == "float32"
    assert migrated.summary["flops_source"] == "formula"
    assert migrated.config["training"]["dataset_format"] == "text"
    assert migrated.applied["layout"]["ep"] == 1
    shape = migrated.applied["shape"]
    assert (shape["dim"], shape["n_heads"], shape["head_dim"], shape["n_experts"]) == (64, 4, 16, 0)


def test_an_old_optimizer_record_gets_the_new_shape_fields_and_no_training_fields():
    path = MICROBENCHMARKS / "run-optimizer.json"
    stored, migrated = titan.read_record(path), loaded(path)
    assert migrated.applied["shape"]["head_dim"] == 32
    assert migrated.applied.keys() == stored.applied.keys()
    assert (migrated.config, migrated.summary) == (stored.config, stored.summary)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_migrating_leaves_the_stored_record_alone_and_a_second_time_changes_nothing(path):
    stored = titan.read_record(path)
    migrated = migrate_record(stored)
    assert stored.model_dump(mode="json") == json.loads(path.read_text())
    assert migrate_record(migrated) == migrated


def test_a_record_without_a_trainer_or_first_step_is_titans_from_step_1():
    migrated = migrate_record(RunRecord())
    assert (migrated.applied["trainer"], first_step(migrated)) == ("titan", 1)
    assert "optimizer" in migrated.config


def test_another_trainers_record_does_not_get_titans_defaults():
    migrated = migrate_record(
        RunRecord(**record(100, applied__trainer="torchtitan", config={"training": {"steps": 3}}))
    )
    assert migrated.config == {
        "training": {"steps": 3, "dataset_format": "text"},
        "debug": {"moe_force_load_balance": False},
    }
