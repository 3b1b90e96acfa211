"""Adapters go to PEFT and come from it, and a merged model computes what the adapted one does."""

import json
import shutil
import warnings
from functools import partial

import peft
import pytest
import tomli
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoint.jobs import curve, edit_json, job, refusal, train
from tests.checkpoint.reference import starting_from
from tests.lora.adapters import ATTENTION, MODELS, VOCABULARY, base_model, from_both, save_both, with_random_adapter
from titan.cli.main import main
from titan.data.loader import TrainLoader
from titan.data.open_split import open_corpus
from titan.spec.errors import InputError
from titan.train.resume.start import first_start
from titan.workloads.hf.export import export

pytestmark = pytest.mark.slow

TOKENS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def through_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing|Unexpected keyword).*")
        return peft.PeftModel.from_pretrained(loaded(base), adapter)


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if "lora_" in name}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_both("llama", folder)
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_three_steps_end_where_pefts_do_as_an_adapter_and_merged(model, tmp_path):
    theirs = save_both(model, tmp_path)
    settings = from_both(tmp_path) | {"training.steps": 3, "training.max_norm": 0, "optimizer.eps": 1e-4}
    settings |= {"model.moe_aux_loss_weight": 0} if "experts" in str(theirs) else {}
    record, config = train(tmp_path / "run", settings), job(tmp_path / "run", settings)
    options = config.optimizer
    optimizer = torch.optim.AdamW(
        trained_weights(theirs).values(), 1, (options.beta1, options.beta2), options.eps, options.weight_decay
    )
    corpus = open_corpus(config, VOCABULARY, "train")
    with TrainLoader(corpus, seq_len=32, global_batch_size=2, dp_rank=0, dp_size=1, seed=0) as loader:
        for lr, batch in zip(curve(record, key="lr").values(), loader, strict=False):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                theirs(batch.tokens).logits.flatten(0, 1), batch.labels.flatten()
            ).backward()
            optimizer.step()

    written = export(tmp_path / "run", tmp_path / "ours", None, None, adapter=True)
    export(tmp_path / "run", tmp_path / "merged", None, None)
    ours = through_peft(tmp_path / "base", tmp_path / "ours")
    torch.testing.assert_close(trained_weights(ours), trained_weights(theirs), rtol=0, atol=2e-5)
    count = sum(weight.numel() for weight in trained_weights(theirs).values())
    assert written["parameters"] == record["summary"]["trained_parameters"] == count
    expected = ours(TOKENS).logits
    torch.testing.assert_close(expected, theirs(TOKENS).logits, rtol=0, atol=1e-3)
    torch.testing.assert_close(loaded(tmp_path / "merged")(TOKENS).logits, expected, rtol=0, atol=1e-4)
    assert (loaded(tmp_path / "base")(TOKENS).logits - expected).abs().max() > 0.1
    # It comes back in as it went out.
    again = first_start(job(tmp_path, settings, {"lora.initial_load_path": str(tmp_path / "ours")}))
    assert again.adapter.lora == first_start(config).adapter.lora


def test_new_adapters_are_those_of_pefts_all_linear_and_start_from_the_base(llama, tmp_path, capsys):
    settings = starting_from(llama / "base") | {"training.steps": 2}
    full, lora = train(tmp_path / "full", settings), train(tmp_path / "run", settings, {"lora.rank": 3})
    assert curve(lora)[1] == pytest.approx(curve(full)[1], abs=1e-6)
    capsys.readouterr()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "ours"), "--adapter", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["adapter"]
    ours = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")  # which finds the base by itself
    theirs = peft.get_peft_model(base_model("llama"), peft.LoraConfig(r=3, target_modules="all-linear"))
    assert trained_weights(ours).keys() == trained_weights(theirs).keys()
    assert ours.peft_config["default"].lora_alpha == 6
    spreads = [torch.cat([a.detach().flatten() for name, a in trained_weights(one).items() if "_A" in name]).std() for one in (ours, theirs)]  # fmt: skip
    assert float(spreads[0] / spreads[1]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save="),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern="),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layers_to_transform": [0]}, "lacks base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds base_model.model.lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "holds base_model.model.model.embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_titan_would_compute_differently_is_refused_by_name(llama, tmp_path, settings, named):
    with_random_adapter(base_model("llama"), **{"target_modules": ATTENTION} | settings).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="merge_and_unload") as refused:
        first_start(job(tmp_path, from_both(llama), {"lora.initial_load_path": str(tmp_path)}))
    assert named in str(refused.value)


