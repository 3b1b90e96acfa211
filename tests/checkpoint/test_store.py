"""The files of a checkpoint, and the folder that holds several."""

import dataclasses
import itertools
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.jobs import assert_identical, curve, flip_bit, one_rank, refusal, train
from tests.tiny import last_record
from titan.checkpoint.manifest import MANIFEST_NAME, Checkpoint, Damaged, checksum_of, open_checkpoint
from titan.checkpoint.retention import Retention
from titan.checkpoint.store import Store, find_checkpoint
from titan.checkpoint.tensors import DTYPES, Piece, TensorReader, write_pieces
from titan.cli.main import main
from titan.spec.errors import InputError
from titan.spec.record import JOB_ID_VARIABLE

# Written once in format 1 by FIXTURE_JOB, and never again: it stands for the checkpoints that users have.
FIXTURE = Path(__file__).parent / "fixtures/format_1"
FIXTURE_JOB = {
    "model.dim": 8,
    "model.n_layers": 1,
    "model.n_heads": 2,
    "model.n_kv_heads": 1,
    "model.ffn_dim": 8,
    "model.vocab_size": 16,
    "model.tie_embeddings": True,
    "training.dataset_path": str(FIXTURE / "tokens.npy"),
    "training.seq_len": 8,
    "training.steps": 6,
}


def put(store, step, **changes):
    folder = shutil.copytree(FIXTURE / "step-3", store.path(step))
    open_checkpoint(folder).manifest.model_copy(update={"step": step, **changes}).write(folder)
    return folder


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    shutil.copytree(FIXTURE / "step-3", tmp_path / "checkpoint/step-3")
    expected = {int(step): loss for step, loss in json.loads((FIXTURE / "losses.json").read_text()).items()}
    assert curve(train(tmp_path, FIXTURE_JOB)) == pytest.approx(expected, abs=1e-5, rel=0)


@settings(max_examples=150)
@given(
    name=st.sampled_from(sorted(path.name for path in (FIXTURE / "step-3").iterdir())),
    harm=st.sampled_from(["flip", "cut", "remove"]),
    place=st.integers(0, 10**6),
)
def test_any_damage_to_any_file_is_found_and_named(name, harm, place):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURE / "step-3", Path(scratch, "step-3")))
        path = folder / name
        if harm == "flip":
            flip_bit(path, place)
        elif harm == "cut":
            path.write_bytes(path.read_bytes()[: place % (path.stat().st_size - 1)])
        else:
            path.unlink()
        try:
            found = find_checkpoint(folder)
        except InputError as error:
            assert f"{folder} is damaged ({name}" in str(error) or "has format" in str(error)
        else:  # JSON can spell one value in several ways, such as 1e-05 and 1E-05
            assert name == MANIFEST_NAME and found.manifest == open_checkpoint(FIXTURE / "step-3").manifest


def test_the_newest_is_the_highest_whole_step(tmp_path, caplog):
    store = Store(tmp_path)
    assert store.newest() is None
    for step in (9, 10, 20, 30):
        put(store, step)
    (store.path(20) / MANIFEST_NAME).unlink()
    store.path(30).rename(store.hidden(30))
    assert store.newest().manifest.step == 10
    assert "step-20 is damaged (checkpoint.json is missing); using step-10" in caplog.text


def test_retention_counts_and_deletes_only_whole_checkpoints(tmp_path):
    store = Store(tmp_path)
    for step in (9, 10, 100, 200, 300):
        put(store, step)
    put(store, 5, resumable=False)
    (store.path(200) / MANIFEST_NAME).unlink()
    (store.path(300) / "tensors.json").write_text("{")
    shutil.copytree(store.path(10), tmp_path / "step-10-best")
    shutil.copytree(store.path(10), tmp_path / "step-007")
    (tmp_path / "notes.txt").write_text("mine")
    before = set(tmp_path.iterdir())
    run = open_checkpoint(store.path(9)).manifest
    Retention(store).prune(0, run, 300)
    assert set(tmp_path.iterdir()) == before
    Retention(store).prune(2, run, 300)
    assert set(tmp_path.iterdir()) == before - {store.path(9)}


