"""A job that says nothing about checkpoints keeps the weights that someone may want."""

import json
import os
import signal
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.jobs import one_rank, saved_tensors, token_file, train, train_config_in
from tests.ranks import run_ranks
from tests.tiny import TINY, flags, last_record, tiny_config
from titan.checkpoint.store import find_checkpoint
from titan.cli.main import main
from titan.data.sampler.stream import Stream
from titan.spec.errors import InputError
from titan.spec.load import load_config
from titan.train.trainer import Trainer

JOB = TINY | {"model.dim": 32, "model.ffn_dim": 48, "metrics.peak_tflops": 1, "training.steps": 3}


@pytest.fixture
def own(tmp_path):
    return {"job.dump_folder": tmp_path / "out", "training.dataset_path": token_file(tmp_path / "a.npy", 2000)}


def run(*settings, code=0, command="train"):
    merged = {key: value for each in (JOB, *settings) for key, value in each.items()}
    assert main([command, *flags(merged)]) == code
    return merged["job.dump_folder"]


def exported_head(folder, out):
    assert main(["export", str(folder), str(out)]) == 0
    return load_file(out / "model.safetensors")["lm_head.weight"]


def test_the_export_has_the_last_weights_of_the_latest_launch(own, tmp_path):
    reference = run(own, {"job.dump_folder": tmp_path / "saving", "checkpoint.enable": True})
    first = exported_head(folder := run(own), tmp_path / "first")
    assert torch.equal(first, saved_tensors(reference, 3)["model.output.weight"])
    run(own, {"optimizer.lr": 0.1})
    assert [row["step"] for row in last_record(folder)["windows"]] == [1, 2, 3]
    assert not torch.equal(exported_head(folder, tmp_path / "second"), first)
    earlier, _ = sorted(folder.glob("weights/*"))
    assert torch.equal(exported_head(earlier, tmp_path / "again"), first)


def test_the_later_of_last_weights_and_checkpoints_in_one_dump_folder_is_found(own):
    folder = run(own, {"checkpoint.enable": True, "training.steps": 5})
    run(own)
    assert find_checkpoint(folder).manifest.step == 3
    run(own, {"checkpoint.enable": True, "training.steps": 6})
    assert last_record(folder)["applied"]["first_step"] == 6 == find_checkpoint(folder).manifest.step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_last_weights_are_saved_after_a_signal_and_validate_finds_them(own, monkeypatch, tmp_path, number):
    update = Trainer.update

    def signalling(self):
        if self.step == 1:
            os.kill(os.getpid(), number)
        return update(self)

    monkeypatch.setattr(Trainer, "update", signalling)
    before = signal.signal(number, lambda *_: pytest.fail("the job set no handler"))
    try:
        folder = run(own, code=128 + number)
    finally:
        signal.signal(number, before)
    run(own, {"validation.dataset_path": token_file(tmp_path / "b.npy", 200, seed=1)}, command="validate")
    assert last_record(folder)["applied"]["step"] == 2


def test_the_last_weights_are_saved_after_a_broken_pipe(own, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        folder = run(own, {"training.steps": 9}, code=1)
    assert find_checkpoint(folder).manifest.step == 2
    assert last_record(folder)["error"].startswith("cannot write standard output: Broken pipe")


def broken_stream(world, folder):
    settings = {"training.dataset": str(folder / "data"), "job.dump_folder": str(folder), "training.steps": 500}
    with (
        mock.patch("titan.data.open_source.Stream", partial(Stream, block_tokens=256)),
        pytest.raises(InputError, match="is null"),
    ):
        train_config_in(world, tiny_config(JOB, settings))


@pytest.mark.usefixtures("local_only")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.thorough])])
def test_the_last_weights_are_saved_when_a_stream_has_a_bad_record(tmp_path, ranks):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text('{"text": "one more short story"}\n' * 100 + '{"text": null}\n')
    if ranks > 1:
        run_ranks(broken_stream, ranks, tmp_path)
    else:
        with one_rank() as world:
            broken_stream(world, tmp_path)
    assert 1 < find_checkpoint(tmp_path).manifest.step < 500


def test_initial_weights_on_synthetic_data_are_kept_too(own, tmp_path):
    start = {"checkpoint.initial_load_path": run(own), "job.dump_folder": tmp_path / "next", "training.steps": 1}
    assert find_checkpoint(run(start)).manifest.step == 1


@pytest.mark.parametrize("settings", [{"checkpoint.enable": False}, {"training.dataset_path": ""}])
def test_no_weights_are_saved_with_checkpoints_off_or_in_a_plain_benchmark(own, settings):
    assert [path.name for path in run(own, settings).iterdir()] == ["runs"]


def test_a_job_from_a_printed_config_still_saves_its_last_weights(own, tmp_path, capsys):
    run(own, command="config")
    (tmp_path / "job.toml").write_text(capsys.readouterr().out)
    assert load_config(tmp_path / "job.toml").keeps_last_weights


@pytest.mark.parametrize("override", ["interval=2", "interval=500", "load_step=3", "folder=saves", "keep_latest_k=1"])
def test_an_override_that_needs_checkpoints_is_refused_but_a_job_file_may_hold_it(tmp_path, capsys, override):
    key, value = override.split("=")
    assert main(["train", f"--job.dump_folder={tmp_path}", f"--checkpoint.{override}"]) == 2
    assert f"checkpoint.{key} needs checkpoint.enable=true" in capsys.readouterr().err
    (tmp_path / "job.toml").write_text(f"checkpoint.{key} = {value if value.isdigit() else json.dumps(value)}")
    assert main(["config", f"--config={tmp_path / 'job.toml'}"]) == 0


def test_a_job_goes_on_to_its_save_when_the_wandb_service_dies(tmp_path, monkeypatch):
    class Dying:
        def log(self, _values, step):
            if step > 1:
                raise BrokenPipeError(32, "Broken pipe")

        def finish(self):
            raise RuntimeError("the service is gone")

    monkeypatch.setitem(sys.modules, "wandb", type("wandb", (), {"init": lambda **_: Dying()}))
    record = train(tmp_path, {"metrics.enable_wandb": True, "training.steps": 3})
    assert "Broken pipe" in record["summary"]["lost_outputs"]["Weights & Biases"]
    assert find_checkpoint(tmp_path).manifest.step == 3
