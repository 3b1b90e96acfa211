"""Jobs that start from each family's Hugging Face folder, and their exports in `transformers`."""

import json

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from tests.checkpoint.jobs import curve, job, refusal, token_file, train, train_all
from tests.checkpoint.reference import random_model, starting_from, summed_loss
from tests.data.test_tokenizer import train_sentencepiece
from tests.ranks import run_ranks
from titan.cli.main import main
from titan.data.loader import TrainLoader
from titan.data.open_split import open_corpus
from titan.data.tokenizers.export import from_sentencepiece
from titan.data.tokenizers.load import load_tokenizer

pytestmark = pytest.mark.slow

TEXT = "It's 1984, and the  café\n\tsells 222 teas."
EXPERTS = {"model.n_experts": 4, "model.n_active_experts": 2, "model.moe_aux_loss_weight": 0.1}


@pytest.fixture
def data(tmp_path):
    return {"training.dataset_path": token_file(tmp_path / "tokens.npy", 999), "training.global_batch_size": 4}


def their_loss(model, config, step):
    corpus = open_corpus(config, model.config.vocab_size, "train")
    loader = TrainLoader(corpus, seq_len=32, global_batch_size=4, dp_rank=0, dp_size=1, seed=0)
    batch = [next(loader) for _ in range(step)][-1]
    loader.close()
    return pytest.approx(summed_loss(model, batch.tokens, batch.labels) / 128, abs=1e-5, rel=0)


def exported_after_three_steps(folder, options, *words):
    """The model, once it has given the loss of our fourth step."""
    record = train(folder, options, {"training.steps": 4})
    assert main(["export", str(folder / "checkpoint/step-3"), str(folder / "out"), *words]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values())
    assert curve(record)[4] == their_loss(model, job(folder, options), 4)
    return model


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("llama-head_dim-bias", []),
        ("qwen2-window", []),
        ("qwen3-yarn-bias", []),
        ("qwen3_moe-raw-window", []),
        ("mistral", []),
        ("mixtral", []),
        ("mixtral", ["--stacked-experts"]),
    ],
)
def test_a_trained_export_gives_our_loss(tmp_path, data, variant, words):
    (first := random_model(variant)).save_pretrained(tmp_path / "model")
    model = exported_after_three_steps(tmp_path, starting_from(tmp_path / "model") | data, *words)
    assert type(model) is type(first)
    assert not any(weight.equal(first.get_parameter(name)) for name, weight in model.named_parameters())
    assert (b"gate_up_proj" in (tmp_path / "out/model.safetensors").read_bytes()) == bool(words)


@pytest.mark.parametrize(
    ("options", "family"),
    [
        ({"model.sliding_window": 3}, "mistral"),
        (EXPERTS, "mixtral"),
        (EXPERTS | {"model.name": "qwen3", "model.head_dim": 16}, "qwen3_moe"),
    ],
)
def test_a_changed_shape_gives_our_loss_in_another_family(tmp_path, data, caplog, options, family):
    model = exported_after_three_steps(tmp_path, options | data)
    assert model.config.model_type == family and type(model).__name__ in caplog.text


def test_a_job_may_override_only_the_sizes_that_do_not_shape_the_loaded_weights(tmp_path, data):
    random_model("mixtral").save_pretrained(tmp_path / "model")
    options = starting_from(tmp_path / "model") | data
    assert "model.n_experts=8 does not fit" in refusal(tmp_path, options, {"model.n_experts": 8})
    free = {"model.n_active_experts": 3, "model.sliding_window": 4, "model.moe_aux_loss_weight": 0.5}
    config = exported_after_three_steps(tmp_path, options | free).config
    assert (config.num_experts_per_tok, config.sliding_window, config.router_aux_loss_coef) == (3, 4, 0.5)


