"""The public Python interface, called the way a user's program calls it."""

import gc
import os
import shutil
import signal
import sys

import psutil
import pytest
import torch
from torch._functorch import config

from tests.tiny import TINY, flags
from titan.cli.main import main
from titan.spec.errors import ConfigError
from titan.spec.load import load_config
from titan.spec.record import read_record


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["--help"], 0, "commands:"),
        (["trian"], 2, "invalid choice"),
        (["train", "--nproc", 0], 2, "at least 1"),
        (["config", "--nproc", "2"], 2, "no option --nproc; it takes --config, --world-size"),
        (["train", "--steps", "2"], 2, "did you mean training.steps or validation.steps?"),
    ],
)
def test_main_returns_the_exit_code(words, code, text, capsys):
    assert main(words) == code
    assert text in "".join(capsys.readouterr())


def test_a_job_file_is_not_taken_for_a_sweep(tmp_path, capsys):
    (tmp_path / "job.toml").write_text("[model]\ndim = 64\n")
    assert main(["bench", tmp_path / "job.toml", "--dry-run"]) == 2
    assert "a job's section [model]" in capsys.readouterr().err


def test_a_run_inherits_nothing_from_the_one_before(tmp_path, capsys):
    words = ["train", *flags(TINY | {"job.dump_folder": tmp_path})]
    assert main([*words, "--debug.deterministic", "--profiling.enable_profiling"]) == 0
    assert "profile_freq=10 falls on none of steps 1 to 5" in capsys.readouterr().err
    assert main([*words, "--job.cpu_allocator=system"]) == 0
    assert not torch.are_deterministic_algorithms_enabled()
    records = [read_record(str(path)) for path in sorted(tmp_path.glob("runs/*/run.json"))]
    assert [record.applied["cpu_allocator"] for record in records] == ["heap", "system"]


def state_of_the_process():
    return {
        "variables": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "collects": gc.isenabled(),
        "hook": sys.excepthook,
        "random": torch.get_rng_state().tolist(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "budget": config.activation_memory_budget,
        "children": psutil.Process().children(),
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_leaves_the_calling_process_as_it_was(tmp_path, monkeypatch, ranks):
    for name in ("OMP_NUM_THREADS", "TORCH_FR_BUFFER_SIZE", "KINETO_LOG_LEVEL", "CUBLAS_WORKSPACE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "executable", shutil.which("true"))  # workers need not train, only be launched
    words = ["train", f"--nproc={ranks}", "--debug.deterministic", *flags(TINY | {"job.dump_folder": tmp_path})]
    gc.disable()
    try:
        with config.patch(activation_memory_budget=0.25):
            before = state_of_the_process()
            assert main(words) == 0
            assert state_of_the_process() == before
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.gpu
def test_a_second_run_records_its_own_peak_memory(tmp_path, device):
    small = TINY | {"job.dump_folder": tmp_path, "job.device": device, "training.steps": 1, "metrics.peak_tflops": 1}
    for overrides in ({}, {"model.dim": 512, "model.ffn_dim": 4096}, {}):  # 15M parameters, or 220 MiB with their state
        assert main(["train", *flags(small | overrides)]) == 0
    first, large, again = (
        read_record(path).summary["peak_memory_bytes"] for path in sorted(tmp_path.glob("runs/*/run.json"))
    )
    assert large - first > 150 * 2**20
    assert again == pytest.approx(first, abs=50 * 2**20)


def test_overrides_must_be_a_mapping():
    with pytest.raises(ConfigError, match="not a mapping"):
        load_config("debug_model", ["--training.steps", "3"])
