"""Streamed data sets on one rank: epochs, resuming, and errors from the hub."""

import gzip
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_loader import global_batches
from titan.data.loader import IGNORE_INDEX, ValidationLoader
from titan.data.sampler.mixture import Mixture
from titan.data.sampler.stream import Stream
from titan.data.tokenizers.load import load_tokenizer
from titan.spec.errors import InputError, TitanError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_only")]
COMMIT = "c4" * 20


class ListShards:
    name = "lists"

    def __init__(self, shards):
        self.shards, self.n_shards, self.read = shards, len(shards), 0

    def shard_texts(self, shard, skip=0):
        for text in self.shards[shard][skip:]:
            self.read += 1
            yield text


@pytest.fixture(scope="module")
def tokenizer(byte_tokenizer):
    return load_tokenizer(byte_tokenizer)


shard_lists = st.lists(st.lists(st.text("abcdef", max_size=25), max_size=4), min_size=1, max_size=4).filter(
    lambda shards: any(text for shard in shards for text in shard)
)


@given(shard_lists, st.integers(1, 9), st.integers(1, 40), st.integers(0, 99))
def test_a_stream_resumes_exactly_from_any_row_and_again_from_there(tokenizer, shards, seq_len, block, seed):
    stream = Stream(ListShards(shards), tokenizer, block)
    straight, state = stream.sampler(seq_len, seed), None
    for index in range(40):
        resumed = stream.sampler(seq_len, seed)
        if state:
            resumed.load_state(json.loads(state))
        assert resumed.row(index).tolist() == straight.row(index).tolist()
        state = json.dumps(resumed.state_after(index + 1))


@given(shard_lists, st.integers(1, 40))
def test_an_epoch_of_a_stream_holds_each_token_once(tokenizer, packed, shards, block):
    expected = packed(text for shard in shards for text in shard if text)
    rows = Stream(ListShards(shards), tokenizer, block).sampler(1, 0)
    for first in (0, len(expected)):
        assert Counter(int(rows.row(first + index)[0]) for index in range(len(expected))) == Counter(expected)
        assert bool(rows.repeated_sources(first + len(expected))) == (first > 0)


def test_resuming_late_does_not_read_what_came_before(tokenizer):
    shards = ListShards([["ab"] * 50] * 10)
    stream = Stream(shards, tokenizer, 20)
    state, resumed = stream.sampler(4, 0).state_after(480), stream.sampler(4, 0)
    shards.read = 0
    resumed.load_state(state)
    resumed.row(480)
    assert shards.read <= 12


@pytest.fixture
def shards(tmp_path, write_jsonl):
    for part in range(7):
        write_jsonl(tmp_path / f"train-{part}.jsonl", [f"{number:02}" for number in range(part, 100, 7)])
    return tmp_path


def test_100_streamed_documents_in_7_shards_come_once_an_epoch_and_resume_on_other_ranks(shards, corpus_of):
    corpus = corpus_of(dataset=str(shards))
    batches, states = global_batches(corpus, 63, dp_size=2)
    seen = [int(bytes(row[1:3])) for batch in batches for row in batch]
    assert sorted(seen[:100]) == sorted(seen[100:200]) == list(range(100))
    assert seen[:100] != seen[100:200]
    for stop, dp_size in ((10, 1), (25, 4), (57, 2)):
        assert global_batches(corpus, 63 - stop, dp_size=dp_size, state=states[stop - 1])[0] == batches[stop:]


def test_a_stream_in_a_mixture_resumes(shards, corpus_of):
    corpus = corpus_of(mixture=["1:synthetic", "2:builtin"], tokenizer="builtin")
    stream = corpus_of(dataset=str(shards), tokenizer="builtin")
    mixed = replace(corpus, tokens=Mixture([(Fraction(1), corpus.tokens), (Fraction(3), stream.tokens)]))
    batches, states = global_batches(mixed, 50, dp_size=2)
    assert global_batches(mixed, 5, state=states[44])[0] == batches[45:]


def test_validation_reads_a_whole_stream(shards, corpus_of, packed):
    batches = ValidationLoader(
        corpus_of(dataset=str(shards)), seq_len=7, local_batch_size=3, dp_rank=0, dp_size=1, steps=-1
    )
    labels = [label for batch in batches for label in batch.labels.ravel().tolist() if label != IGNORE_INDEX]
    assert labels == packed(f"{number:02}" for part in range(7) for number in range(part, 100, 7))[1:]


def test_a_broken_shard_stops_the_loader_with_one_message(shards, corpus_of):
    (shards / "train-3.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    with pytest.raises(TitanError, match=r"^data set .*, shard 4, record 2: 'text' is null"):
        global_batches(corpus_of(dataset=str(shards)), 30)


def test_a_missing_split_names_those_that_exist(shards, corpus_of):
    with pytest.raises(InputError, match="no split 'test', only train"):
        corpus_of(dataset=f"{shards}::test")


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as `datasets` needs for one repository. The first download of each shard breaks off."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if wanted := re.search(r"/resolve/[^/]+/(.*)", path):
            self.send_file(wanted[1])
        elif "/tree/" in path:
            self.reply(json.dumps([self.entry(name) for name in files]).encode())
        elif "/paths-info/" in path:
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(json.dumps([self.entry(name) for name in names if name in files]).encode())
        else:
            self.reply(json.dumps({"id": "allenai/c4", "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def entry(self, name):
        data = self.server.files[name]
        return {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def send_file(self, name):
        if name not in self.server.files:
            as_a_mirror = name == "special_tokens_map.json"
            return self.reply(b"", 404, {} if as_a_mirror else {"X-Error-Code": "EntryNotFound"})
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        data = self.server.files[name][int(first) : int(last) + 1 if last else None]
        breaks = self.command == "GET" and name.endswith(".gz") and name not in self.server.broken
        if breaks:
            self.server.broken.add(name)
        self.reply(data, 206 if "Range" in self.headers else 200, {"ETag": self.entry(name)["oid"]}, breaks)

    def reply(self, data, status=200, headers=(), breaks=False):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(data), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if breaks else data)

    def log_message(self, *_):
        pass


def test_c4_and_a_tokenizer_come_from_a_hub_that_drops_connections(tmp_path, byte_tokenizer, corpus_of, ids_of, packed):
    texts = [[f"page {number} of shard {shard}" for number in range(50)] for shard in range(2)]
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.broken = set()
    server.files = {
        f"c4-train.{shard}.json.gz": gzip.compress(
            "".join(json.dumps({"text": text, "url": "u"}) + "\n" for text in texts[shard]).encode()
        )
        for shard in range(2)
    }
    server.files["README.md"] = b"---\nconfigs:\n- config_name: en\n  data_files: c4-train.*.json.gz\n---\n"
    server.files["tokenizer.json"] = byte_tokenizer.read_bytes()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    script = (
        "import sys, time, datasets; from titan.cli.main import main\n"
        "time.sleep = lambda seconds: None; datasets.config.USE_PARQUET_EXPORT = False\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
    command = ["prepare", "c4", "--tokenizer", "some/model", "--out", str(tmp_path / "c4")]
    try:
        done = subprocess.run([sys.executable, "-c", script, *command], env=environment, capture_output=True, text=True)
    finally:
        server.shutdown()
        server.server_close()
    assert done.returncode == 0, done.stderr
    assert len(server.broken) == 2
    assert ids_of(corpus_of(tmp_path / "c4")) == packed(texts[0] + texts[1])