def test_a_damaged_or_foreign_adapter_is_refused_with_its_cause(llama, tmp_path):
    def refused(change, *settings):
        shutil.rmtree(tmp_path / "adapter", ignore_errors=True)
        change(shutil.copytree(llama / "adapter", tmp_path / "adapter"))
        with pytest.raises(InputError) as error:
            first_start(
                job(tmp_path, from_both(llama), {"lora.initial_load_path": str(tmp_path / "adapter")}, *settings)
            )
        return str(error.value)

    def edit_config(folder, **changes):
        edit_json(folder / config, **changes)

    def widen(folder):
        save_file(load_file(folder / weights) | {f"{Q_PROJ}.lora_A.weight": torch.ones(3, 40)}, folder / weights)

    config, weights = "adapter_config.json", "adapter_model.safetensors"
    assert "as [3, 40], and this model needs [3, 32]" in refused(widen)
    assert "Git LFS pointer" in refused(lambda folder: (folder / weights).write_text("version https://git-lfs"))
    assert "pickled adapter_model.bin" in refused(
        lambda folder: (folder / weights).rename(folder / "adapter_model.bin")
    )
    assert "holds no adapter_config.json" in refused(lambda folder: (folder / config).unlink())
    assert "peft_type='IA3'" in refused(lambda folder: edit_json(folder / config, peft_type="IA3"))
    assert "use_a_later_variant=True" in refused(lambda folder: edit_json(folder / config, use_a_later_variant=True))
    for leaving_out in (
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*0.*up_proj"},
        {"layers_to_transform": 0},
    ):
        assert "PEFT would ignore it" in refused(partial(edit_config, **leaving_out))
    assert "json: r: " in refused(lambda folder: edit_json(folder / config, r="many"))
    assert "have lora.rank=3, not 8 and lora.alpha=5.0, not 16" in refused(id, {"lora.rank": 8, "lora.alpha": 16})
    assert "self_attn.o_proj,mlp.gate_proj,mlp.up_proj,mlp.down_proj, not q_proj" in refused(
        id, {"lora.targets": "q_proj"}
    )
    assert "base model org/model, and this job would start from random weights" in refused(
        lambda folder: edit_json(folder / config, base_model_name_or_path="org/model"),
        {"checkpoint.initial_load_path": None},
    )


def test_an_adapter_is_never_taken_for_a_model_or_ignored_beside_one(llama, tmp_path):
    assert "is a PEFT adapter, not a whole model; give it as lora.initial_load_path" in refusal(
        tmp_path / "a", starting_from(llama / "adapter")
    )
    both = shutil.copytree(llama / "adapter", shutil.copytree(llama / "base", tmp_path / "both"), dirs_exist_ok=True)
    for rank in (0, 3):
        message = refusal(tmp_path / "b", starting_from(both), {"lora.rank": rank})
        assert f"holds a PEFT adapter beside its weights. To apply it, as transformers would, also set lora.initial_load_path='{both}'" in message  # fmt: skip
    one_step = {"training.steps": 1}
    together = train(tmp_path / "c", starting_from(both), {"lora.initial_load_path": str(both)}, one_step)
    assert curve(together) == curve(train(tmp_path / "d", from_both(llama), one_step))


def test_an_adapter_is_not_exported_without_a_setting_that_it_needs(llama, tmp_path):
    train(tmp_path / "run", from_both(llama), {"training.steps": 1, "model.rope_theta": 5000})
    train(tmp_path / "run", from_both(llama), {"training.steps": 2})  # which keeps the checkpoint's
    with pytest.raises(InputError, match=r"model.rope_theta=5000.0, which an adapter cannot store"):
        export(tmp_path / "run", tmp_path / "out", None, None, adapter=True)
    assert not (tmp_path / "out").exists()


def test_titan_config_shows_the_settings_that_an_adapter_brings(llama, capsys):
    assert (
        main(
            [
                "config",
                f"--checkpoint.initial_load_path={llama / 'base'}",
                f"--lora.initial_load_path={llama / 'adapter'}",
            ]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert "# LoRA adds and trains" in shown and tomli.loads(shown)["lora"]["alpha"] == 5
