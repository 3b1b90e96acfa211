"""The preset and its sweep, against the reference convergence points that `mlperf-logging` ships."""

import json
from importlib.resources import files
from statistics import fmean

import pytest

from tests.bench.records import titan, titan_json
from tests.tiny import ROOT
from titan.spec.load import load_config

POINTS = {
    point["BS"]: point
    for point in json.loads(
        (files("mlperf_logging") / "rcp_checker/training_6.1.0/rcps_llama31_8b.json").read_text()
    ).values()
}


def rate_and_warmup_steps(batch):
    settings = POINTS[batch]["Hyperparams"]
    return settings["opt_base_learning_rate"], settings["opt_learning_rate_warmup_samples"] / batch


def test_the_preset_has_the_settings_of_a_reference_point():
    config = load_config("mlperf_llama_8b")
    own = config.optimizer.lr, config.lr_scheduler.warmup_steps
    assert own == rate_and_warmup_steps(config.training.global_batch_size)


def test_the_manual_has_the_packages_reference_points():
    lines = (ROOT / "docs/mlperf.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ") and line[2].isdigit()]
    assert rows
    for first, rate, warmup, sequences in rows:
        batch = int(first.partition(",")[0])
        assert (float(rate), int(warmup)) == rate_and_warmup_steps(batch)
        assert sequences == f"{fmean(POINTS[batch]['Epochs to converge']):,.0f}"


def test_the_sweep_launches_the_preset_with_ten_seeds(capsys):
    code, result = titan_json(capsys, "bench", "mlperf_llama_8b", "--dry-run")
    (command,) = result["commands"].values()
    assert (code, result["repeats"], len(set(result["seeds"]))) == (0, 10, 10)
    assert command.startswith("titan train --config=mlperf_llama_8b --nproc=8")


@pytest.mark.parametrize("words", [["prepare", "--config"], ["bench", "--out", "results"]])
def test_missing_data_is_named_once_with_its_source_before_anything_is_written(capsys, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    code, out, err = titan(capsys, *words, "mlperf_llama_8b")
    assert (code, (out + err).count("download the preprocessed C4"), list(tmp_path.iterdir())) == (2, 1, [])
