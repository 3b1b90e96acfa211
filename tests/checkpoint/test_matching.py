"""Weights meet only their own tokenizer, and `titan validate` scores only the job's own model."""

import pytest
import tokenizers

from tests.checkpoint.jobs import refusal, token_file, train, word_tokenizer
from tests.checkpoint.reference import random_model
from tests.tiny import flags, last_record
from titan.cli.main import main
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.same_ids import gives_same_ids

SHORT = {"training.steps": 1}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(f"w{n * 7 % 200 + 2}" for n in range(300)))
    return {"training.dataset_path": str(tmp_path / "a.txt")}


def test_weights_of_token_files_need_their_tokenizer_named_for_text(tmp_path, text):
    train(tmp_path / "first", SHORT, {"training.dataset_path": token_file(tmp_path / "a.npy", 500)})
    start = SHORT | text | {"checkpoint.initial_load_path": str(tmp_path / "first")}
    assert "was trained on token ids" in refusal(tmp_path / "second", start)
    train(tmp_path / "second", start, {"model.tokenizer_path": word_tokenizer(tmp_path / "words")})


@pytest.mark.parametrize("kind", ["checkpoint", "transformers"])
def test_another_tokenizer_than_that_of_the_weights_is_refused(tmp_path, text, kind):
    weights, start = tmp_path / "weights", SHORT | text
    if kind == "checkpoint":
        train(weights, start, {"model.tokenizer_path": word_tokenizer(tmp_path / "own")})
    else:
        random_model("qwen3", vocab_size=256).save_pretrained(weights)
        word_tokenizer(weights)
        start |= {f"model.{key}": None for key in ("dim", "ffn_dim", "n_layers", "n_heads", "n_kv_heads")}
    start |= {"checkpoint.initial_load_path": str(weights)}
    assert "gives other ids" in refusal(tmp_path / "out", start, {"model.tokenizer_path": "builtin"})
    train(tmp_path / "out", start, {"model.tokenizer_path": word_tokenizer(tmp_path / "copy")})


def test_a_tokenizer_is_the_same_in_another_format_or_with_more_special_tokens(tmp_path):
    own = load_tokenizer("builtin", 600)
    own.export_hf(tmp_path)
    larger = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    larger.add_special_tokens(["<turn>"])
    larger.save(str(tmp_path / "tokenizer.json"))
    assert gives_same_ids(own, load_tokenizer(tmp_path))
    assert not gives_same_ids(own, load_tokenizer("builtin", 256))


@pytest.mark.parametrize(
    ("words", "difference"), [(["--config=llama_8b"], "model.flavor"), (["--config=debug_model"], "model.dim=32")]
)
def test_validate_refuses_the_checkpoint_of_another_jobs_model(tmp_path, capsys, words, difference):
    train(tmp_path, SHORT, {"training.dataset": "builtin"})
    job = flags({"job.dump_folder": tmp_path, "job.device": "cpu", "validation.steps": 1, "training.seq_len": 32})
    assert main(["validate", *words, *job]) == 2
    assert f"a different model from this job's: it has {difference}" in capsys.readouterr().err
    assert main(["validate", *job]) == 0 and last_record(tmp_path)["applied"]["step"] == 1


def test_a_model_of_own_data_is_not_validated_on_the_builtin_text(tmp_path, text, capsys):
    job = text | {"job.dump_folder": tmp_path, "job.device": "cpu"}
    assert main(["train", *flags(job), "--validation.enable"]) == 2
    train(tmp_path, SHORT, text)
    assert main(["validate", *flags(job)]) == 2 == main(["validate", f"--job.dump_folder={tmp_path}"])
    assert capsys.readouterr().err.count("validation.dataset_path") == 3