def test_a_second_job_is_kept_out_and_an_interrupted_save_is_cleared(tmp_path):
    store = Store(tmp_path / "checkpoint")
    with store.claim():
        put(store, 3).rename(store.hidden(3))
        assert "another job is saving" in refusal(tmp_path)
        assert store.hidden(3).exists()
    assert list(curve(train(tmp_path, {"training.steps": 1}))) == [1]
    assert not store.hidden(3).exists()


def test_a_restart_takes_the_lock_from_its_own_jobs_frozen_launch_and_from_no_other(tmp_path, monkeypatch):
    store = Store(tmp_path / "checkpoint")
    monkeypatch.setenv(JOB_ID_VARIABLE, "ours")
    with store.claim(), store.claim():
        monkeypatch.setenv(JOB_ID_VARIABLE, "theirs")
        assert "another job is saving" in refusal(tmp_path)


def test_format_2_still_resumes_past_its_rollback_and_in_its_phase(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("format_2"), tmp_path / "run"))
    assert main(["train", "--config=job.toml"]) == 0
    capsys.readouterr()
    assert main(["status", ".", "--json"]) == 0  # the earlier launch has only its progress file, of format 1
    status = json.loads(capsys.readouterr().out)
    assert [launch["kept_steps"] for launch in status["launches"]] == [24, 4] and len(status["left_out"]) == 1
    losses = [window["loss"] for window in last_record(".")["windows"]]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text()), abs=1e-5)


def test_a_checkpoint_is_found_from_any_folder_above_it(tmp_path):
    newest = [put(Store(tmp_path / "saves"), step) for step in (3, 12)][-1]
    assert [find_checkpoint(path).folder for path in (tmp_path, tmp_path / "saves", newest)] == [newest] * 3
    put(Store(tmp_path / "others"), 1)
    with pytest.raises(InputError, match=r"several folders of checkpoints \(others, saves\)"):
        find_checkpoint(tmp_path)


def test_a_manifest_cannot_point_outside_its_folder(tmp_path):
    folder = put(Store(tmp_path), 3, files={"../elsewhere": checksum_of(FIXTURE / "tokens.npy")})
    with pytest.raises(Damaged, match="outside the checkpoint"):
        open_checkpoint(folder)


@dataclasses.dataclass
class Toucher:
    path: Path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_pickle(tmp_path, monkeypatch):
    folder = put(Store(tmp_path / "checkpoint"), 3)
    (folder / ".metadata").write_bytes(pickle.dumps(Toucher(tmp_path / "touched")))
    manifest = open_checkpoint(folder).manifest
    manifest.files[".metadata"] = checksum_of(folder / ".metadata")
    manifest.write(folder)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load unpickles"))
    assert list(curve(train(tmp_path, FIXTURE_JOB))) == [4, 5, 6]
    assert not (tmp_path / "touched").exists()


def test_any_slice_of_a_saved_tensor_reads_back():
    manifest = open_checkpoint(FIXTURE / "step-3").manifest
    numbers = itertools.count()

    @settings(max_examples=25)
    @given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from(list(DTYPES.values())), st.data())
    def check(shape, dtype, data):
        # Reversed strides, which the writer has to lay out anew.
        whole = torch.arange(torch.Size(shape).numel()).to(dtype).view(shape[::-1]).permute(*range(len(shape))[::-1])
        folder = Path(scratch, str(next(numbers)))
        files = write_pieces({"x": Piece.of(whole)}, folder, torch.distributed.group.WORLD)
        assert files == {path.name: checksum_of(path) for path in folder.iterdir()}
        box = [slice(*sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n))))) for n in shape]
        target = Piece(torch.empty_like(whole[*box]), tuple(span.start for span in box), tuple(shape))
        TensorReader(Checkpoint(folder, manifest.model_copy(update={"files": files}))).fill("x", target)
        assert_identical(target.values, whole[*box])

    with one_rank(), tempfile.TemporaryDirectory() as scratch:
        check()
