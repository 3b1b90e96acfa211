"""What a job takes from the model that it starts from, beside the weights, and what its export gives back."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.checkpoint.jobs import curve, edit_json, job, refusal, saved_tensors, token_file, train, word_tokenizer
from tests.checkpoint.reference import make_llama, starting_from
from tests.checkpoint.test_hugging_face import our_logits, their_logits
from tests.data.test_tokenizer import train_sentencepiece
from tests.tiny import flags
from titan.cli.main import main
from titan.data.open_split import open_corpus
from titan.data.sources.resolve import is_hub_name

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    make_llama(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"w{2 + n * n % 250}" for n in range(400)))
    return {"training.dataset_path": str(tmp_path / "text.txt"), "training.steps": 1}


def test_an_export_keeps_the_initial_models_generation_settings_even_if_that_model_is_deleted(tmp_path, model, text):
    edit_json(model / "config.json", bos_token_id=0, eos_token_id=[7, 1], pad_token_id=9)
    GenerationConfig(eos_token_id=[1, 7, 8], pad_token_id=9, do_sample=True, top_p=0.7).save_pretrained(model)
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "w9"}')
    (model / "chat_template.jinja").write_text("{% for m in messages %}w5 {{ m.content }} w7{% endfor %}")
    generation = GenerationConfig.from_pretrained(model)
    train(tmp_path / "first", starting_from(model), text)
    shutil.rmtree(model)
    train(tmp_path / "first", starting_from(model), text, {"training.steps": 2})
    train(tmp_path / "second", starting_from(tmp_path / "first"), text)
    out = tmp_path / "out"
    assert main(["export", str(tmp_path / "second"), str(out)]) == 0
    config, tokenizer = AutoConfig.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id, tokenizer.pad_token_id) == (0, [7, 1], 9, 9)
    assert GenerationConfig.from_pretrained(out) == generation
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w6"}])["input_ids"] == [5, 6, 7]


def test_an_export_also_stops_where_the_runs_documents_ended(tmp_path, model, text, caplog):
    train(tmp_path, starting_from(model), text)
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [1, 2]
    assert "stopped at [2]" in caplog.text


def test_new_weights_with_another_tokenizer_export_none_of_the_first_models_ids(tmp_path, model, text):
    GenerationConfig(bos_token_id=9, eos_token_id=[1, 7]).save_pretrained(model)
    other = {"checkpoint.initial_load_weights": False, "model.tokenizer_path": word_tokenizer(tmp_path / "v", stem="v")}
    train(tmp_path, starting_from(model), text, other)
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    generation = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert (generation.bos_token_id, generation.eos_token_id) == (0, 1)


def test_a_tied_model_may_store_only_its_head(tmp_path):
    make_llama(tmp_path, tied=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    theirs = their_logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.testing.assert_close(our_logits(job(tmp_path, starting_from(tmp_path))), theirs, atol=1e-5, rtol=0)


def test_a_config_alone_gives_its_shape_with_random_weights(tmp_path, model, capsys):
    (shape := tmp_path / "shape").mkdir()
    shutil.copy(model / "config.json", shape)
    assert main(["train", f"--checkpoint.initial_load_path={shape}", f"--job.dump_folder={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert "checkpoint.initial_load_weights=false" in message and "pickled" not in message
    short = {"training.dataset": "builtin", "training.steps": 1}
    record = train(tmp_path / "a", starting_from(shape), short, {"checkpoint.initial_load_weights": False})
    assert record["applied"]["shape"]["rope_scaling"]["original_max_position_embeddings"] == 24
    frozen = {"training.steps": 1, "optimizer.lr": 0}
    train(tmp_path / "b", starting_from(model), frozen, {"checkpoint.initial_load_weights": False})
    train(tmp_path / "c", frozen, {"model.dim": 64, "model.ffn_dim": 72})
    torch.testing.assert_close(*(saved_tensors(tmp_path / run, 1, "model.") for run in "bc"), rtol=0, atol=0)


def test_a_padding_token_that_the_weights_lack_matters_only_if_the_text_holds_it(tmp_path, model, text):
    (model / "tokenizer_config.json").write_text('{"pad_token": "[PAD]"}')
    train(tmp_path / "a", starting_from(model), text)
    train(tmp_path / "new", {"model.tokenizer_path": str(model)}, text)
    (tmp_path / "text.txt").write_text("w5 [PAD] w6")
    assert "ids up to 256" in train(tmp_path / "b", starting_from(model), text, code=2)["error"]


def test_a_run_that_read_a_tokenizer_without_its_settings_resumes_so(tmp_path, text, caplog):
    (pieces := tmp_path / "pieces").mkdir()
    train_sentencepiece(pieces, model_type="bpe")
    options = text | {"model.tokenizer_path": str(pieces), "model.vocab_size": 512}
    whole = train(tmp_path / "whole", options, {"training.steps": 3})
    parts = [train(tmp_path / "parts", options)]
    (pieces / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    parts += [train(tmp_path / "parts", options, {"training.steps": steps}) for steps in (2, 3)]
    assert curve(*parts) == curve(whole) and "without the settings beside it" in caplog.text


def test_prepare_takes_the_tokenizer_that_the_first_weights_bring(tmp_path, text, capsys):
    train(tmp_path / "first", text, {"model.tokenizer_path": word_tokenizer(tmp_path / "words")})
    expected = open_corpus(job(tmp_path, text, {"model.tokenizer_path": str(tmp_path / "words")}), 256, "train")
    capsys.readouterr()
    assert main(["prepare", "--json", *flags(text | {"checkpoint.initial_load_path": tmp_path / "first"})]) == 0
    (prepared,) = json.loads(capsys.readouterr().out)["prepared"]
    assert (prepared["tokenizer_fingerprint"], prepared["tokens"]) == (expected.tokenizer.fingerprint, 402)


def test_a_mistyped_folder_is_not_taken_for_an_owner_on_the_hub(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpora/news").mkdir(parents=True)
    for path in ("corpoar/news", "corpora/nwes"):
        assert main(["prepare", path]) == 2
        assert f"data path {path} matches no file" in capsys.readouterr().err
    assert is_hub_name("some-owner/news")


def test_a_model_that_lacks_ids_of_its_tokenizer_gets_them_in_its_export(tmp_path):
    ids = {"training.dataset_path": token_file(tmp_path / "ids.npy", 40_000, vocabulary=3000), "training.steps": 1}
    wide = {"model.tokenizer_path": word_tokenizer(tmp_path / "words", 4000), "model.vocab_size": None}
    train(tmp_path / "run", ids, wide)
    assert main(["export", tmp_path / "run", tmp_path / "out"]) == 0
    assert AutoConfig.from_pretrained(tmp_path / "out").vocab_size == 4000


def test_validating_on_a_copy_of_the_training_data_is_refused(tmp_path):
    data = {"training.dataset_path": token_file(tmp_path / "a.npy", 400), "training.steps": 1}
    held_out = {"validation.dataset_path": token_file(tmp_path / "b.npy", 400), "validation.enable": True}
    assert "validation would score what is trained" in refusal(tmp_path / "run", data, held_out)
