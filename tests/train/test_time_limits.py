"""Which of the watchdog's limits holds when, and what counts as progress. `test_watchdog.py` has the real hangs."""

import json

import numpy as np
import pytest

from tests.checkpoint.jobs import token_file, train, word_tokenizer
from tests.tiny import tiny_config
from titan.checkpoint.manifest import checksum_of
from titan.data import file_hashes
from titan.data.encoding import parallel
from titan.data.encoding.text import encode_text
from titan.data.loader import TrainLoader
from titan.data.open_split import open_corpus
from titan.data.records.hub import HubDataset
from titan.data.records.record_file import Passage
from titan.data.tokenizers.load import load_tokenizer
from titan.runtime.progress import pieces_done
from titan.runtime.watchdog import Watchdog
from titan.train.trainer import Trainer


@pytest.fixture
def hub_folder(tmp_path, local_only):
    """A data set laid out as on the hub, which is streamed."""
    (folder := tmp_path / "texts").mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": f"w{n % 99 + 2} w2"}) + "\n" for n in range(1000)))
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("streams", "init_s", "for_data"), [(True, 1800, 1800), (True, 100, 300), (False, 1800, 300)], ids=str
)
def test_a_wait_for_a_stream_has_the_longer_limit(tmp_path, monkeypatch, hub_folder, streams, init_s, for_data):
    limits, seen = [], {}

    def watch(owner, name, note):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (note(*args), method(*args))[1])

    watch(Watchdog, "allow", lambda _watchdog, seconds, _setting: limits.append(seconds))
    watch(TrainLoader, "__next__", lambda *_: seen.update(data=limits[-1]))
    watch(Trainer, "train_step", lambda *_: seen.update(step=limits[-1]))
    stream = {"training.dataset": hub_folder, "model.tokenizer_path": word_tokenizer(tmp_path / "words")}
    job = {"training.steps": 2, "checkpoint.enable": False, "comm.init_timeout_seconds": init_s}
    train(tmp_path, job, stream if streams else {})
    assert seen == {"data": for_data, "step": 300}


def test_tokenizing_reports_progress_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "BATCH_CHARACTERS", 5)
    counts = []

    def passages():
        for _ in range(4):
            counts.append(pieces_done())
            yield Passage("w2 w3")

    assert len(list(encode_text(passages(), load_tokenizer(word_tokenizer(tmp_path / "words"))))) == 4
    assert all(np.diff(counts) > 0)


def test_hashing_and_surveying_files_report_progress(tmp_path):
    path = tmp_path / "tokens.npy"
    config = tiny_config({"training.dataset": "builtin", "training.dataset_path": token_file(path, 999)})
    for work in (file_hashes.content_hash, checksum_of, lambda _: open_corpus(config, 256, "train")):
        before = pieces_done()
        work(path)
        assert pieces_done() > before


def test_skipping_to_a_place_in_a_stream_reports_progress(hub_folder):
    dataset = HubDataset(hub_folder, "train", None)
    before = pieces_done()
    next(dataset.shard_texts(0, skip=900))
    assert pieces_done() - before >= 3
