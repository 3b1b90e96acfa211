import json
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import ROOT, run_python
from titan.cli.config import as_toml
from titan.cli.main import main
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError
from titan.spec.load import DEFAULTS, flatten, load_config, parse_overrides, presets_folder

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


def test_the_keys_of_april_2024_set_todays(tmp_path, caplog):
    config = from_text(
        tmp_path,
        """
        job.use_for_integration_test = true
        model = {name = "llama", flavor = "13B", norm_type = "fused_rmsnorm"}
        metrics.enable_color_printing = false
        checkpoint = {enable_checkpoint = true, model_weights_only = true, interval_type = "steps"}
        [training]
        batch_size = 3
        warmup_steps = 11
        data_parallel_degree = 4
        tensor_parallel_degree = 2
        enable_loss_parallel = false
        compile = true
        fp8_linear = "dynamic"
        dataset = "c4_mini"
        """,
        "--training.batch_size=5",
    )
    changed = {key: value for key, value in flatten(config.model_dump()).items() if value != DEFAULTS[key]}
    assert changed == {
        "model.name": "llama2",
        "model.flavor": "13B",
        "model.converters": ("float8",),
        "metrics.disable_color_printing": True,
        "checkpoint.enable": True,
        "checkpoint.last_save_model_only": True,
        "training.local_batch_size": 5,
        "lr_scheduler.warmup_steps": 11,
        "parallelism.data_parallel_shard_degree": 4,
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.disable_loss_parallel": True,
        "compile.enable": True,
    }
    assert "builtin" in caplog.text


def test_a_feature_that_we_lack_is_accepted_when_off(tmp_path):
    text = 'parallelism.expert_parallel_degree = 1\ntraining.fp8_linear = ""\nfault_tolerance.enable = false'
    assert from_text(tmp_path, text) == JobConfig()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--training.stpes 3", "unknown key training.stpes; did you mean training.steps"),
        ("--optimizer.seq_len 3", "did you mean training.seq_len"),
        ("--training.steps many", "training.steps='many' should be a valid integer"),
        ("--training.steps 0", "greater than or equal to 1"),
        ("--training.steps", "needs a value"),
        ("--optimizer.lr nan", "finite"),
        ("--training.global_batch_size 0", "-1 or at least 1"),
        ("--compile.enable perhaps", "valid boolean"),
        ("training.steps=3", "write an override as"),
        ("--activation_checkpoint.mode some", "'none', 'selective', 'full' or 'memory_budget'"),
        ("--activation_checkpoint.selective_ac_option 0", 'should be "op", "pointwise", or n'),
        ("--activation_checkpoint.mode memory_budget", "needs compile.enable=true"),
        ("--parallelism.expert_parallel_degree 2", "does not support parallelism.expert_parallel_degree"),
        ("--model.norm_type layernorm", "set it to 'rmsnorm'"),
        ("--training.batch_size 2 --training.local_batch_size 4", "are one setting"),
        ("--model.flavor 9B", r"use one of \['debugmodel', '1B'"),
        ("--model.n_kv_heads 3", r"use one of \[1, 2, 4, 8\]"),
        ("--model.n_kv_heads 2 --parallelism.tensor_parallel_degree 4", r"degree=4 cannot split 2 KV heads; use one of \[1, 2\]"),
        ("--training.seq_len 33 --parallelism.tensor_parallel_degree 2", "seq_len=33 .*degree=2.*multiple of 2"),
        ("--parallelism.tensor_parallel_degree 2 --world-size 3", "multiple of 2 ranks, but the job has 3"),
        ("--training.global_batch_size 12 --world-size 2", "use a multiple of 8"),
        ("--parallelism.context_parallel_degree 3", r"cannot split the 8 attention heads"),
        ("--parallelism.pipeline_parallel_degree 8 --training.local_batch_size 8", "more than model.n_layers=6"),
        ("--parallelism.pipeline_parallel_degree 2 --training.local_batch_size 1", "cannot run 1 micro-batches"),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_microbatch_size 3", "does not divide"),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule DualPipeV", "is not one of"),
        (
            "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule InterleavedZeroBubble --compile.enable",
            "two halves",
        ),
        ("--parallelism.fsdp_reduce_scatter_buffers=2", "this job has one shard"),
        ("--parallelism.enable_async_tensor_parallel", "needs parallelism.tensor_parallel_degree above 1"),
        ("--metrics.warmup_steps 5 --training.steps 5", "leaves none"),
        ("--model.converters mx", "should be 'float8'"),
        (
            "--model.converters float8 --quantize.linear.float8.recipe_name rowwise --quantize.linear.float8.enable_fsdp_float8_all_gather",
            "needs one scale a weight",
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


def test_the_docs_name_every_key():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [key for key in DEFAULTS if not re.search(rf"`(\S+\.)?{key.rpartition('.')[2]}\b", docs)] == []
