"""`titan validate`, the holdout, and validation before the first step."""

import json
import math
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from tests.chat.chats import (
    chat_settings,
    conversations_of,
    labelled_alone,
    open_chats,
    random_conversations,
    write_records,
    write_tokenizer,
)
from tests.checkpoint.jobs import SAVING, curve, train, train_config_in
from tests.checkpoint.reference import random_model
from tests.parallel.layouts import case_config
from tests.ranks import run_ranks
from tests.tiny import TINY, flags, run_python
from titan.cli.main import main
from titan.optim.optimizer import ShardOptimizer
from titan.results.read import load_results
from titan.runtime.watchdog import Watchdog
from titan.spec.load import flatten, with_overrides
from titan.spec.toml import as_toml
from titan.train.evaluate import evaluate
from titan.train.recorder import Recorder
from titan.train.resume.evaluation import evaluation_start

TALKS = random_conversations(30)
SIZES = {"model.vocab_size": 320, "training.seq_len": 64}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    (model := random_model("qwen3", vocab_size=320)).save_pretrained(folder)
    return model, write_tokenizer(folder, merges=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "a.jsonl", TALKS)


@pytest.fixture
def validate(tmp_path, capsys):
    def run(settings, *words, code=0):
        capsys.readouterr()
        assert (
            main(["validate", "--json", *words, *flags({"job.dump_folder": tmp_path, "job.device": "cpu"} | settings)])
            == code
        )
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    return run


def test_a_hugging_face_model_has_the_loss_that_transformers_finds(base, data, validate, monkeypatch):
    monkeypatch.setattr(ShardOptimizer, "__init__", lambda *_: pytest.fail("an optimizer was built"))
    (model, folder), total, count = base, 0.0, 0
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for ids, labels in (labelled_alone(tokenizer, talk) for talk in TALKS):
        total += model(ids, labels=labels).loss.item() * (trained := int((labels >= 0).sum()))
        count += trained
    size = sum(len(turn["content"].encode()) for talk in TALKS for turn in talk[1::2])
    settings = {
        "checkpoint.initial_load_path": folder,
        "training.dataset_format": "chat",
        "validation.dataset_path": data,
    }
    found = validate(settings | {"training.dataset_path": "long/gone.jsonl"})
    assert (found["validation_tokens"], found["step"]) == (count, None)
    assert found["validation_loss"] == pytest.approx(total / count, rel=1e-6)
    assert found["validation_perplexity"] == pytest.approx(math.exp(total / count), rel=1e-5)
    assert found["validation_bits_per_byte"] == pytest.approx(total / math.log(2) / size, rel=1e-6)


