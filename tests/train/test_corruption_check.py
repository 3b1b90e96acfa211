"""`debug.corruption_check_freq`: it leaves the training alone, and one wrong bit ends the job before a save."""

import socket
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.checkpoint.jobs import curve, job, saved_steps, train
from tests.ranks import run_ranks
from tests.tiny import last_record
from titan.runtime.watchdog import Watchdog
from titan.spec.errors import TitanError
from titan.spec.idle import warn_of_idle_overrides
from titan.train import loop
from titan.train.recorder import Recorder
from titan.train.run import _train

KEY = "debug.corruption_check_freq"


def test_checks_are_counted_untimed_change_no_loss_and_may_begin_on_a_resume(tmp_path):
    plain = train(tmp_path, {"training.steps": 7})
    checked = train(tmp_path, {"training.steps": 7, "checkpoint.load_step": 3, KEY: 4})
    assert curve(checked).items() < curve(plain).items()
    assert (plain["summary"]["corruption_checks"], checked["summary"]["corruption_checks"]) == (0, 3)  # 4, 6 and 7
    assert checked["summary"]["excluded_s"]["corruption_check"] > 0
    assert checked["summary"]["goodput"]["lost_s"]["corruption_check"] > 0


def test_a_corruption_check_that_would_never_run_gets_a_warning(tmp_path, caplog):
    warn_of_idle_overrides(job(tmp_path, {KEY: 10, "checkpoint.enable": False}), [f"--{KEY}=10"])
    assert f"{KEY} has no effect" in caplog.text


def flip_a_bit_at_step_6(world, folder):
    config, check_bits, mm, products = (
        job(folder, {KEY: 4, "checkpoint.async_mode": "async"}),
        loop.check_bits,
        torch.mm,
        [],
    )

    def flawed_mm(a, b):
        products.append(mm(a, b))
        if len(products) == 2:
            products[-1].view(torch.int32)[3, 5] ^= 1
        return products[-1]

    def checked(world, dtype, seed):
        with mock.patch.object(torch, "mm", flawed_mm) if (seed, world.rank) == (6, 1) else nullcontext():
            return check_bits(world, dtype, seed)

    recorder = Recorder(config, world, [])
    watchdog = Watchdog(world, recorder.fail)
    with mock.patch.object(loop, "check_bits", checked), pytest.raises(TitanError) as raised:
        _train(config, world, recorder, watchdog)
    watchdog.stop()
    if world.rank == 1:  # whichever rank fails first writes the record
        recorder.fail(raised.value.failure, first=True)
    return str(raised.value)


@pytest.mark.slow
def test_one_flipped_bit_fails_the_job_by_name_and_is_not_saved(tmp_path):
    first, second = run_ranks(flip_a_bit_at_step_6, 2, tmp_path)
    record, host = last_record(tmp_path), socket.gethostname()
    assert (record["status"], record["error"]) == ("failed", first) and first == second
    assert "at step 6" in first and f"rank 1 on {host}" in first and "rank 0" not in first
    found = record["summary"]["corruption"]
    assert (found["step"], {(one["rank"], one["host"]) for one in found["mismatches"]}) == (6, {(1, host)})
    assert (record["summary"]["corruption_checks"], saved_steps(tmp_path)) == (3, [3])