@pytest.mark.parametrize(
    ("options", "words", "message"),
    [
        (EXPERTS | {"model.name": "qwen2"}, [], "Qwen2ForCausalLM cannot have n_experts=4"),
        (EXPERTS | {"debug.moe_force_load_balance": True}, [], "its router never chose"),
        ({}, ["--stacked-experts"], "--stacked-experts is for a MoE model"),
    ],
)
def test_a_refused_export_writes_nothing(tmp_path, capsys, options, words, message):
    train(tmp_path / "run", options, {"training.steps": 1})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "new/out"), *words]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_split_models_start_from_the_loss_of_transformers(tmp_path, data):
    ep, tp = {"parallelism.expert_parallel_degree": 2}, {"parallelism.tensor_parallel_degree": 2}
    cases = {
        "ep": ("qwen3_moe", ep, {"max_shard_size": "20KB"}),
        "ep-tp-stacked": ("mixtral", ep | tp, {"save_original_format": False}),
        "tp": ("qwen3_moe", tp, {}),
        "tp-biases": ("qwen3-yarn-bias", tp, {}),
        "fsdp-through-an-expert": ("mixtral-window", {}, {}),
    }
    jobs, expected = {}, {}
    for name, (variant, layout, saving) in cases.items():
        (model := random_model(variant)).save_pretrained(folder := tmp_path / "models" / name, **saving)
        jobs[name] = starting_from(folder) | data | layout | {"training.steps": 1, "checkpoint.enable": False}
        expected[name] = their_loss(model, job(tmp_path, jobs[name]), 1)
    records = run_ranks(train_all, 2, tmp_path, jobs)[0]
    assert {name: curve(record)[1] for name, record in records.items()} == expected


@pytest.mark.parametrize(
    ("name", "flavor"),
    [(name, "debugmodel") for name in ("qwen2", "qwen3", "mistral", "mixtral")] + [("qwen3", "debugmodel_moe")],
)
def test_an_exported_tokenizer_gives_our_ids_in_every_family(tmp_path, name, flavor):
    builtin = {"training.dataset": "builtin", "model.vocab_size": 2048, "training.steps": 1}
    train(tmp_path, builtin, {"model.name": name, "model.flavor": flavor})
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    ours = load_tokenizer("builtin", 2048).encode(TEXT)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT, add_special_tokens=False) == ours


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_moe"])
def test_qwens_tokenizer_trains_without_a_bos_and_is_exported_as_it_was(tmp_path, variant):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "22", "te", "tea", "<|endoftext|>"]
    merges = [("2", "2"), ("t", "e"), ("te", "a")]
    first = Qwen2Tokenizer({piece: number for number, piece in enumerate(pieces)}, merges)
    first.save_pretrained(tmp_path / "model")
    random_model(variant, vocab_size=272, bos_token_id=259, eos_token_id=259).save_pretrained(tmp_path / "model")
    (tmp_path / "text.jsonl").write_text(20 * f"{json.dumps({'text': TEXT})}\n")
    options = starting_from(tmp_path / "model") | {"training.dataset_path": str(tmp_path / "text.jsonl")}
    train(tmp_path, options, {"training.steps": 1, "model.document_masking": True})
    loader = TrainLoader(
        open_corpus(job(tmp_path, options), 272, "train"),
        seq_len=128,
        global_batch_size=1,
        dp_rank=0,
        dp_size=1,
        seed=0,
    )
    assert str([259, *first.encode(TEXT), 259])[1:-1] in str(torch.flatten(next(loader).tokens).tolist())
    loader.close()
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode(TEXT) == first.encode(TEXT) and (exported.bos_token_id, exported.eos_token_id) == (None, 259)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == variant


@pytest.mark.parametrize(("family", "with_json"), [("mistral", False), ("mixtral", True)])
def test_a_mistral_model_ignores_the_llama_tokenizer_class(tmp_path, family, with_json):
    train_sentencepiece(tmp_path, model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
    if with_json:
        from_sentencepiece((tmp_path / "tokenizer.model").read_bytes(), {}).save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    as_llamas = load_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in (" the", "a</s> the"):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False) != as_llamas.encode(text)
    assert ours.markers == (theirs.bos_token_id, theirs.eos_token_id)