def test_text_is_evaluated_as_one_sequence_cut_into_rows(base, validate, tmp_path):
    (model, folder), texts = base, [" ".join(turn["content"] for turn in talk) for talk in TALKS]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([token for text in texts for token in (*tokenizer.encode(text), 1)])
    rows = zip(ids[:-1].split(48), ids[1:].split(48), strict=True)
    total = sum(torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item() for x, y in rows)
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    found = validate({"checkpoint.initial_load_path": folder, "validation.dataset_path": path, "training.seq_len": 48})
    assert found["validation_loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-6)
    assert found["validation_bits_per_byte"] == pytest.approx(
        total / math.log(2) / len("".join(texts).encode()), rel=1e-6
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base, data):
    """A finished fine-tuning job's file, its folder and its record."""
    folder = tmp_path_factory.mktemp("tuned")
    shape = {key: None for key in TINY if key.startswith("model.")}
    validating = {
        "validation.enable": True,
        "validation.holdout": 0.2,
        "validation.at_start": True,
        "validation.freq": 3,
    }
    start = {"checkpoint.initial_load_path": base[1], "metrics.enable_tensorboard": True, "training.seq_len": 64}
    record = train(folder, chat_settings(data, ""), shape, validating, start, {"training.chat_template": "plain"})
    (folder / "job.toml").write_text(as_toml(record["config"]))
    return folder, record


def test_a_job_is_evaluated_as_its_own_validation_did(tuned, base, validate):
    folder, record = tuned
    summary, job = record["summary"], ({"job.dump_folder": folder}, "--config", folder / "job.toml")
    assert summary["validation_loss"] < summary["initial_validation_loss"]
    newest = validate(*job)
    assert newest["step"] == 9
    for key in ("validation_loss", "validation_bits_per_byte"):
        assert newest[key] == pytest.approx(summary[key], rel=1e-6)
    earlier = validate(job[0] | {"checkpoint.load_step": 3}, *job[1:])
    assert earlier["validation_loss"] == pytest.approx(curve(record, key="validation_loss")[3], rel=1e-6)
    first = validate(job[0] | {"checkpoint.initial_load_path": base[1]}, *job[1:])
    assert first["validation_loss"] == pytest.approx(summary["initial_validation_loss"], rel=1e-6)
    # The checkpoint brings its shape, tokenizer and template.
    data = {key: record["config"]["training"][key[9:]] for key in ("training.dataset_path", "training.dataset_format")}
    bare = validate(data | {"checkpoint.initial_load_path": folder, "validation.holdout": 0.2})
    assert bare["validation_loss"] == pytest.approx(summary["validation_loss"], rel=1e-6)
    results = load_results(folder)
    assert len(results.launches) == 1 and not results.problems


@pytest.mark.parametrize("own", [["--dataset-format=chat", "--chat-template=plain"], ["--training.add_bos=false"]])
def test_validate_uses_the_settings_of_prepared_training_data(own, tmp_path, merging_tokenizer, validate):
    path = write_records(tmp_path / "a.jsonl", [{"messages": talk, "text": talk[0]["content"]} for talk in TALKS])
    assert main(["prepare", path, "--tokenizer", merging_tokenizer, "--out", tmp_path / "prepared", *own]) == 0
    settings = chat_settings(tmp_path / "prepared", merging_tokenizer) | SIZES
    others = [{"messages": talk, "text": talk[0]["content"] + "?"} for talk in random_conversations(5, seed=1)]
    settings["validation.dataset_path"] = write_records(tmp_path / "b.jsonl", others)
    settings["training.dataset_format"] = "chat" if len(own) == 2 else "text"
    summary = train(tmp_path, settings, {"validation.enable": True})["summary"]
    assert validate(settings)["validation_loss"] == pytest.approx(summary["validation_loss"], rel=1e-6)


def test_a_larger_holdout_than_the_runs_is_refused(tuned, validate, data, tmp_path):
    job = {"job.dump_folder": tuned[0]}, "--config", tuned[0] / "job.toml"
    validate(job[0] | {"validation.holdout": 0.1}, *job[1:])
    for path in (data, shutil.copy(data, tmp_path / "moved.jsonl"), f"{data}*"):
        error = validate(job[0] | {"validation.holdout": 0.5, "training.dataset_path": path}, *job[1:], code=2)
        assert "was trained on this data with validation.holdout=0.2" in error
    other = write_records(tmp_path / "other.jsonl", random_conversations(40)[30:])
    validate(job[0] | {"validation.holdout": 0.5, "training.dataset_path": other}, *job[1:])


def test_the_first_validation_is_at_step_0_of_the_curves(tuned):
    folder, record = tuned
    points = EventAccumulator(str(next(folder.glob("tb/*")))).Reload().Scalars("validation_metrics/loss")
    assert [point.step for point in points] == [0, 3, 6, 9]
    assert points[0].value == pytest.approx(record["summary"]["initial_validation_loss"])


def test_what_cannot_be_evaluated_is_refused(validate, base, tuned, tmp_path):
    assert "nothing to evaluate" in validate({}, code=2)
    chat = {"checkpoint.initial_load_path": base[1], "training.dataset_format": "chat"}
    assert "set validation.dataset_path or validation.holdout" in validate(chat, code=2)
    broken = shutil.copytree(base[1], tmp_path / "broken")
    (model := random_model("qwen3", vocab_size=320)).model.norm.weight.data[0] = torch.nan
    model.save_pretrained(broken)
    text = write_records(tmp_path / "a.jsonl", [{"text": "the of"}])
    assert "NaN or infinite" in validate(
        {"checkpoint.initial_load_path": broken, "validation.dataset_path": text}, code=1
    )


def validate_in_layouts(world, folder, settings, cases):
    found = {}
    for case in cases:
        config = with_overrides(case_config(case, world.size), settings | {"job.dump_folder": str(folder / case)})
        at_start = {"validation.enable": True, "validation.at_start": True, "validation.freq": 5}
        record = train_config_in(world, with_overrides(config, at_start))
        recorder = Recorder(config, world, [])
        watchdog = Watchdog(world, recorder.fail)
        evaluate(evaluation_start(config, world.size, overridden=(), names_job=True).config, world, recorder, watchdog)
        watchdog.stop()
        found[case] = record, recorder.record.summary
    return found


@pytest.mark.slow
def test_every_layout_gives_the_same_figures_and_validating_at_start_does_not_change_training(
    tmp_path, data, merging_tokenizer
):
    settings = chat_settings(data, merging_tokenizer) | SIZES | {"validation.holdout": 0.3, "model.n_layers": 4}
    settings |= {key: SAVING[key] for key in ("checkpoint.enable", "metrics.peak_tflops")}
    cases = ["fsdp", "tp+chunked", "cp", "pp", "pp+interleaved"]
    found, _ = run_ranks(validate_in_layouts, 2, tmp_path, settings, cases)
    alone = with_overrides(case_config("plain", 1), settings | {"validation.enable": True})
    plain = train(tmp_path / "plain", flatten(alone.model_dump()) | {"job.dump_folder": str(tmp_path / "plain")})
    for case, (record, summary) in found.items():
        assert curve(record) == pytest.approx(curve(plain), abs=1e-5), case
        first = found["fsdp"][0]["summary"]["initial_validation_loss"]
        assert record["summary"]["initial_validation_loss"] == pytest.approx(first, abs=1e-5), case
        for key in ("validation_loss", "validation_bits_per_byte", "validation_tokens"):
            assert summary[key] == pytest.approx(plain["summary"][key], abs=1e-5), case


@pytest.mark.slow
@pytest.mark.thorough
def test_the_command_on_two_ranks_prints_only_its_json(tuned):
    folder, record = tuned
    done = run_python("-m", "titan", "validate", "--config", folder / "job.toml", "--nproc", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["validation_loss"] == pytest.approx(record["summary"]["validation_loss"], rel=1e-6)


def test_the_holdout_splits_conversations_whatever_their_order_and_the_seed(tmp_path, data, chat_tokenizer):
    def sides(path, **settings):
        settings = {"validation.holdout": 0.2} | settings
        return [
            conversations_of(open_chats(path, chat_tokenizer, settings, split)) for split in ("train", "validation")
        ]

    training, held = sides(data)
    assert len(held) == 6 and sorted(training + held) == conversations_of(open_chats(data, chat_tokenizer))
    twice = write_records(tmp_path / "twice.jsonl", TALKS[::-1] + TALKS)
    assert sides(twice, **{"debug.seed": 5}) == [sorted(training * 2), sorted(held * 2)]


def test_weights_keep_their_template_through_later_runs(tmp_path, data, merging_tokenizer):
    chat = chat_settings(data, merging_tokenizer) | SIZES | {"training.steps": 1}
    first = train(tmp_path / "chat", chat, {"training.chat_template": "plain"})
    (tmp_path / "a.txt").write_text("some plain text " * 50)
    text = {"training.dataset_format": "text", "training.dataset_path": str(tmp_path / "a.txt")}
    train(tmp_path / "text", chat, text, {"checkpoint.initial_load_path": str(tmp_path / "chat")})
    again = train(tmp_path / "again", chat, {"checkpoint.initial_load_path": str(tmp_path / "text")})
    assert again["applied"]["data_fingerprint"] == first["applied"]["data_fingerprint"]
    for name in ("chat", "text"):
        assert main(["export", tmp_path / name, tmp_path / f"{name}-export"]) == 0
    exports = [AutoTokenizer.from_pretrained(tmp_path / f"{name}-export") for name in ("chat", "text")]
    assert (
        exports[0].chat_template
        == exports[1].chat_template
        != AutoTokenizer.from_pretrained(merging_tokenizer).chat_template
    )
