"""The decisions of `training.on_spike`, in a simulated run whose loss is a function of the batches trained on."""

import math
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny import tiny_config
from titan.spec.check import check_job
from titan.spec.errors import ConfigError
from titan.spec.history import History
from titan.spec.spike import LeftOut, batch_gaps, batch_of
from titan.train.spike_policy import MOST_SKIPS, ROLLBACK_WIDTHS, SpikePolicy

STEPS = 90


def simulate(action, loss_of, saves=(), kills=(), keep=10):
    """Returns the batches that were trained on, what was left out, and the failure.

    `loss_of` takes a batch and those trained on before. The job saves after the steps in `saves`, and is killed before
    its n-th step of all, for each n in `kills`.
    """
    config = tiny_config({"training.on_spike": action, "checkpoint.keep_latest_k": keep})
    disk, step, newest, trained = {0: ([], History())}, 0, 0, []
    policy = SpikePolicy(config, History())
    for done in count(1):
        assert done < 100 * STEPS, "the run does not end"
        if done in kills:
            step = newest = max(disk)
            trained, history = disk[step]
            policy = SpikePolicy(config, History.model_validate_json(history.model_dump_json()), step)
        step += 1
        batch = batch_of(step, policy.left_out)
        decision = policy.decide(step, loss_of(batch, trained), 1, 1)
        if decision.failure:
            return trained, policy.left_out, decision.failure
        if decision.updates:
            trained = [*trained, batch]
        elif decision.left_out.action == "rollback":
            step = newest = max(one for one in disk if one <= newest and one < decision.left_out.first_step)
            trained, history = disk[step]
            policy.go_back(history)
            continue
        if step == STEPS:
            return trained, policy.left_out, None
        if step in saves:
            disk = {one: state for one, state in disk.items() if one <= newest} | {step: (trained, policy.history())}
            disk, newest = dict(sorted(disk.items())[-keep:]), step


def bad_batches(bad, loss=9.0):
    return lambda batch, _trained: loss if batch in bad else 2 + batch % 3 / 100


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(["continue", "skip", "rollback", "stop"]),
    st.dictionaries(st.integers(1, STEPS), st.tuples(st.integers(1, 30), st.sampled_from([3, 9, math.nan])), max_size=4),
    st.sets(st.integers(1, STEPS), max_size=2),
    st.sets(st.integers(1, STEPS)) | st.just(range(STEPS)),
    st.sets(st.integers(1, 2 * STEPS), max_size=12),
    st.sampled_from([1, 2, 3, 10]),
)  # fmt: skip
def test_saves_and_kills_change_no_decision(action, stretches, harmful, saves, kills, keep):
    def loss_of(batch, trained):
        high = [loss for first, (length, loss) in stretches.items() if first <= batch < first + length]
        return sum(high, 2 + batch % 3 / 100 + 5 * len(harmful.intersection(trained[-3:])))

    assert simulate(action, loss_of, saves, kills, keep) == simulate(action, loss_of, keep=keep)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), max_size=5))
def test_steps_take_the_batches_that_are_not_left_out_in_order(ranges):
    left_out = [LeftOut.of("rollback", 1, None, 1, (first, first + more)) for first, more in ranges]
    kept = [batch for batch in range(1, 200) if not any(first <= batch <= first + more for first, more in ranges)]
    assert [batch_of(step, left_out) for step in range(1, 61)] == kept[:60]
    assert batch_gaps(left_out).total() == 199 - len(kept)


@pytest.mark.parametrize(("loss", "why"), [(9.0, "loss_spike"), (math.nan, "not_finite"), (math.inf, "not_finite")])
def test_only_the_bad_batches_are_skipped(loss, why):
    trained, left_out, failure = simulate("skip", bad_batches({30, 31, 70}, loss))
    assert (set(range(1, STEPS + 1)) - set(trained), failure) == ({30, 31, 70}, None)
    assert [(one.step, one.why) for one in left_out] == [(30, why), (31, why), (70, why)]


def test_a_rollback_reaches_further_back_until_it_has_undone_the_harmful_update():
    trained, left_out, failure = simulate("rollback", lambda _batch, trained: 9.0 if 27 in trained[:-2] else 2.0)
    assert [(one.first_batch, one.last_batch) for one in left_out] == [(29, 30), (26, 36)]
    assert (trained, failure) == ([*range(1, 26), *range(37, STEPS + 12)], None)


@pytest.mark.parametrize(("action", "tries"), [("skip", MOST_SKIPS), ("rollback", len(ROLLBACK_WIDTHS))])
def test_a_loss_that_stays_high_is_accepted_and_a_lasting_nan_ends_the_job(action, tries):
    _, left_out, failure = simulate(action, bad_batches(range(20, 999)))
    assert (len(left_out), failure) == (tries, None)
    _, left_out, failure = simulate(action, bad_batches(range(20, 999), math.nan))
    assert (len(left_out), failure.kind) == (tries, "not_finite")


def test_a_rollback_needs_checkpoints():
    with pytest.raises(ConfigError, match=r"needs checkpoints to go back to; set checkpoint\.enable=true"):
        check_job(tiny_config({"training.on_spike": "rollback"}), 1)
