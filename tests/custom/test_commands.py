"""A model of one's own through the commands."""

import json
import sys
import tomllib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.custom import models
from tests.custom.models import own
from tests.tiny import ROOT, TINY, flags, last_record
from titan.checkpoint.store import find_checkpoint
from titan.checkpoint.tensors import TensorReader
from titan.cli.main import main
from titan.spec.errors import ConfigError
from titan.spec.load import flatten, load_config, with_overrides
from titan.spec.overrides import override_words, parse_overrides
from titan.spec.toml import as_toml

SAVING = {"checkpoint.enable": True, "checkpoint.interval": 2, "training.global_batch_size": 4, "training.steps": 4}


def train(folder, *settings, words=()):
    merged = TINY | {"job.dump_folder": folder, "metrics.peak_tflops": 1}
    for each in settings:
        merged |= each
    return main(["train", *words, *flags(merged)])


def losses(folder):
    return [row["loss"] for row in last_record(folder)["windows"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with a package that nothing has installed."""
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/net.py").write_text((ROOT / "tests/custom/models.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield {"model.name": "my_package.net:build", "model.args.kind": "odd"}
    for name in ("my_package", "my_package.net"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_a_custom_model_trains_on_two_ranks_and_resumes_on_one(project, tmp_path):
    path = list(sys.path)
    assert train(tmp_path, project, SAVING, words=["--nproc=2"]) == 0
    whole, record = losses(tmp_path), last_record(tmp_path)
    assert record["summary"]["flops_source"] == "counted" and len(record["applied"]["model_code"]) == 16
    assert record["summary"]["parameters"] == record["applied"]["shape"]["parameters"] > 0
    assert train(tmp_path, project, SAVING, {"checkpoint.load_step": 2}) == 0
    assert losses(tmp_path) == pytest.approx(whole[2:], abs=1e-5)
    # Two passes on a rank of two, then four on the only one.
    assert TensorReader(find_checkpoint(tmp_path)).read("model.passes") == 6
    assert sys.path == path


@pytest.mark.slow
def test_dropout_resumes_exactly_and_weights_start_another_run(tmp_path):
    assert train(tmp_path, own("dropout"), SAVING, {"checkpoint.last_save_model_only": True}) == 0
    whole = losses(tmp_path)
    assert train(tmp_path / "next", own(), {"checkpoint.initial_load_path": tmp_path, "training.steps": 1}) == 0
    assert train(tmp_path / "fresh", own(), {"training.steps": 1}) == 0
    assert losses(tmp_path / "next")[0] < losses(tmp_path / "fresh")[0] - 0.01
    assert train(tmp_path, own("dropout"), SAVING, {"checkpoint.load_step": 2}) == 0
    assert losses(tmp_path) == whole[2:]


@pytest.mark.slow
def test_another_model_does_not_resume(tmp_path, monkeypatch, capsys):
    assert train(tmp_path, own(), SAVING, {"training.steps": 2}) == 0
    assert train(tmp_path, own("by_hand"), SAVING) == 2
    assert "model.args was {'kind': 'plain'}" in capsys.readouterr().err
    assert train(tmp_path, SAVING) == 2
    assert "model.name was tests.custom.models:build" in capsys.readouterr().err
    monkeypatch.setattr(models, "DIM", 16)
    assert train(tmp_path, own(), SAVING) == 2
    assert "is (256, 32) there and (256, 16) here" in capsys.readouterr().err


def test_no_stored_file_makes_titan_import_code(project, tmp_path, capsys):
    assert train("out", project, SAVING) == 0
    del sys.modules["my_package.net"]
    (tmp_path / "my_package/net.py").write_text("open('imported', 'w')")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").write_text(json.dumps({"model_type": project["model.name"]}))
    for words in (["export", "out", "exported"], ["plan", "--gpus=1", "--calibrate=out"]):
        assert main(words) == 2
    for source in ("out", "hf"):
        assert train("new", {"checkpoint.initial_load_path": source}) == 2
    assert train("out", SAVING) == 2
    capsys.readouterr()
    assert main(["report", "out"]) == 0
    assert "These FLOPs come from the model itself, not from the formula" in capsys.readouterr().out
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sweep_varies_a_custom_models_arguments(project, tmp_path, capsys):
    shared = TINY | project | {"metrics.peak_tflops": 1}
    sweep = {"config": "debug_model", "repeats": 1, "overrides": shared, "cases": [{"model.args.sizes": [1, "2"]}]}
    (tmp_path / "sweep.toml").write_text(as_toml(sweep))
    assert main(["bench", "sweep.toml", "--out=out"]) == 0
    (path,) = tmp_path.glob("out/*/01/runs/*/run.json")
    assert json.loads(path.read_text())["config"]["model"]["args"] == {"kind": "odd", "sizes": [1, "2"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode", "layers"), [("routed", "none", 2), ("routed", "full", 2), ("plain", "none", 10)]
)
@pytest.mark.slow
def test_graph_breaks_are_told_and_recorded(tmp_path, capsys, kind, mode, layers):
    torch._dynamo.reset()
    settings = {"compile.enable": True, "compile.backend": "eager", "activation_checkpoint.mode": mode}
    assert train(tmp_path, own(kind), settings, {"model.n_layers": layers}) == 0
    applied = last_record(tmp_path)["applied"]
    assert applied["compiled"] == ["model"]
    assert ("graph_breaks" in applied) == ("found graph breaks" in capsys.readouterr().err) == (kind == "routed")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (own("mean"), 'use reduction="sum"'),
        (own("mean over rows"), 'use reduction="sum"'),
        (own("hooked"), "head.weight has a gradient hook"),
        (own("listed"), "weights holds a parameter"),
        (own("extra") | {"checkpoint.enable": True}, "cannot hold layers.0._extra_state"),
        (own("bypassed, declared"), "never calls layers[0]"),
        (own("shifted"), "already shifted"),
        (own("logits"), "returned a tensor of shape [1, 32, 256]"),
        (own("none"), "returned a NoneType"),
        (own("no_layers"), "has no `layers`"),
        (own("bypassed"), "never calls layers[0]"),
        (own("meta_without_values"), "initial_std(name)"),
        (own("raises"), "tests/custom/models.py:"),
        (own("broken"), "has no attribute 'missing'"),
        ({"model.name": "tests.custom.nothing:build"}, "no module tests.custom.nothing"),
        ({"model.name": "tests.custom.models:make"}, "has no function make"),
        ({"model.name": "models/net.py:build"}, '"my_package.my_module:build"'),
        ({"model.name": "__main__:build"}, "a file of its own"),
        ({"model.args.width": 3}, "model.args is read only by a model of your own"),
        (own() | {"parallelism.tensor_parallel_degree": 2}, "tensor_parallel_degree=2 does not apply"),
        (own() | {"parallelism.pipeline_parallel_degree": 2}, "pipeline_parallel_degree=2 does not apply"),
        (own() | {"parallelism.context_parallel_degree": 2}, "context_parallel_degree=2 does not apply"),
        (own() | {"model.document_masking": True}, "document_masking=true does not apply"),
        (own() | {"comm.mode": "fake_tensors"}, "cannot simulate"),
        (own() | {"compile.enable": True, "compile.backend": "eager", "compile.components": "loss"}, 'add "model"'),
        (own("dropout") | {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}, "with dropout"),
    ],
)  # fmt: skip
def test_a_custom_model_that_cannot_work_gets_one_message(tmp_path, capsys, settings, message):
    assert train(tmp_path, settings) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("titan: error") == 1 and "Traceback" not in error


KEYS = st.text("ab-_. é", min_size=1, max_size=3)
LEAVES = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@pytest.mark.slow
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_arguments_survive_files_and_command_lines(args):
    settings = {"model": {"name": "a:b", "args": args}}
    config = load_config(None, settings)
    assert config.model.args == args and isinstance(hash(config), int)
    assert load_config(None, parse_overrides(override_words(flatten(settings)))) == config
    assert load_config(None, tomllib.loads(as_toml(config.model_dump(mode="json")))) == config
    assert with_overrides(config, {}) == config


def test_an_argument_on_the_command_line_is_read_as_toml_or_else_as_text():
    words = ["--model.args.a", "3", "--model.args.b=1e-3", "--model.args.c", "False", "--model.args.my-d.e=2024-01-01"]
    args = load_config(None, {"model.name": "a:b"} | parse_overrides(words)).model.args
    assert args == {"a": 3, "b": 0.001, "c": False, "my-d": {"e": "2024-01-01"}}
    with pytest.raises(ConfigError, match=r"model\.args should hold only"):
        load_config(None, {"model.name": "a:b", "model.args.device": torch.device("cpu")})


def test_the_model_in_the_docs_passes_verify(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/own-model.md").read_text()
    (tmp_path / "documented.py").write_text(page.partition("```python")[2].partition("```")[0] + "print('built')")
    monkeypatch.chdir(tmp_path)
    assert main(["verify", "--json", "--model.name=documented:build", "--model.args.width=16", *flags(TINY)]) == 0
    assert json.loads(capsys.readouterr().out)["passed"]


def test_a_loss_too_low_for_a_sum_is_refused_if_it_is_a_mean_and_else_gets_a_warning(tmp_path, capsys):
    for kind, code in (("plain", 0), ("mean over positions", 2), ("scaled", 0)):
        assert train(tmp_path, own(kind), {"training.steps": 1}) == code
        assert ("too low" in capsys.readouterr().err) == (kind != "plain")


@pytest.mark.slow
def test_a_model_that_does_not_repeat_fails_verify(capsys):
    assert main(["verify", *flags(TINY | own("erratic"))]) == 1
    assert "the limit is 1.0e-04" in capsys.readouterr().out


@pytest.mark.slow
def test_a_size_that_the_model_does_not_read_is_named(tmp_path, capsys):
    assert train(tmp_path, own(), {"training.steps": 1}) == 0
    assert "did not read model.dim or model.ffn_dim or model.n_heads or model.n_kv_heads," in capsys.readouterr().err
    assert train(tmp_path, {"model.name": "tests.custom.models:stock", "training.steps": 1}) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_changed_code_resumes_with_a_warning(project, tmp_path, capsys):
    (tmp_path / "my_package/entry.py").write_text("from my_package.net import build")
    job = project | SAVING | {"model.name": "my_package.entry:build"}
    assert train(tmp_path, job) == 0
    before = last_record(tmp_path)["applied"]["model_code"]
    with (tmp_path / "my_package/net.py").open("a") as file:
        file.write("# edited")
    assert train(tmp_path, job, {"checkpoint.load_step": 2}) == 0
    assert "the model's code has changed" in capsys.readouterr().err
    assert last_record(tmp_path)["applied"]["model_code"] != before


@pytest.mark.slow
def test_models_of_two_sizes_are_compared_only_on_request(tmp_path, capsys):
    for side, layers in (("a", 1), ("b", 2)):
        assert train(tmp_path / side, own(), {"model.n_layers": layers}) == 0
    found = []
    for words in ([], ["--any-model"]):
        capsys.readouterr()
        main(["compare", tmp_path / "a", tmp_path / "b", "--json", *words])
        found.append(json.loads(capsys.readouterr().out)["metrics"]["tokens_per_s_per_device"])
    a, b = (last_record(tmp_path / side)["summary"]["tokens_per_s_per_device"] for side in "ab")
    assert found[0]["verdict"] == "incomparable" and "--any-model" in found[0]["reason"]
    assert found[1]["ratio"] == pytest.approx(b / a)
