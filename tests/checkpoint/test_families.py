"""A family is a row of the shape table, a row of config defaults and a table of weight names."""

import json
from dataclasses import replace

import pytest
from safetensors import safe_open

from tests.tiny import TINY, flags, last_record
from titan.cli.main import main
from titan.results.groups import facts_of
from titan.results.migration import migrate_record
from titan.spec.families import FAMILIES, FLAVORS, Family
from titan.spec.record import RunRecord
from titan.workloads.hf.dialects import DIALECTS
from titan.workloads.hf.names import WEIGHT_NAMES


@pytest.mark.slow
def test_a_family_added_to_the_tables_trains_exports_and_loads_again(tmp_path, monkeypatch):
    flavors = {"debugmodel": replace(FLAVORS["llama2"]["debugmodel"], family="alpaca")}
    monkeypatch.setitem(FAMILIES, "alpaca", Family("AlpacaForCausalLM", {"alpaca1": flavors}))
    monkeypatch.setitem(FLAVORS, "alpaca1", flavors)
    monkeypatch.setitem(DIALECTS, "alpaca", DIALECTS["llama"])
    monkeypatch.setitem(WEIGHT_NAMES, "alpaca", {ours: f"herd.{ours}" for ours in WEIGHT_NAMES["llama"]})
    job = TINY | {"training.steps": 1, "optimizer.lr": 0, "metrics.peak_tflops": 1, "job.dump_folder": tmp_path}
    assert main(["train", "--model.name=alpaca1", "--checkpoint.enable", *flags(job)]) == 0
    first = last_record(tmp_path)
    assert main(["export", tmp_path, tmp_path / "hf"]) == 0
    assert json.loads((tmp_path / "hf/config.json").read_text())["architectures"] == ["AlpacaForCausalLM"]
    with safe_open(tmp_path / "hf/model.safetensors", "pt") as file:
        assert "herd.layers.1.attention.wq.weight" in list(file.keys())
    assert main(["train", f"--checkpoint.initial_load_path={tmp_path / 'hf'}", *flags(job)]) == 0
    second = last_record(tmp_path)
    assert second["applied"]["shape"]["family"] == "alpaca"
    assert second["summary"]["final_loss"] == first["summary"]["final_loss"]


def test_a_record_that_names_no_family_is_a_llama():
    old = RunRecord(applied={"shape": {"n_kv_heads": 2}}, config={"model": {"name": "llama3"}})
    new = RunRecord(applied={"shape": {"n_kv_heads": 2, "family": "llama"}}, config={"model": {"args": {}}})
    assert facts_of(migrate_record(old)) == facts_of(migrate_record(new))
