import json
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import ROOT, run_python
from titan.cli.main import main
from titan.spec.check import check_job
from titan.spec.errors import ConfigError, InputError
from titan.spec.load import DEFAULTS, flatten, load_config
from titan.spec.overrides import parse_overrides
from titan.spec.toml import as_toml, presets_folder

TEXT = '# Größe\n[training]\nsteps = 7\n\n[job]\ndescription = """two\nlines"""\n'
BOOLEANS = [key for key, value in DEFAULTS.items() if isinstance(value, bool)] + ["model.tie_embeddings"]
PRESET_RANKS = {"llama_70b": 64, "llama_405b": 512}


def value_of(config, key):
    return flatten(config.model_dump())[key]


def from_text(tmp_path, text, *words):
    (tmp_path / "job.toml").write_text(text)
    return load_config(tmp_path / "job.toml", parse_overrides(words))


@pytest.mark.parametrize("key", BOOLEANS)
def test_the_command_line_turns_every_boolean_both_ways(tmp_path, key):
    assert value_of(from_text(tmp_path, f"{key} = true", f"--{key}", "false"), key) is False
    assert value_of(from_text(tmp_path, f"{key} = false", f"--{key}=true"), key) is True
    assert (
        value_of(from_text(tmp_path, f"{key} = false", f"--{key.replace('_', '-')}", "--debug.seed", "1"), key) is True
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "saved.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    saved = load_config(tmp_path / "saved.toml")
    assert saved == from_text(tmp_path, TEXT)
    assert (saved.training.steps, saved.job.description) == (7, "two\nlines")


@given(st.text(), st.integers(1, 10**9), st.floats(0, 1e3), st.lists(st.sampled_from(["output", "a.b"])))
def test_a_printed_config_loads_as_an_equal_one(description, steps, lr, names):
    config = load_config(
        "llama_8b",
        {
            "job.description": description,
            "training.steps": steps,
            "optimizer.lr": lr,
            "quantize.linear.float8.filter_fqns": names,
        },
    )
    data = config.model_dump(mode="json")
    assert load_config(None, tomllib.loads(as_toml(data))) == config
    assert load_config(None, json.loads(json.dumps(data))) == config


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--training.stpes 3", "unknown key training.stpes; did you mean training.steps"),
        ("--optimizer.seq_len 3", "did you mean training.seq_len"),
        ("--training.lr 1e-4", "did you mean optimizer.lr"),
        ("--training.steps many", "training.steps='many' should be a valid integer"),
        ("--training.steps 0", "greater than or equal to 1"),
        ("--training.steps", "needs a value"),
        ("--model.n_layers 1000000000", "less than or equal to 10000"),
        ("--training.dtype bfloat16 --training.mixed_precision_param float32", "set both to one type"),
        ("--optimizer.lr nan", "finite"),
        ("--training.global_batch_size 0", "-1 or at least 1"),
        ("--compile.enable perhaps", "valid boolean"),
        ("training.steps=3", "write an override as"),
        ("--activation_checkpoint.mode some", "'none', 'selective', 'full' or 'memory_budget'"),
        ("--activation_checkpoint.selective_ac_option 0", 'should be "op", "pointwise", or n'),
        ("--activation_checkpoint.mode memory_budget", "needs compile.enable=true"),
        ("--parallelism.expert_parallel_degree 2", "expert_parallel_degree=2 is for titan's MoE models"),
        ("--model.norm_type layernorm", "set it to 'rmsnorm'"),
        ("--training.batch_size 2 --training.local_batch_size 4", "are one setting"),
        ("--model.flavor 9B", r"use one of \['debugmodel', '1B'"),
        ("--model.n_kv_heads 3", r"use one of \[1, 2, 4, 8\]"),
        ("--model.n_kv_heads 2 --parallelism.tensor_parallel_degree 4", r"degree=4 cannot split 2 KV heads; use one of \[1, 2\]"),
        ("--training.seq_len 33 --parallelism.tensor_parallel_degree 2", "seq_len=33 .*degree=2.*multiple of 2"),
        ("--parallelism.tensor_parallel_degree 2 --world-size 3", "multiple of 2 ranks, but the job has 3"),
        ("--training.global_batch_size 12 --world-size 2", "use a multiple of 8"),
        ("--training.global_batch_size 32 --world-size 3", "use a number of them that divides 32"),
        ("--parallelism.context_parallel_degree 3", r"cannot split the 8 attention heads"),
        ("--parallelism.pipeline_parallel_degree 8 --training.local_batch_size 8", "more than model.n_layers=6"),
        ("--parallelism.pipeline_parallel_degree 2 --training.local_batch_size 1", "cannot run 1 micro-batches"),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_microbatch_size 3", "does not divide"),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule DualPipeV", "is not one of"),
        (
            "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule InterleavedZeroBubble --compile.enable",
            "both halves",
        ),
        ("--parallelism.fsdp_reduce_scatter_buffers=2", "this job has one shard"),
        ("--parallelism.enable_async_tensor_parallel", "needs parallelism.tensor_parallel_degree above 1"),
        ("--metrics.warmup_steps 5 --training.steps 5", "leaves none"),
        ("--model.converters mx", "should be 'float8'"),
        (
            "--model.converters float8 --quantize.linear.float8.recipe_name rowwise --quantize.linear.float8.enable_fsdp_float8_all_gather",
            "needs one scale per weight",
        ),
        ("--model.converters float8 --training.seq_len 33", "multiple of 16"),
        ("--config absent.toml", "no file or preset named 'absent.toml'.*llama_8b"),
    ],
)  # fmt: skip
def test_bad_input_gets_one_line_with_its_remedy_and_exit_code_2(words, said, capsys):
    assert main(["config", *words.split()]) == 2
    shown = capsys.readouterr()
    assert re.search(said, shown.err)
    assert (shown.out, shown.err.count("\n")) == ("", 1)


