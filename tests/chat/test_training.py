"""Whole SFT runs: compared with transformers, in every layout, across a resume, and through an export."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.chat.chats import chat_settings, labelled_alone, random_conversations, turns, write_records, write_tokenizer
from tests.checkpoint.jobs import curve, job, one_rank, refusal, train, train_in
from tests.checkpoint.reference import SHAPE_FROM_THE_MODEL, random_model, under_our_names
from tests.parallel.layouts import BASE, assert_same_training, case_config
from tests.ranks import on_device_of, run_cases, run_ranks
from tests.tiny import TINY, flags
from titan.cli.main import main
from titan.plan.calibrate import observe
from titan.spec.errors import InputError
from titan.spec.load import load_config, with_overrides
from titan.spec.record import RunRecord
from titan.train.build import build_trainer
from titan.train.resume.start import first_start
from titan.train.resume.state import restore
from titan.verify.trace import trace_plainly, trace_trainer

TALKS = random_conversations(40)
SIZES = {"model.vocab_size": 320, "training.seq_len": 64}


@pytest.fixture(scope="module")
def chats(tmp_path_factory, merging_tokenizer):
    return chat_settings(write_records(tmp_path_factory.mktemp("chats") / "a.jsonl", TALKS), merging_tokenizer) | SIZES


def saved_model(folder, variant, **changes):
    (model := random_model(variant, vocab_size=320, **changes)).save_pretrained(folder)
    write_tokenizer(folder, merges=True)
    return model, SHAPE_FROM_THE_MODEL | {"checkpoint.initial_load_path": str(folder), "model.tokenizer_path": None}


@pytest.mark.parametrize("variant", ["llama-yarn", "mistral", "qwen3_moe"])
def test_packed_losses_and_gradients_match_transformers_on_each_conversation_alone(
    variant, tmp_path, chats, record_property
):
    reference, start = saved_model(tmp_path / "hf", variant, router_aux_loss_coef=0.0)
    tokenizer, total, count = AutoTokenizer.from_pretrained(tmp_path / "hf"), 0, 0
    for ids, labels in (labelled_alone(tokenizer, talk) for talk in TALKS):
        total += reference(ids, labels=labels).loss * (trained := int((labels >= 0).sum()))
        count += trained
    (total / count).backward()
    # One step holds the whole epoch, in batches of unequal numbers of labels, and then padding.
    epoch = {
        "training.epochs": 1,
        "training.global_batch_size": 32,
        "training.local_batch_size": 4,
        "training.loss_chunks": 4,
    }
    with one_rank() as world:
        begin = first_start(job(tmp_path, chats, start, epoch, {"lr_scheduler.total_steps": None}))
        restore(trainer := build_trainer(begin.config, world, begin.shape), begin)
        with trainer.loader:
            loss = trainer.backward(batch := next(trainer.loader))
    assert trainer.config.training.steps == 1 and batch.document_ids.max() > 1 and batch.padding_mask[-4:].all()
    assert int(loss.tokens) == count
    error = abs(float(loss.total / total.detach()) - 1)
    assert error < 1e-6
    expected = under_our_names(reference, lambda weight: weight.grad)
    errors = [float((one.grad - expected[one.name]).norm() / expected[one.name].norm()) for one in trainer.model.shards]
    assert max(errors) < 1e-5
    record_property("errors", (error, max(errors)))


LAYOUTS = {
    2: ["fsdp+accumulation+chunked", "cp+chunked+op", "tp+chunked+traced+pointwise", "tp+wholehead+chunked+tied",
        "pp+interleaved+chunked", "cp+window", "moe+ep+full+qwen3", "moe+pp+accumulation", "ddp+chunked+layer"],
    4: ["cp+pp+tied"],
}  # fmt: skip
MORE = {
    2: ["cp+inductor+chunked+op", "moe+ep+inductor+full"],
    4: ["ddp+cp+chunked+layer", "moe+tp+cp+ep"],
    8: ["fsdp+tp+cp+chunked", "moe+fsdp+tp+pp+ep+layer"],
}


def trace_layouts(world, cases, chats):
    traces = {}
    for number, case in enumerate(cases):
        torch._dynamo.reset()
        trainer = build_trainer(with_overrides(case_config(case, world.size, on_device_of(world)), chats), world)
        trace = trace_trainer(trainer)
        if number % world.size == world.rank:
            plain = (trainer.config, trainer.workload.shape, trainer.corpus, BASE["training.global_batch_size"])
            traces[case] = trace, trace_plainly(*plain, world.device, torch.float32, choices=trace.choices)
    return traces


@pytest.mark.slow
@pytest.mark.multi_gpu
@pytest.mark.parametrize(
    ("ranks", "cases"), [*LAYOUTS.items(), *(pytest.param(*pair, marks=pytest.mark.thorough) for pair in MORE.items())]
)
def test_every_layout_trains_as_one_plain_process(ranks, cases, chats):
    found = run_cases(trace_layouts, ranks, cases, chats, gpus=True)
    traces = {case: pair for own in found for case, pair in own.items()}
    for case in cases:
        print(case, assert_same_training(*traces[case]))


EPOCHS = {"training.epochs": 2, "training.global_batch_size": 8, "lr_scheduler.total_steps": None}


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("whole")
    return folder, train(folder, chats, EPOCHS, {"metrics.warmup_steps": 0})


def test_epochs_and_throughput_count_non_padding_tokens_and_labels(whole_run, merging_tokenizer):
    tokenizer, (_, record) = AutoTokenizer.from_pretrained(merging_tokenizer), whole_run
    alone = [labelled_alone(tokenizer, talk)[1] for talk in TALKS]
    non_padding, trained = 2 * sum(one.numel() - 1 for one in alone), 2 * sum(int((one >= 0).sum()) for one in alone)
    summary, steps = record["summary"], record["config"]["training"]["steps"]
    assert (summary["tokens_seen"], summary["steps"]) == (non_padding, steps)
    seconds = summary["step_time_s"] * steps
    assert summary["tokens_per_s_per_device"] * seconds == pytest.approx(non_padding)
    assert summary["trained_tokens_per_s_per_device"] * seconds == pytest.approx(trained)
    assert summary["padding"] == pytest.approx(1 - non_padding / (steps * 8 * 64))
    assert sum(row["tokens_per_s_per_device"] * row["step_time_s"] for row in record["windows"]) == pytest.approx(
        non_padding
    )
    # Logits count for trained tokens only, and attention within a conversation.
    blocks, head = 2 * (32 * 32 * 3 + 3 * 32 * 48), 32 * 320
    attention = 12 * 2 * 32 * 2 * sum((one.numel() - 1) ** 2 for one in alone)
    assert summary["flops_per_token"] == pytest.approx(
        (6 * blocks * non_padding + 6 * head * trained + attention) / non_padding, rel=0.01
    )


@pytest.mark.slow
def test_a_resume_on_other_ranks_repeats_and_skips_nothing(whole_run, chats, tmp_path):
    folder, whole = whole_run
    for name in ("same", "smaller"):
        shutil.copytree(folder / "checkpoint/step-3", tmp_path / name / "checkpoint/step-3")
    resumed, _ = run_ranks(train_in, 2, tmp_path / "same", chats, EPOCHS)
    assert curve(resumed) == pytest.approx({step: loss for step, loss in curve(whole).items() if step > 3}, abs=1e-5)
    smaller = train(tmp_path / "smaller", chats, EPOCHS, {"training.global_batch_size": 6})
    assert smaller["summary"]["tokens_seen"] == resumed["summary"]["tokens_seen"] == whole["summary"]["tokens_seen"]
    longer = train(tmp_path / "smaller", chats, EPOCHS, {"training.epochs": 3})
    assert longer["summary"]["tokens_seen"] == 1.5 * whole["summary"]["tokens_seen"]
    assert "already past training.epochs=1" in refusal(tmp_path / "smaller", chats, EPOCHS, {"training.epochs": 1})
    fewer = {"training.dataset_path": write_records(tmp_path / "fewer.jsonl", TALKS[:5])}
    assert "the data was" in refusal(tmp_path / "smaller", chats, EPOCHS, fewer)


def test_an_sft_run_does_not_calibrate_the_planner(whole_run):
    with pytest.raises(InputError, match="cannot calibrate: it is an SFT run"):
        observe([RunRecord.model_validate(whole_run[1])])


def test_overriding_steps_takes_effect_on_a_job_that_sets_epochs(tmp_path):
    (tmp_path / "job.toml").write_text("[training]\nsteps = 7\nepochs = 2\n")
    config = load_config(tmp_path / "job.toml")
    assert config.training.epochs == with_overrides(config, {"optimizer.lr": 1}).training.epochs == 2
    for changed in (
        load_config(tmp_path / "job.toml", {"training.steps": 3}),
        with_overrides(config, {"training.steps": 3}),
    ):
        assert (changed.training.steps, changed.training.epochs) == (3, None)


def test_a_model_of_your_own_gets_one_conversation_a_row(tmp_path, chats):
    """It cannot be told where one ends. Unchanged, titan's decoder gives the same loss either way."""
    epoch = {"training.epochs": 1, "training.global_batch_size": 40, "checkpoint.enable": False}
    packed = train(tmp_path / "packed", chats, epoch)
    own = train(tmp_path / "own", chats, epoch, {"model.name": "titan:build_decoder"})
    assert "40 sequences" in own["applied"]["data"] and "40 sequences" not in packed["applied"]["data"]
    assert curve(own) == pytest.approx(curve(packed), abs=1e-6)


