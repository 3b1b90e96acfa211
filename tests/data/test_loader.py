"""The sampler and the loaders: shuffling, mixing, resuming and validation batches."""

import json
import logging
import threading
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from titan.data.loader import IGNORE_INDEX, TrainLoader, ValidationLoader
from titan.data.open_split import open_corpus
from titan.data.sampler.mixture import Mixture
from titan.data.sampler.shuffle import shuffled_index
from titan.data.sampler.stored import StoredTokens
from titan.data.store.token_files import TokenFile
from titan.spec.errors import ConfigError, InputError
from titan.spec.load import load_config


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Stored tokens that count up from `start`, so that a token is its own position."""
    path = tmp_path_factory.mktemp("counting") / "ids"
    np.arange(4000, dtype="<u2").tofile(path)

    def make(count, start=0):
        half = count // 2
        files = [TokenFile(path, "<u2", 2 * start, half), TokenFile(path, "<u2", 2 * (start + half), count - half)]
        return StoredTokens(f"from {start}", files)

    return make


@pytest.fixture
def numbers(tmp_path, corpus_of):
    def make(count):
        np.save(tmp_path / "ids.npy", np.arange(count))
        return corpus_of(tmp_path / "ids.npy", tokenizer=None)

    return make


def global_batches(corpus, steps, *, dp_size=1, state=None, seq_len=4, batch=4, seed=0):
    """Each step's rows over all ranks, and the state after each step."""
    loaders = [
        TrainLoader(corpus, seq_len=seq_len, global_batch_size=batch, dp_rank=rank, dp_size=dp_size, seed=seed)
        for rank in range(dp_size)
    ]
    if state:
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
    batches, states = [], []
    for _ in range(steps):
        shares = [next(loader) for loader in loaders]
        assert all(torch.equal(share.tokens[:, 1:], share.labels[:, :-1]) for share in shares)
        batches.append(torch.cat([torch.cat([own.tokens, own.labels[:, -1:]], 1) for own in shares]).tolist())
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
        states.append(state)
    for loader in loaders:
        loader.close()
    return batches, states


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled_index(index, size, key) for index in range(size)) == list(range(size))


def test_the_shuffle_is_uncorrelated_with_the_original_order():
    order = np.array([shuffled_index(index, 10_000, "0 0") for index in range(10_000)])
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.04


@given(st.integers(2, 60), st.integers(1, 12), st.integers(0, 2**63 - 1))
def test_no_token_is_dropped_or_doubled_at_the_end_of_an_epoch(counting, count, seq_len, seed):
    rows = counting(count).sampler(seq_len, seed)
    drawn = np.array([rows.row(index) for index in range(count)], dtype=int)
    assert ((drawn[:, :-1] + 1) % count == drawn[:, 1:]).all()
    assert Counter(drawn[:, 1:].ravel().tolist()) == dict.fromkeys(range(count), seq_len)


def test_100_documents_in_7_files_come_once_an_epoch_in_a_new_order(tmp_path, corpus_of, write_jsonl):
    for part in range(7):
        write_jsonl(tmp_path / f"{part}.jsonl", [f"{number:02}" for number in range(part, 100, 7)])
    corpus = corpus_of(tmp_path)
    batches, _ = global_batches(corpus, 50, dp_size=2)
    seen = [int(bytes(row[1:3])) for batch in batches for row in batch]
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100))
    assert sum(first == second for first, second in zip(seen[:100], seen[100:], strict=True)) < 10
    assert global_batches(corpus, 50, dp_size=2)[0] == batches, "tensor-parallel peers must agree"
    assert global_batches(corpus, 50, seed=1)[0] != batches


def test_resuming_at_any_step_of_two_and_a_half_epochs_gives_the_same_tokens(numbers):
    corpus = numbers(75)
    straight, states = global_batches(corpus, 12)
    for stop in range(1, 12):
        assert global_batches(corpus, 12 - stop, state=states[stop - 1]) == (straight[stop:], states[stop:])


@pytest.mark.parametrize("dp_size", [1, 4])
def test_a_position_saved_on_two_ranks_resumes_on_another_number_of_ranks(numbers, dp_size):
    corpus = numbers(75)
    straight, states = global_batches(corpus, 9, dp_size=2)
    assert global_batches(corpus, 6, dp_size=dp_size, state=states[2])[0] == straight[3:]


def test_a_new_global_batch_size_resumes_at_the_next_row(numbers):
    corpus = numbers(75)
    straight, states = global_batches(corpus, 3)
    assert global_batches(corpus, 1, batch=8, state=states[0])[0] == [straight[1] + straight[2]]


@pytest.mark.parametrize(("change", "setting"), [({"seq_len": 8}, "training.seq_len=4"), ({"seed": 1}, "debug.seed=0")])
def test_a_saved_position_is_refused_with_another_seq_len_or_seed(numbers, change, setting):
    corpus = numbers(75)
    _, [state] = global_batches(corpus, 1)
    with pytest.raises(InputError, match=setting):
        global_batches(corpus, 1, state=state, **change)


def test_a_second_epoch_is_logged_once_and_not_during_prefetching(numbers, caplog):
    caplog.set_level(logging.INFO, "titan")
    loader = TrainLoader(numbers(32), seq_len=4, global_batch_size=4, dp_rank=0, dp_size=1, seed=0)
    notices = []
    for _ in range(6):
        next(loader)
        notices.append(caplog.text.count("repeats"))
    assert notices == [0, 0, 1, 1, 1, 1]


