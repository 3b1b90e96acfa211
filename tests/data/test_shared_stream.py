"""Ranks that share a stream get the same batches as one rank alone, and each does only its part of the work."""

import gzip
import hashlib
import itertools
import json
import os
import random
import threading
from fractions import Fraction
from http.server import ThreadingHTTPServer
from urllib.request import urlopen

import numpy as np
import pytest
import torch

from tests.ranks import run_ranks
from tests.tiny import tiny_config
from titan.data.corpus import Corpus
from titan.data.loader import IGNORE_INDEX, LoaderGroup, TrainLoader, ValidationLoader
from titan.data.sampler.gloo_peers import GlooPeers
from titan.data.sampler.mixture import Mixture
from titan.data.sampler.shuffle import shuffled_index
from titan.data.sampler.stream import Stream
from titan.data.sampler.synthetic import SyntheticTokens
from titan.runtime.world import join_world
from titan.spec.errors import InputError
from titan.train.build import build_trainer

pytestmark = pytest.mark.slow

RANKS, SEQ_LEN, BATCH, BLOCK, STEPS = 4, 7, 8, 100, 30
LAYOUTS = ([0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0])  # Each rank's data-parallel rank.
# What commit 1073617 gave for `mixed` in 30 steps, and its position after 11.
RELEASED_BATCHES = "e30e29f6490d24dc"
RELEASED_STATE = {
    "rows": 88,
    "seq_len": 7,
    "seed": 0,
    "bookmark": [
        {"row": 56, "epoch": 0, "shard": 3, "record": 1, "token": 36},
        [None, {"row": 0, "epoch": 0, "shard": 0, "record": 0, "token": 0}],
    ],
}


def ragged():
    """Blank records, an empty shard, and documents from shorter than a row to longer than a block."""
    draw = random.Random(0)
    sizes = [[draw.choice([0, 1, 3, 9, 20, 130]) for _ in range(count)] for count in (9, 0, 1, 14, 3)]
    return [["".join(draw.choices("abcdefgh", k=size)) or " " for size in shard] for shard in sizes]


class Counted:
    """Shards and a tokenizer in one, which counts the documents that this rank parses and tokenizes."""

    name, bos_id, eos_id = "lists", 256, 257
    adds_bos = adds_eos = True
    plain_text_markers = ("<s>", "</s>")

    def __init__(self, shards):
        self.shards, self.n_shards, self.parsed, self.tokenized, self.calls = shards, len(shards), 0, 0, 0

    def shard_texts(self, shard, skip=0):
        for text in self.shards[shard][skip:]:
            if text is None:
                raise InputError("a broken record")
            self.parsed += 1
            yield text

    def encode_batch(self, texts):
        self.tokenized, self.calls = self.tokenized + len(texts), self.calls + 1
        return [np.array(list(text.encode()), np.uint32) for text in texts]


def as_corpus(tokens):
    return Corpus(tokens, "", "", None, None, 258)


def stream_of(shards, block=BLOCK):
    return Stream(counted := Counted(shards), counted, block)


def mixed():
    parts = [(3, stream_of(ragged())), (1, SyntheticTokens(256, 0)), (Fraction(1, 4), stream_of(ragged()[::-1]))]
    return Mixture([(Fraction(weight), tokens) for weight, tokens in parts])