@pytest.mark.parametrize(("content", "said"), [(b"[training\n", "line 1"), (b"a = 1\n# caf\xe9", "line 2: not UTF-8")])
def test_a_broken_file_is_named_with_its_line(tmp_path, content, said):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"job.toml.*{said}"):
        load_config(tmp_path / "job.toml")


def test_a_boolean_is_no_number(tmp_path):
    with pytest.raises(ConfigError, match="should be a number"):
        from_text(tmp_path, "training.steps = true")


@pytest.mark.parametrize("name", sorted(path.stem for path in presets_folder().glob("llama*.toml")))
def test_every_large_preset_is_valid_and_tuned(name):
    config = load_config(name)
    check_job(config, PRESET_RANKS.get(name, 8))
    assert config.compile.covers("model") and config.training.loss_chunks > 1
    assert config.optimizer.implementation == "fused" and config.model.vocab_size is None


def test_config_prints_only_json_and_does_not_import_torch():
    code = "import sys; from titan.cli.main import main; main(['config', '--config=llama_8b', '--json']); assert 'torch' not in sys.modules"
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["training"]["seq_len"] == 8192


def test_the_config_reference_is_up_to_date_and_has_every_key():
    done = run_python(ROOT / "scripts/update_config_reference.py", "--check")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs/config.md").read_text()) == list(DEFAULTS)


@pytest.mark.parametrize(
    "text",
    [".".join(["a"] * 33) + " = 1", ".".join(["a"] * 3000) + " = 1", f"[{'.'.join(['a'] * 900)}]", "a = " + "[" * 300 + "]" * 300],
    ids=["33 parts", "3000 parts", "table", "list"],
)  # fmt: skip
def test_a_file_nested_past_the_limit_is_refused(tmp_path, text):
    with pytest.raises(ConfigError, match=r"job\.toml is nested past the limit of 32 levels"):
        from_text(tmp_path, text)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with pytest.raises(ConfigError, match="past the limit of 4 MiB"):
        from_text(tmp_path, "#" * (4 * 2**20 + 1))


