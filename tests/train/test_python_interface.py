"""The names of docs/python.md, as a program calls them."""

import pytest
import torch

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
        (["train", "--steps", "2"], 2, "did you mean training.steps"),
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


def test_overrides_must_be_a_mapping():
    with pytest.raises(ConfigError, match="no mapping"):
        load_config("debug_model", ["--training.steps", "3"])
