"""A LoRA checkpoint holds only the adapters, and knows its base model by content."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.chat.chats import chat_settings, random_conversations, write_records, write_tokenizer
from tests.checkpoint.jobs import assert_identical, curve, job, refusal, saved_tensors, train
from tests.checkpoint.reference import random_model, starting_from
from tests.tiny import flags, last_record
from titan.checkpoint.fingerprint import Fingerprint
from titan.checkpoint.tensors import Piece
from titan.cli.main import main
from titan.spec.errors import InputError
from titan.train.resume.evaluation import evaluation_start
from titan.workloads.hf.export import export

LORA = {"lora.rank": 2, "lora.dropout": 0.1}
SIX_STEPS = {"training.steps": 6}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    random_model("qwen3").save_pretrained(root / "base")
    train(root / "run", LORA, starting_from(root / "base"), SIX_STEPS)
    return root


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


def nearly(base, folder):
    """A copy in which one value is the next float32."""
    shutil.copytree(base, folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"].view(torch.int32)[5] += 1
    save_file(weights, folder / "model.safetensors")
    return folder


def test_it_holds_only_the_adapters_and_resumes_exactly(trained, run, tmp_path):
    names = saved_tensors(run, 6).keys()
    assert len(names) == 2 * 7 * 2 * 3 and all("lora_" in name for name in names)
    assert json.loads((run / "checkpoint/step-6/checkpoint.json").read_text())["format_version"] == 3
    settings = LORA | starting_from(trained / "base")
    resumed, straight = train(run, settings), train(tmp_path / "straight", settings)
    assert curve(resumed) == {step: loss for step, loss in curve(straight).items() if step > 6}
    assert_identical(saved_tensors(run, 9), saved_tensors(tmp_path / "straight", 9))


def test_the_base_may_move_and_change_its_files_but_not_one_bit(trained, run, tmp_path):
    other = nearly(trained / "base", tmp_path / "other")
    assert f"trained on another base model than {other}" in refusal(run, LORA, starting_from(other))
    with pytest.raises(InputError, match="trained on another base model"):
        export(run, tmp_path / "wrong", None, None, base=str(other))
    assert not (tmp_path / "wrong").exists()

    random_model("qwen3").save_pretrained(tmp_path / "moved", max_shard_size=20_000)
    assert list(curve(train(run, LORA, starting_from(tmp_path / "moved")))) == [7, 8, 9]
    export(run, tmp_path / "before", None, None)
    shutil.rmtree(tmp_path / "moved")
    with pytest.raises(InputError, match=r"only LoRA adapters, and their base model is not at .*moved; .* --base"):
        export(run, tmp_path / "after", None, None)
    with pytest.raises(InputError, match="their base model is not at"):
        export(run, tmp_path / "adapter", None, None, adapter=True)
    (tmp_path / "settings").mkdir()
    shutil.copy(trained / "base/config.json", tmp_path / "settings")
    export(run, tmp_path / "adapter", None, None, adapter=True, base=str(tmp_path / "settings"))  # it needs no weights
    export(run, tmp_path / "after", None, None, base=str(trained / "base"))
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")))
    assert curve(train(tmp_path / "new", LORA, starting_from(run), {"lora.base_path": str(trained / "base")}))


def test_only_the_base_itself_may_have_another_path_on_resume(trained, run, tmp_path):
    random_model("qwen3", intermediate_size=32).save_pretrained(tmp_path / "wider")
    assert "parameters, not " in refusal(run, LORA, starting_from(tmp_path / "wider"))
    with_base = {"lora.base_path": str(trained / "base")}
    assert "belongs to a run that began with" in refusal(run, LORA, starting_from(tmp_path / "wider"), with_base)
    first = train(tmp_path / "next", LORA, starting_from(run), SIX_STEPS)
    assert "belongs to a run that began with" in refusal(tmp_path / "next", LORA, starting_from(trained / "run"))
    # Otherwise `compare` would take the two launches for different recipes.
    assert train(run, LORA, starting_from(trained / "base"))["config"]["lora"] == first["config"]["lora"]
    assert last_record(trained / "run")["config"]["lora"] == first["config"]["lora"]


def test_validation_scores_the_adapters_after_their_base_has_moved(trained, run, tmp_path):
    moved = shutil.copytree(trained / "base", tmp_path / "moved")
    start = evaluation_start(job(run, LORA, starting_from(moved), {"validation.dataset": "synthetic"}), 1, (), True)
    assert (start.initial.folder, start.base) == (run / "checkpoint/step-6", str(moved))


def test_validation_puts_a_job_files_adapter_on_no_other_model(trained, run, tmp_path):
    export(run, tmp_path / "adapter", None, None, adapter=True)
    settings = starting_from(trained / "base") | {"lora.initial_load_path": str(tmp_path / "adapter")}
    config = job(tmp_path / "new", settings, {"validation.dataset": "synthetic"})
    assert evaluation_start(config, 1, (), True).adapter
    assert not evaluation_start(config, 1, ["checkpoint.initial_load_path"], True).adapter


def test_an_adapter_brings_the_chat_template_that_it_was_trained_with(tmp_path):
    random_model("qwen3", vocab_size=264).save_pretrained(write_tokenizer(tmp_path / "base"))
    chats = chat_settings(
        write_records(tmp_path / "chats.jsonl", random_conversations(20, longest=1)), tmp_path / "base"
    )
    settings = LORA | chats | starting_from(tmp_path / "base") | {"training.seq_len": 128, "training.steps": 1}
    plain = train(tmp_path / "plain", settings, {"training.chat_template": "plain"})
    export(tmp_path / "plain", tmp_path / "adapter", None, None, adapter=True)
    from_it = settings | {"lora.initial_load_path": str(tmp_path / "adapter")}
    later = train(tmp_path / "next", from_it), train(tmp_path / "next", from_it, {"training.steps": 2})
    own, *same = (one["applied"]["data_fingerprint"] for one in (train(tmp_path / "own", settings), plain, *later))
    assert own != same[0] and len(set(same)) == 1


def test_the_base_is_recognized_in_another_compute_type(trained, run):
    settings = LORA | starting_from(trained / "base")
    assert list(curve(train(run, settings, {"training.mixed_precision_param": "bfloat16", "training.steps": 7}))) == [7]
    assert "another base model" in refusal(run, settings, starting_from(nearly(trained / "base", run / "other")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 0}, "belongs to a LoRA run with lora.rank=2"),
        ({"lora.rank": 4}, "have lora.rank=2, not 4"),
        ({"lora.alpha": 1}, "have lora.alpha=4.0, not 1.0"),
        ({"lora.targets": "q_proj"}, "mlp.down_proj, not q_proj"),
        ({"lora.initial_load_path": "adapter"}, "began with new adapters"),
    ],
)
def test_other_adapters_do_not_resume(trained, run, settings, message):
    assert message in refusal(run, LORA, starting_from(trained / "base"), settings)


def test_a_new_run_and_a_validation_see_the_adapted_model(trained, run, tmp_path, capsys):
    export(run, tmp_path / "merged", None, None)
    export(run, tmp_path / "adapter", None, None, adapter=True)
    base, one_step = starting_from(trained / "base"), {"training.steps": 1}
    starts = {
        "export": starting_from(tmp_path / "merged"),
        "all weights": starting_from(run),
        "same adapters": starting_from(run) | {"lora.rank": 2},
        "peft": base | {"lora.initial_load_path": str(tmp_path / "adapter")},
        "base": base,
    }
    *adapted, plain = (curve(train(tmp_path / name, start, one_step))[1] for name, start in starts.items())
    assert adapted == pytest.approx([adapted[0]] * 4, abs=1e-5) and abs(plain - adapted[0]) > 1e-2

    def validated(*words):
        capsys.readouterr()
        settings = {
            "job.dump_folder": run,
            "job.device": "cpu",
            "training.seq_len": 32,
            "validation.dataset": "synthetic",
        }
        assert main(["validate", *flags(settings | {"validation.steps": 2}), *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["validation_loss"]

    of_base = f"--checkpoint.initial_load_path={trained / 'base'}"
    losses = [validated(f"--checkpoint.initial_load_path={tmp_path / 'merged'}"), validated()]
    losses.append(validated(of_base, f"--lora.initial_load_path={tmp_path / 'adapter'}"))
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5) and abs(validated(of_base) - losses[0]) > 1e-3


def test_a_checkpoint_or_random_weights_can_be_the_base(tmp_path):
    deepseek = {"model.name": "deepseek_v3", "model.n_kv_heads": 4, "model.ffn_dim": 16}
    train(tmp_path / "full", deepseek, {"training.steps": 3})
    on_it = LORA | deepseek | {"checkpoint.initial_load_path": str(tmp_path / "full")}
    train(tmp_path / "lora", on_it, SIX_STEPS)
    train(tmp_path / "full", deepseek, SIX_STEPS)  # its dump folder now means a later step
    assert list(curve(train(tmp_path / "lora", on_it))) == [7, 8, 9]
    export(tmp_path / "lora", tmp_path / "merged", None, None)
    export(tmp_path / "full/checkpoint/step-3", tmp_path / "base", None, None)
    merged, base = (load_file(tmp_path / name / "model.safetensors") for name in ("merged", "base"))
    changed = {name for name in base if not merged[name].equal(base[name])}
    assert changed == {name for name in base if "_proj" in name and ".experts." not in name}

    train(tmp_path / "random", LORA, deepseek, {"debug.seed": 3}, SIX_STEPS)
    export(tmp_path / "random", tmp_path / "whole", None, None)
    losses = [curve(train(tmp_path / f"from {one}", starting_from(tmp_path / one), {"training.steps": 1}))[1] for one in ("random", "whole")]  # fmt: skip
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_adapter_options_are_refused_for_a_whole_model(tmp_path):
    train(tmp_path / "full", {"training.steps": 1})
    with pytest.raises(InputError, match="--adapter is for a LoRA run"):
        export(tmp_path / "full", tmp_path / "out", None, None, adapter=True)


def test_format_3_still_finds_its_base_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/format_3", tmp_path / "run"))
    assert main(["train", "--config", "job.toml"]) == 0
    found = curve(json.loads(max(Path("runs").glob("*/run.json")).read_text()))
    assert list(found.values()) == pytest.approx(json.loads(Path("losses.json").read_text())[3:], abs=1e-5)


def fingerprint_of(*pieces_by_rank, dtype=torch.float32):
    fingerprint = Fingerprint(dtype)
    for pieces in pieces_by_rank:
        fingerprint.add(pieces)
    return fingerprint.result()


@pytest.mark.parametrize("seed", range(10))
def test_a_fingerprint_ignores_the_sharding_and_sees_any_change(seed):
    draw = random.Random(seed)
    weight = torch.randn(7, 5, generator=torch.Generator().manual_seed(seed))
    whole, (row, column) = fingerprint_of({"w": Piece.of(weight)}), (draw.randrange(8), draw.randrange(6))
    boxes = [
        (rows, columns) for rows in (slice(0, row), slice(row, 7)) for columns in (slice(0, column), slice(column, 5))
    ]
    pieces = [{"w": Piece(weight[box], (box[0].start, box[1].start), (7, 5))} for box in boxes]
    assert fingerprint_of(*pieces, *pieces) == whole
    assert fingerprint_of({"w": Piece.of(weight.bfloat16())}, dtype=torch.bfloat16).items() <= whole.items()
    flipped = weight.clone()
    flipped.view(torch.int32)[row % 7, column % 5] ^= 1 << draw.randrange(31)
    others = [{"w": Piece.of(one)} for one in (flipped, -weight, weight.roll(1, 0), weight.roll(1, 1))]
    assert all(fingerprint_of(other) != whole for other in [*others, {"v": Piece.of(weight)}])
    assert fingerprint_of({"w": Piece.of(weight)}, others[0]) != whole, "a replica that differs"