def test_every_problem_of_a_job_is_named_at_once(tmp_path):
    text = "training.stesp = 1\ndora.width = 8\nfault_tolerance.enable = true\ntraining.seq_len = 0"
    with pytest.raises(ConfigError) as caught:
        from_text(tmp_path, text, "--optimizer.beta3=0.9", "--optimizer.early_step_in_backward")
    said = ("training.stesp (did you mean training.steps?), dora.width in ", "fault_tolerance.enable=True")
    said += ("training.seq_len=0 should be", "key optimizer.beta3", "optimizer.early_step_in_backward=True")
    assert [part for part in said if part not in str(caught.value)] == []


@pytest.mark.parametrize(
    "key",
    [
        "optimizer.beta3", "model.eps", "model.norm_epsilon_type", "optimizer.warmup_steps", "validation.global_batch_size",
        "parallelism.enable_loss_parallel", "parallelism.sequence_parallel_degree", "lr_scheduler.min_lr", "adapter.dropout",
        "training.min_norm", "quantize.enable_float8", "optimizer.dtype", "checkpoint.steps", "model.n_k_heads",
    ],
)  # fmt: skip
def test_no_hint_names_a_key_of_another_meaning(key):
    with pytest.raises(ConfigError, match=f"unknown key {key}; `titan config` lists"):
        load_config(None, {key: 1})


@given(st.sampled_from(sorted(DEFAULTS)), st.integers(0, 99))
def test_a_hint_for_a_dropped_letter_is_the_key_itself(key, place):
    places = [place for place, letter in enumerate(key) if letter.isalpha()]
    place = places[place % len(places)]
    with pytest.raises(ConfigError, match=f"did you mean (\\S+ or )?{key}( or \\S+)?\\?"):  # add_os is as near to two
        load_config(None, {key[:place] + key[place + 1 :]: 1})


@pytest.mark.parametrize(
    ("words", "on", "need"),
    [
        ("--checkpoint.enable false --checkpoint.interval 7", "--checkpoint.enable true", "checkpoint.enable"),
        ("--float8.recipe_name rowwise", "--model.converters float8", "model.converters=float8"),
        ("--validation.freq 3", "--validation.enable", "validation.enable"),
        ("--model.window_pattern SF", "--model.sliding_window 16", "model.sliding_window"),
        ("--activation_checkpoint.memory_budget 0.1", "--activation_checkpoint.mode memory_budget --compile.enable", "activation_checkpoint.mode=memory_budget"),
        ("--world-size 2 --parallelism.fsdp_keep_gradients false", "--parallelism.fsdp_reshard_after_forward never", "parallelism.fsdp_reshard_after_forward=never and training.mixed_precision_reduce=float32"),
        ("--config llama_8b --world-size 8 --parallelism.fsdp_keep_gradients true --training.mixed_precision_reduce bfloat16", "--training.mixed_precision_reduce float32", "parallelism.fsdp_reshard_after_forward=never and training.mixed_precision_reduce=float32"),
    ],
)  # fmt: skip
def test_an_override_for_a_feature_that_is_off_gets_a_notice(words, on, need, capsys):
    assert main(["config", *words.split()]) == 0
    assert f"no effect without {need}" in capsys.readouterr().err
    assert main(["config", *words.split(), *on.split()]) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("skipped", "notices"), [(1, 0), (2, 1), (99, 1)])
def test_skipping_every_layer_in_activation_checkpointing_gets_a_warning(skipped, notices, capsys):
    words = ["--model.n_layers=2", "--activation_checkpoint.mode=full"]
    assert main(["config", *words, f"--activation_checkpoint.skip_last_layers={skipped}"]) == 0
    assert capsys.readouterr().err.count("covers all 2 layers, so activation checkpointing is off") == notices


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--training.attention_backend flex", "this job has none of them"),
        ("--training.attention_backend varlen --model.document_masking --job.device cpu", "needs a GPU"),
        ("--training.attention_backend cudnn --job.device cpu", "needs a GPU"),
    ],
)
def test_an_attention_kernel_that_the_job_cannot_run_is_refused_without_torch(words, cause, capsys):
    assert main(["config", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_the_printed_config_is_utf_8_in_any_locale(tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text('[job]\ndescription = "Größe"\n', encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = run_python("-m", "titan", "config", "--config", tmp_path / "job.toml")
    assert tomllib.loads(done.stdout)["job"]["description"] == "Größe"