def plain_rows(shards, count):
    """Computes the documented order from a list of all tokens, and for each row the saved state of its block."""
    tokens, places = [], []
    for epoch in range(count * SEQ_LEN // sum(len(text) for shard in shards for text in shard) + 2):
        for place in range(len(shards)):
            for record, text in enumerate(shards[shuffled_index(place, len(shards), f"0 shards {epoch}")]):
                ids = [256, *text.encode(), 257] if text.strip() else []
                tokens += ids
                places += [{"epoch": epoch, "shard": place, "record": record, "token": n} for n in range(len(ids))]
    rows, sampler_states = [], []
    while (first := len(rows)) < count:
        starts = range(first * SEQ_LEN, len(tokens), SEQ_LEN)[: BLOCK // SEQ_LEN]
        starts = [start for start in starts if places[start]["epoch"] == places[starts[0]]["epoch"]]
        for number in range(len(starts)):
            start = starts[shuffled_index(number, len(starts), f"0 block {first}")]
            rows.append(tokens[start : start + SEQ_LEN + 1])
            sampler_states.append({"row": first, **places[starts[0]]})
    return rows[:count], sampler_states


def whole_rows(batch):
    return torch.cat([batch.tokens, batch.labels[:, -1:]], 1).tolist()


def team_of(world, layout):
    group = LoaderGroup(GlooPeers(torch.distributed.new_group(backend="gloo")), layout)
    return {"dp_rank": layout[world.rank], "dp_size": max(layout) + 1, "group": group}


def load(tokens, steps, group, state=None):
    """Returns this rank's rows and the loader's state for each step. An error ends the list."""
    found = []
    try:
        with TrainLoader(as_corpus(tokens), seq_len=SEQ_LEN, global_batch_size=BATCH, seed=0, **group) as loader:
            if state:
                loader.load_state_dict(state)
            for _ in range(steps):
                found.append((whole_rows(next(loader)), loader.state_dict()))
    except InputError as error:
        found.append(str(error))
    return found


def validate(stream, group):
    loader = ValidationLoader(as_corpus(stream), seq_len=SEQ_LEN, local_batch_size=2, steps=-1, **group)
    passes = []
    for most in (2, None, None):
        labels = [batch.labels.ravel().tolist() for batch in itertools.islice(loader, most)]
        passes.append((labels, stream.shards.parsed, stream.shards.tokenized))
    return passes


def everything(world):
    teams, before = [team_of(world, layout) for layout in LAYOUTS], set(threading.enumerate())
    even, split = stream_of([["abcde"] * 160] * 8, 400), teams[0]
    found = {
        "plain": [load(stream_of(ragged()), STEPS, group) for group in teams],
        "mixed": [load(mixed(), STEPS, group) for group in teams[:2]],
        "resumed": load(mixed(), STEPS - 11, split, RELEASED_STATE),
        "validated": [validate(stream_of(ragged()), group) for group in teams[:2]],
        "broken": load(stream_of([[*["abcde"] * 50, None]]), STEPS, split),
        "blank": load(stream_of([[" "], []]), 1, split),
        "work": (len(load(even, 150, split)), even.shards.parsed, even.shards.tokenized, even.shards.calls),
    }
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    return found | {"threads": len(set(threading.enumerate()) - before)}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(everything, RANKS)


def joined(by_rank, layout):
    """Returns the rows of the global batches, and the states."""
    assert all(steps == by_rank[layout.index(dp_rank)] for steps, dp_rank in zip(by_rank, layout, strict=True))
    [states] = {json.dumps([state for _, state in steps]) for steps in by_rank}
    shares = [by_rank[layout.index(dp_rank)] for dp_rank in range(max(layout) + 1)]
    return [row for step in zip(*shares, strict=True) for rows, _ in step for row in rows], json.loads(states)


@pytest.mark.parametrize("number", range(len(LAYOUTS)))
def test_every_layout_gets_the_documented_rows_and_saved_states(ranks, number):
    rows, states = joined([rank["plain"][number] for rank in ranks], LAYOUTS[number])
    expected, sampler_states = plain_rows(ragged(), STEPS * BATCH)
    assert rows == expected
    assert [state["bookmark"] for state in states] == sampler_states[BATCH - 1 :: BATCH][:STEPS]
    assert states[-1]["bookmark"]["epoch"] >= 1


def test_a_mixture_gives_the_released_batches_and_resumes_from_a_released_position(ranks):
    alone = [load(mixed(), STEPS, {"dp_rank": 0, "dp_size": 1})], [0]
    for by_rank, layout in (alone, *(([rank["mixed"][n] for rank in ranks], LAYOUTS[n]) for n in range(2))):
        rows, states = joined(by_rank, layout)
        assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == RELEASED_BATCHES
        assert states[10] == RELEASED_STATE
    assert joined([rank["resumed"] for rank in ranks], LAYOUTS[0]) == (rows[11 * BATCH :], states[11:])


def test_each_rank_parses_and_tokenizes_its_part_and_no_more(ranks):
    # A document is one row. The loader runs 9 steps ahead, so 159 steps take one epoch and a little of the next.
    for steps, parsed, tokenized, calls in (rank["work"] for rank in ranks):
        own = (steps + 9) * BATCH / RANKS
        assert own <= tokenized <= 1.15 * own and calls < tokenized / 10
        assert own <= parsed <= 1.25 * own
    assert sum(rank["work"][1] for rank in ranks) == sum(rank["work"][2] for rank in ranks)


@pytest.mark.parametrize("number", range(2))
def test_validation_labels_every_token_once_and_reads_the_stream_once(ranks, packed, number):
    texts, layout = [text for shard in ragged() for text in shard], LAYOUTS[number]
    begun, whole, again = zip(*(rank["validated"][number] for rank in ranks), strict=True)
    assert again == whole and [labels for labels, *_ in begun] == [labels[:2] for labels, *_ in whole]
    assert all(whole[rank][0] == whole[layout.index(layout[rank])][0] for rank in range(RANKS))
    shares = [whole[layout.index(dp_rank)][0] for dp_rank in range(max(layout) + 1)]
    labels = [label for step in zip(*shares, strict=True) for share in step for label in share]
    assert [label for label in labels if label != IGNORE_INDEX] == packed(filter(str.strip, texts))[1:]
    assert sum(parsed for _, parsed, _ in whole) == len(texts)
    assert sum(tokenized for *_, tokenized in whole) == len(list(filter(str.strip, texts)))


def test_the_readers_error_reaches_every_rank_after_the_batches_before_it(ranks):
    # 50 rows lie before it, of which three blocks of 14 are whole.
    assert [(len(rank["broken"]), rank["broken"][-1]) for rank in ranks] == [(6, "a broken record")] * RANKS
    assert all(rank["blank"] == ["lists holds no text; give data that is not empty"] for rank in ranks)


def test_closing_leaves_no_thread_waiting_for_a_peer(ranks):
    assert [rank["threads"] for rank in ranks] == [0] * RANKS


HUB_JOB = {
    "training.dataset": "c4",
    "model.tokenizer_path": "some/model",
    "model.vocab_size": 258,
    "validation.enable": True,
    "validation.dataset": "c4_validation",
}


def train_from_hub(world, hub, home):
    """Each rank has a home of its own, as on another node, and a token by which the server knows it."""
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=hub, HF_TOKEN=f"rank-{world.rank}", HF_HOME=f"{home}/{world.rank}")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", no_proxy="127.0.0.1")
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    trainer = build_trainer(tiny_config(HUB_JOB, {"parallelism.tensor_parallel_degree": 2}), world)
    urlopen(f"{hub}/started").close()
    with trainer.loader:
        batch = next(trainer.loader)
        trainer.train_step(batch)
        counts = [sum(float(loss.tokens) for loss in trainer.losses(trainer.validation_loader)) for _ in range(2)]
    return whole_rows(batch), counts


def test_only_one_rank_asks_the_hub_what_to_read(tmp_path, byte_tokenizer, packed):
    from tests.data.test_stream import Hub

    class Logged(Hub):
        def log_message(self, *_):
            self.server.asked.append((self.headers["Authorization"], self.path))

    texts = [[f"page {number} of shard {shard}" for number in range(20)] for shard in range(2)]
    files = {
        f"c4-train.{shard}.json.gz": gzip.compress("".join(f'{{"text": "{text}"}}\n' for text in texts[shard]).encode())
        for shard in range(2)
    }
    files |= {name.replace("train", "validation"): data for name, data in files.items()}
    splits = "".join(f"  - split: {one}\n    path: c4-{one}.*.json.gz\n" for one in ("train", "validation"))
    files["README.md"] = f"---\nconfigs:\n- config_name: en\n  data_files:\n{splits}---\n".encode()
    files["tokenizer.json"] = byte_tokenizer.read_bytes()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Logged)
    server.files, server.broken, server.asked = files, set(files), []
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        first, second = run_ranks(train_from_hub, 2, f"http://127.0.0.1:{server.server_port}", tmp_path)
    finally:
        server.shutdown()
        server.server_close()
    start = server.asked.index((None, "/started"))
    assert {user for user, _ in server.asked[:start]} == {"Bearer rank-0"}
    assert {user for user, path in server.asked[start:] if path.endswith(".gz")} == {"Bearer rank-0", "Bearer rank-1"}
    assert first[0] == second[0] and all(bytes(set(row) - {256, 257}).isascii() for row in first[0])
    assert [a + b for a, b in zip(first[1], second[1], strict=True)] == [len(packed(texts[0] + texts[1])) - 1] * 2


def test_a_simulated_rank_tokenizes_no_more_than_its_own_rows(monkeypatch):
    stream = stream_of([["a" * 30] * 10_000], 400)
    corpus = Corpus(stream, "", "", None, None, 256, is_streamed=True)
    monkeypatch.setattr("titan.train.build.open_corpus", lambda *_: corpus)
    world = join_world("cpu", 60, simulated_size=64, simulated_rank=63)
    try:
        with build_trainer(tiny_config(), world).loader as loader:
            assert next(loader).tokens.shape == (2, 32)
    finally:
        world.close()
    assert 2 <= stream.shards.tokenized < 40  # A step of all ranks has 128 rows.