def test_loading_does_not_touch_the_global_rng_and_leaves_no_thread(numbers):
    corpus, before, threads = numbers(75), torch.get_rng_state(), set(threading.enumerate())
    global_batches(corpus, 3)
    assert torch.equal(torch.get_rng_state(), before)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.gpu
def test_batches_for_a_gpu_are_pinned_and_otherwise_the_same(numbers, device):
    sizes = {"seq_len": 4, "global_batch_size": 4, "dp_rank": 0, "dp_size": 1, "seed": 0}
    loaders = TrainLoader(numbers(75), **sizes, pin_memory=device == "cuda"), TrainLoader(numbers(75), **sizes)
    batch, plain_batch = map(next, loaders)
    for tensor, plain in ((batch.tokens, plain_batch.tokens), (batch.labels, plain_batch.labels)):
        assert torch.equal(tensor, plain) and tensor.is_pinned() == (device == "cuda")
    for loader in loaders:
        loader.close()


def test_synthetic_tokens_cover_the_vocabulary_and_follow_the_seed():
    corpus = open_corpus(load_config(None, {"training.dataset": "synthetic"}), 256, "train")
    batches, _ = global_batches(corpus, 25, dp_size=2, seq_len=100)
    assert set(np.ravel(batches)) == set(range(256))
    assert len({tuple(row) for batch in batches for row in batch}) == 100
    assert global_batches(corpus, 25, seq_len=100)[0] == batches
    assert global_batches(corpus, 25, seq_len=100, seed=1)[0] != batches
    assert "synthetic" in corpus.description


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(0, 99))
def test_a_mixture_keeps_its_weights_all_along_and_reads_each_source_whole(counting, weights, seed):
    parts = [(Fraction(weight), counting(8, 1000 * place)) for place, weight in enumerate(weights)]
    rows = Mixture(parts).sampler(2, seed)
    starts = np.array([rows.row(index)[0] for index in range(4 * sum(weights))])
    for place, weight in enumerate(weights):
        is_own = starts // 1000 == place
        due = np.arange(1, len(starts) + 1) * weight / sum(weights)
        assert np.abs(is_own.cumsum() - due).max() < len(weights)
        assert is_own.sum() == 4 * weight
        assert sorted(starts[is_own][:4] % 1000) == [0, 2, 4, 6]


def test_a_mixture_comes_from_the_config_and_resumes(tmp_path, corpus_of, write_jsonl):
    first, second = write_jsonl(tmp_path / "a.jsonl", ["aa"] * 9), write_jsonl(tmp_path / "b.jsonl", ["bb"] * 5)
    corpus = corpus_of(mixture=f"0.75:{first},0.25:{second}")
    batches, states = global_batches(corpus, 6)
    assert all(Counter(chr(row[1]) for row in batch) == {"a": 3, "b": 1} for batch in batches)
    assert global_batches(corpus, 4, dp_size=2, state=states[1])[0] == batches[2:]
    assert corpus.fingerprint == corpus_of(mixture=f"3:{first},1:{second}").fingerprint
    assert corpus.fingerprint != corpus_of(mixture=f"1:{first},1:{second}").fingerprint


@pytest.mark.parametrize(("count", "dp_size", "steps"), [(41, 2, 3), (9, 2, 1), (2, 4, 1), (33, 2, 2), (34, 1, 5)])
def test_validation_counts_each_token_once_in_equally_many_batches(numbers, count, dp_size, steps):
    corpus, labels = numbers(count), []
    for rank in range(dp_size):
        batches = list(ValidationLoader(corpus, seq_len=4, local_batch_size=2, dp_rank=rank, dp_size=dp_size, steps=-1))
        assert len(batches) == steps
        for batch in batches:
            is_label = batch.labels != IGNORE_INDEX
            assert batch.tokens.shape == batch.labels.shape == (2, 4)
            assert torch.equal(batch.tokens[is_label] + 1, batch.labels[is_label])
            labels += batch.labels[is_label].tolist()
    assert sorted(labels) == list(range(1, count))


@pytest.mark.parametrize(("dp_size", "rows"), [(1, 1), (2, 2), (3, 2), (5, 3)])
def test_a_number_of_validation_sequences_is_the_same_in_every_layout(numbers, dp_size, rows):
    shape = {"seq_len": 4, "local_batch_size": rows, "dp_size": dp_size, "steps": 99, "sequences": 7}
    batches = [batch for rank in range(dp_size) for batch in ValidationLoader(numbers(200), dp_rank=rank, **shape)]
    labels = torch.cat([batch.labels.flatten() for batch in batches])
    assert sorted(labels[labels != IGNORE_INDEX].tolist()) == list(range(1, 29))


def test_validation_on_synthetic_data_needs_a_count_and_is_the_same_each_time():
    corpus = open_corpus(load_config(None, {"validation.dataset": "synthetic"}), 256, "validation")
    shape = {"seq_len": 4, "local_batch_size": 2, "dp_rank": 0, "dp_size": 1}
    with pytest.raises(ConfigError, match=r"validation\.steps=-1"):
        ValidationLoader(corpus, steps=-1, **shape)
    first, second = ([b.tokens.tolist() for b in ValidationLoader(corpus, steps=3, **shape)] for _ in range(2))
    assert len(first) == 3 and first == second
