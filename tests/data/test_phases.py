"""The rows that a loader gives when the data changes at a step."""

import json
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.test_shared_stream import SEQ_LEN, as_corpus, ragged, stream_of, team_of, whole_rows
from tests.ranks import run_ranks
from titan.data.corpus import mix, with_phases
from titan.data.loader import TrainLoader
from titan.data.sampler.synthetic import SyntheticTokens

BATCH, STEPS = 4, 12
ALONE = {"dp_rank": 0, "dp_size": 1}


def source(name):
    tokens = {"a": stream_of(ragged()), "b": stream_of(ragged()[::-1]), "c": SyntheticTokens(256, 0)}[name]
    return replace(as_corpus(tokens), name=name, fingerprint=name)


def corpus_of(phases):
    """`phases` has each phase's weights by source, by its first step."""
    corpora = []
    for step, weights in sorted(phases.items()):
        parts = [(Fraction(weight), source(name)) for name, weight in weights.items()]
        corpora.append((step, mix(parts, None) if len(parts) > 1 else parts[0][1]))
    return with_phases(corpora[0][1], corpora[1:])


def load(phases, steps, state=None, done=0, gaps=None):
    """Returns the rows and their sources for each step after `done`, and the last state."""
    with TrainLoader(corpus_of(phases), seq_len=SEQ_LEN, global_batch_size=BATCH, seed=0, **ALONE) as loader:
        loader.load_state_dict(state or loader.state_dict(), done, gaps)
        batches = [next(loader) for _ in range(done, steps)]
        return [(whole_rows(batch), batch.sources) for batch in batches], json.loads(json.dumps(loader.state_dict()))


WEIGHTS = st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1)
PHASES = st.builds(
    lambda first, later: {1: first} | later, WEIGHTS, st.dictionaries(st.integers(2, STEPS), WEIGHTS, min_size=1, max_size=4)
)  # fmt: skip


@settings(max_examples=25, derandomize=True, deadline=None)
@given(PHASES)
def test_each_phase_has_its_shares_and_each_source_goes_on_where_it_was(phases):
    steps, _ = load(phases, STEPS)
    starts = sorted(phases)
    for first, end in zip(starts, [*starts[1:], STEPS + 1], strict=True):
        names = [name for _, sources in steps[first - 1 : end - 1] for name in sources]
        shares = {name: len(names) * weight / sum(phases[first].values()) for name, weight in phases[first].items()}
        assert set(names) <= set(shares) and all(abs(names.count(name) - shares[name]) < 2 for name in shares)
    by_source = defaultdict(list)
    for rows, sources in steps:
        for row, name in zip(rows, sources, strict=True):
            by_source[name].append(row)
    for number, name in enumerate(dict.fromkeys(name for step in starts for name in phases[step])):
        alone = source(name).tokens.sampler(SEQ_LEN, number << 64)
        assert by_source[name] == [alone.row(index).tolist() for index in range(len(by_source[name]))]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(PHASES, st.integers(0, STEPS - 1), st.dictionaries(st.integers(1, STEPS), st.integers(1, 9), max_size=2))
def test_a_resume_that_adds_the_future_phases_gives_the_unbroken_rows(phases, done, gaps):
    whole, last_state = load(phases, STEPS, gaps=gaps)
    before, state = load({step: one for step, one in phases.items() if step <= max(done, 1)}, done, gaps=gaps)
    assert [rows for rows, _ in before] == [rows for rows, _ in whole[:done]]
    assert load(phases, STEPS, state, done, gaps) == (whole[done:], last_state)


STREAMS = {1: {"a": 1}, 3: {"b": 2, "c": 1}, 6: {"c": 1}, 8: {"b": 1, "a": 3}}


def resume_streams(world, state):
    """Reads ahead, and goes back to `state` as a rollback does."""
    place = team_of(world, [0, 1])
    with TrainLoader(corpus_of(STREAMS), seq_len=SEQ_LEN, global_batch_size=BATCH, seed=0, **place) as loader:
        for _ in range(9):
            next(loader)
        loader.load_state_dict(state, 4, {9: 2})
        return [(whole_rows(batch), batch.sources) for batch in islice(loader, STEPS - 4)], loader.state_dict()


@pytest.mark.slow
def test_ranks_that_share_streams_get_the_rows_of_one_rank():
    whole, last_state = load(STREAMS, STEPS, gaps={9: 2})
    (first, state), (second, other_state) = run_ranks(resume_streams, 2, load(STREAMS, 4)[1])
    assert [(a[0] + b[0], a[1] + b[1]) for a, b in zip(first, second, strict=True)] == whole[4:]
    assert state == other_state == last_state
