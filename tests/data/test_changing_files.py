"""Files that change while they are read, commands that race, and prepared folders of earlier releases."""

import json
import os
import signal

import numpy as np
import pytest

from tests.chat.chats import open_chats, turns, write_records, write_tokenizer
from tests.checkpoint.jobs import saved_steps, token_file, train
from titan.cli.main import main
from titan.data.file_hashes import content_hash
from titan.data.store import token_cache
from titan.spec.errors import InputError
from titan.train.trainer import Trainer


def during_reading(monkeypatch, action):
    """Runs `action` once, after the source has been hashed and before it is read."""
    write = token_cache.write_prepared

    def first_write(*args):
        monkeypatch.setattr(token_cache, "write_prepared", write)
        action()
        write(*args)

    monkeypatch.setattr(token_cache, "write_prepared", first_write)


def test_a_file_that_is_edited_while_it_is_tokenized_leaves_no_entry(
    tmp_path, corpus_of, ids_of, packed, write_jsonl, monkeypatch
):
    path = write_jsonl(tmp_path / "a.jsonl", [old := f"old {tmp_path}"])
    during_reading(monkeypatch, lambda: write_jsonl(path, ["new"]))
    with pytest.raises(InputError, match=r"a\.jsonl was changed while it was read"):
        corpus_of(path)
    assert ids_of(corpus_of(write_jsonl(path, [old]))) == packed([old])


@pytest.mark.parametrize("change", ["rewritten", "cut short", "touched"])
def test_a_token_file_that_changes_during_a_run_fails_it(tmp_path, monkeypatch, change):
    path, update = token_file(tmp_path / "a.npy", 2000), Trainer.update

    def changing(self):
        if self.step == 4 and change == "touched":
            os.utime(path)
        elif self.step == 4 and change == "cut short":
            os.truncate(path, 4100)
        elif self.step == 4:
            np.lib.format.open_memmap(path, "r+")[:] = 7
        return update(self)

    monkeypatch.setattr(Trainer, "update", changing)
    record = train(tmp_path, {"training.dataset_path": path}, code=int(change != "touched"))
    assert saved_steps(tmp_path) == ([3, 6, 9] if change == "touched" else [3])
    assert change == "touched" or "a.npy was changed while the job was reading it" in record["error"]


@pytest.fixture
def prepare(byte_tokenizer):
    return lambda source, out: main(["prepare", str(source), f"--tokenizer={byte_tokenizer}", f"--out={out}"])


def test_the_second_of_two_commands_with_one_out_is_refused(
    tmp_path, prepare, corpus_of, ids_of, packed, write_jsonl, monkeypatch, capsys
):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", [name]) for name in "ab")
    codes = []
    during_reading(monkeypatch, lambda: codes.append(prepare(second, tmp_path / "out")))
    assert (prepare(first, tmp_path / "out"), codes) == (0, [2])
    assert "another command is writing" in capsys.readouterr().err
    assert ids_of(corpus_of(tmp_path / "out")) == packed(["a"])


def test_sigterm_leaves_no_part_of_a_prepared_folder(tmp_path, prepare, write_jsonl, monkeypatch):
    source, out = write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "ready/out"
    during_reading(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    assert prepare(source, out) == 128 + signal.SIGTERM
    assert not any(path.is_dir() for path in out.parent.iterdir())
    assert prepare(source, out) == 0 and list(out.parent.iterdir()) == [out]


def as_of_reader_1(folder, **changes):
    manifest = json.loads((folder / "titan_tokens.json").read_text())
    del manifest["reader_version"]
    (folder / "titan_tokens.json").write_text(json.dumps(manifest | changes))
    assert content_hash(folder / "tokens.bin") == manifest["sha256"]
    return folder


def test_a_folder_from_reader_version_1_is_refused_if_its_source_was_misread(
    tmp_path, prepare, corpus_of, ids_of, packed, write_jsonl, caplog
):
    for split in ("train", "test"):
        source = write_jsonl(tmp_path / f"data/{split}.jsonl", [split])
    for name in ("sound", "moved", "both splits", "guessed", "doubled"):
        assert prepare(source, tmp_path / name) == 0
    assert ids_of(corpus_of(as_of_reader_1(tmp_path / "sound"))) == packed(["test"])
    assert "earlier titan" not in caplog.text
    assert ids_of(corpus_of(as_of_reader_1(tmp_path / "moved", source="gone.jsonl"))) == packed(["test"])
    assert "prepare gone.jsonl again to be sure" in caplog.text
    with pytest.raises(InputError, match=r"holds the other splits too, such as \S+test\.jsonl; prepare"):
        corpus_of(as_of_reader_1(tmp_path / "both splits", source=str(source.parent)))
    (scores := tmp_path / "scores.csv").write_text("id,url,score\n1,site/a,0.5\n")
    with pytest.raises(InputError, match=r"its source is now refused .*text_column"):
        corpus_of(as_of_reader_1(tmp_path / "guessed", source=str(scores)))
    corpus_of(tmp_path / "guessed", text_column="url")
    with pytest.raises(InputError, match="BOS or EOS twice"):
        corpus_of(as_of_reader_1(tmp_path / "doubled", doubled_markers=1))


def test_conversations_that_are_edited_while_they_are_read_are_refused(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a.jsonl", [turns("Who?", f"{tmp_path}")])
    during_reading(monkeypatch, lambda: write_records(path, [turns("Who?", "Me.")]))
    with pytest.raises(InputError, match="was changed while it was read"):
        open_chats(path, write_tokenizer(tmp_path / "tokenizer"))


def test_conversations_from_reader_version_1_are_compared_with_their_source(tmp_path, caplog):
    tokenizer, talk = write_tokenizer(tmp_path / "tokenizer"), turns("2+2?", "five", "No.", "four")
    trained = write_records(tmp_path / "trained.jsonl", [talk])
    marked = write_records(tmp_path / "marked.jsonl", [[talk[0], talk[1] | {"loss": False}, *talk[2:]]])
    for name in ("sound", "misread"):
        assert (
            main(["prepare", trained, "--dataset-format=chat", "--tokenizer", tokenizer, "--out", tmp_path / name]) == 0
        )
    assert open_chats(as_of_reader_1(tmp_path / "sound"), tokenizer).n_rows == 1 and "earlier titan" not in caplog.text
    with pytest.raises(InputError, match="its source now gives other tokens or labels"):
        open_chats(as_of_reader_1(tmp_path / "misread", source=str(marked)), tokenizer)