@pytest.mark.slow
def test_verify_checks_packed_rows(capsys):
    assert (
        main(["verify", *flags(TINY | {"training.dataset_format": "chat", "training.loss_chunks": 4}), "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["passed"]


@pytest.mark.slow
def test_the_export_has_the_template_and_stops_at_the_trained_end_marker(tmp_path, caplog):
    _, start = saved_model(tmp_path / "base", "qwen3", eos_token_id=1)
    write_tokenizer(tmp_path / "base", template="the base model's own", merges=True)
    data = write_records(tmp_path / "a.jsonl", [turns(talk[0]["content"], "that is that") for talk in TALKS])
    length = {"training.steps": 60, "lr_scheduler.total_steps": 60, "checkpoint.interval": 60, "training.seq_len": 64}
    record = train(tmp_path, chat_settings(data, ""), start, length, {"training.chat_template": "chatml"})
    assert record["summary"]["final_loss"] < math.log(2) and "does not stop at '<|im_end|>'" in caplog.text
    assert main(["export", tmp_path, tmp_path / "out"]) == 0
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tmp_path / "out"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    assert model.generation_config.eos_token_id == model.config.eos_token_id == [3, 1]
    prompt = tokenizer.apply_chat_template(turns("77 of the"), add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "that is that<|im_end|>"
