"""The word models in the trainer: layouts, resuming, validation, and the commands around them."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch

from tests.bench.records import titan, titan_json
from tests.checkpoint.jobs import assert_identical, curve, one_rank, saved_tensors, token_file, train_config_in
from tests.parallel.layouts import PARTS, assert_same_training
from tests.ranks import run_ranks
from tests.tiny import flags, last_record
from titan.spec.load import load_config
from titan.spec.model import model_shape
from titan.train.build import build_trainer
from titan.verify.judge import verify
from titan.verify.trace import trace_plainly, trace_trainer

pytestmark = pytest.mark.slow

MODELS = ("word_transformer", "word_lstm")
FIXTURES = Path(__file__).parents[1] / "checkpoint/fixtures/word_format_1"
SMALL = {
    "job.device": "cpu",
    "model.dim": 16,
    "training.seq_len": 7,
    "training.local_batch_size": 4,
    "training.steps": 6,
    "training.gc_freq": 0,
    "lr_scheduler.total_steps": 6,
    "lr_scheduler.warmup_steps": 2,
    "validation.freq": 3,
    "metrics.log_freq": 1,
    "metrics.peak_tflops": 1,
}
MAX_NORM = 0.002  # below even the small LSTM's gradient, so that clipping acts
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 3}
LAYOUTS = {
    "DDP": PARTS["ddp"],
    "FSDP2": {},
    "FSDP2, tied, chunked, accumulated": PARTS["tied"] | PARTS["chunked"] | {"training.global_batch_size": 16},
    "FSDP2, recomputed, Muon": PARTS["full"] | PARTS["muon"],
}


def write_text(path, seed, lines=60):
    """Each line counts on from a random word, so the next word is easy to learn and the words are equally frequent."""
    starts = random.Random(seed).choices(range(41), k=lines)
    path.write_text("".join(" ".join(f"w{(start + n) % 41}" for n in range(13)) + "\n" for start in starts))
    return str(path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    paths = write_text(folder / "a.txt", 0), write_text(folder / "b.txt", 1, lines=10)
    return SMALL | {"training.dataset_path": paths[0], "validation.dataset_path": paths[1]}


def train(world, name, folder, settings):
    return train_config_in(world, load_config(name, settings | {"job.dump_folder": str(folder)}))


def broken_and_unbroken(world, name, folder, settings):
    whole = train(world, name, folder / "whole", settings | SAVING)
    first = train(world, name, folder / "parts", settings | SAVING | {"training.steps": 2})
    return whole, first, train(world, name, folder / "parts", settings | SAVING)


def assert_resumed_exactly(folder, whole, first, rest):
    assert whole["applied"]["shape"]["dropout"] == 0.2 and rest["applied"]["first_step"] == 3
    assert curve(first, rest) == curve(whole) and len(curve(whole)) == 6
    assert curve(rest, key="validation_loss") == curve(whole, key="validation_loss")
    assert_identical(saved_tensors(folder / "parts", 6), saved_tensors(folder / "whole", 6))


def on_two_ranks(world, root, settings):
    found = {}
    for name in MODELS:
        for layout, overrides in LAYOUTS.items():
            plain = {"model.dropout": 0, "training.steps": 5, "training.max_norm": MAX_NORM}
            trainer = build_trainer(load_config(name, settings | plain | overrides), world)
            job = (trainer.config, trainer.workload.shape, trainer.corpus, trainer.layout.global_batch_size)
            found[name, layout] = trace_trainer(trainer), trace_plainly(*job, world.device, torch.float32)
        found[name, "random"] = torch.rand(()).item()
        found[name, "resumed"] = broken_and_unbroken(world, name, root / name, settings)
        config = load_config(name, {"job.device": "cpu"})
        found[name, "verified"] = verify(config, model_shape(config.model), world)
    train(world, "word_lstm", root / "grown", settings | SAVING)
    found["grown"] = torch.rand(()).item()
    return found


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, small):
    root = tmp_path_factory.mktemp("ranks")
    with one_rank("cpu") as world:
        train(world, "word_lstm", root / "grown", small | SAVING | {"training.steps": 2})
    return root, *run_ranks(on_two_ranks, 2, root, small)


def test_a_run_resumed_on_more_ranks_gives_each_its_own_masks(two_ranks):
    root, first, second = two_ranks
    assert last_record(root / "grown")["applied"]["first_step"] == 3 and first["grown"] != second["grown"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_without_dropout_two_ranks_match_one_plain_process(two_ranks, name, layout, record_property):
    record_property("errors", assert_same_training(*two_ranks[1][name, layout], MAX_NORM))


@pytest.mark.parametrize("name", MODELS)
def test_with_dropout_two_ranks_resume_exactly_and_each_has_its_own_masks(two_ranks, name):
    root, first, second = two_ranks
    assert_resumed_exactly(root / name, *first[name, "resumed"])
    assert first[name, "random"] != second[name, "random"]


@pytest.mark.parametrize("name", MODELS)
def test_verify_passes_the_preset_with_dropout_off(two_ranks, name):
    result = two_ranks[1][name, "verified"]
    assert result["passed"] and result["repeatable"] and result["shape"]["dropout"] == 0, result["first_off"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_with_dropout_one_rank_resumes_exactly(tmp_path, small, name, device):
    settings = small | {"job.device": device, "debug.deterministic": device == "cuda"}
    try:
        with one_rank(device) as world:
            assert_resumed_exactly(tmp_path, *broken_and_unbroken(world, name, tmp_path, settings))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_verify_passes_in_each_precision(name, dtype, device):
    tiny = {"model.dim": 16, "training.seq_len": 7, "training.local_batch_size": 4} if device == "cpu" else {}
    config = load_config(name, tiny | {"job.device": device, "training.mixed_precision_param": dtype})
    with one_rank(device) as world:
        result = verify(config, model_shape(config.model), world)
    assert result["passed"], result["first_off"]


@pytest.mark.parametrize("name", MODELS)
def test_dropout_acts_in_training_only_and_recomputation_repeats_its_masks(small, name):
    def losses(overrides):
        trainer = build_trainer(load_config(name, small | {"training.steps": 2} | overrides), world)
        return [float(loss.total) for loss in trainer.losses(trainer.validation_loader)], trace_trainer(trainer)

    with one_rank() as world:
        (validation, trace), (validation_without, without) = losses({}), losses({"model.dropout": 0})
        recomputed = losses(PARTS["full"])[1]
    assert validation == validation_without and trace.losses[0] != without.losses[0]
    assert_identical(recomputed.gradients, trace.gradients)


@pytest.mark.parametrize("name", MODELS)
def test_a_preset_learns_a_users_text_and_reports_its_latency(tmp_path, capsys, small, name):
    longer = {"training.steps": 80, "lr_scheduler.total_steps": 80, "validation.freq": 40, "metrics.log_freq": 40}
    settings = small | longer | {"model.dim": 32, "optimizer.lr": 0.03, "training.local_batch_size": 8}
    code, out, _ = titan(capsys, "train", "--config", name, *flags(settings), "--job.dump_folder", tmp_path)
    record = last_record(tmp_path)
    summary = record["summary"]
    assert code == 0 and record["applied"]["shape"]["vocab_size"] == 41 + 2
    assert summary["validation_perplexity"] < 10  # a unigram model has about 41
    assert (summary["train_latency_batches"], summary["eval_latency_batches"]) == (78, 2 * math.ceil(139 / 56) - 1)
    assert "training latency over 78 batches" in out and "evaluation latency over 5 batches" in out


@pytest.fixture
def saved(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_of_format_1_resumes(saved, capsys, name):
    assert titan(capsys, "train", "--config=job.toml", f"--model.name={name}", f"--job.dump_folder={name}")[0] == 0
    expected = json.loads(Path("losses.json").read_text())[name]
    assert curve(last_record(name)) == pytest.approx({3: expected[2], 4: expected[3]}, abs=1e-5)


def test_a_checkpoint_refuses_another_vocabulary_or_model(saved, capsys):
    def refusal(*words):
        code, _, err = titan(capsys, *words)
        assert code == 2, err
        return err

    Path("other.txt").write_text(Path("text.txt").read_text().replace("cat", "cow"))
    job, other = ("train", "--config=job.toml", "--job.dump_folder=word_lstm"), "--training.dataset_path=other.txt"
    assert "the tokenizer was words [" in refusal(*job, other)
    assert "model.name was word_lstm and is now word_transformer" in refusal(*job, "--model.name=word_transformer")
    assert "only titan's decoders are exported" in refusal("export", "word_lstm", "exported")
    start = ("--checkpoint.initial_load_path=word_lstm", "--job.dump_folder=new")
    assert "which are of a word_lstm" in refusal("train", "--config=debug_model", *start)
    assert not Path("exported").exists() and not Path("new").exists()

    assert titan(capsys, "train", "--config=job.toml", *start, other, "--model.dropout=0.5")[0] == 0
    applied, before = (
        last_record("new")["applied"],
        json.loads(next(Path().glob("word_lstm/*/*/checkpoint.json")).read_text()),
    )
    assert applied["tokenizer_fingerprint"] == before["tokenizer"][1]
    assert applied["shape"] == before["shape"] | {"dropout": 0.5}


def test_prepared_text_trains_as_the_text_itself(tmp_path, capsys, small):
    code, result = titan_json(
        capsys, "prepare", small["training.dataset_path"], "--config=word_lstm", "--out", tmp_path / "ready"
    )
    assert code == 0 and result["prepared"][0]["tokens"] == 60 * 14
    with one_rank() as world:
        direct = train(world, "word_lstm", tmp_path, small)
        prepared = train(world, "word_lstm", tmp_path, small | {"training.dataset_path": str(tmp_path / "ready")})
    assert curve(prepared) == curve(direct)
    assert prepared["summary"]["validation_loss"] == direct["summary"]["validation_loss"]


def test_token_ids_keep_the_models_size_and_must_fit_it(tmp_path, capsys, small):
    ids = {"training.dataset_path": token_file(tmp_path / "ids.npy", 5000), "validation.enable": False}
    job = ("train", "--config=word_lstm", *flags(small | ids), "--job.dump_folder", tmp_path)
    assert titan(capsys, *job, "--model.vocab_size=300")[0] == 0
    assert last_record(tmp_path)["applied"]["shape"]["vocab_size"] == 300
    code, _, err = titan(capsys, *job, "--model.vocab_size=100")
    assert code == 2 and "ids up to 255" in err


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *(("word_transformer", f"parallelism.{kind}_parallel_degree=2") for kind in ("tensor", "pipeline", "context")),
        ("word_transformer", "model.converters=float8"),
        ("word_transformer", "model.document_masking=true"),
        ("word_transformer", "model.flavor=8B"),
        ("word_transformer", "model.n_kv_heads=1"),
        ("word_transformer", "model.rope_theta=100"),
        ("word_transformer", "model.norm_eps=0.1"),
        ("word_transformer", "model.n_heads=3"),
        ("word_transformer", "model.dropout=1"),
        ("word_transformer", "training.attention_backend=math"),
        ("word_transformer", "activation_checkpoint.mode=memory_budget"),
        ("word_transformer", "activation_checkpoint.selective_ac_option=op --activation_checkpoint.mode=selective"),
        ("word_transformer", "checkpoint.initial_load_path=owner/model"),
        ("word_lstm", "model.n_heads=2"),
        ("word_lstm", "model.ffn_dim=64"),
        ("word_lstm", "compile.components=model --compile.enable"),
        ("debug_model", "model.dropout=0.1"),
    ],
)
@pytest.mark.parametrize("command", ["config", "train", "verify"])
def test_what_does_not_apply_is_refused_by_name_before_the_start(tmp_path, capsys, command, name, setting):
    code, _, err = titan(capsys, command, "--config", name, *f"--{setting}".split(), "--job.dump_folder", tmp_path)
    assert code == 2 and setting.partition("=")[0] in err and not any(tmp_path.iterdir())
