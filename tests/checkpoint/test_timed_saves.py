"""Saves by the clock, and milestones."""

import time
from types import SimpleNamespace

import pytest

from tests.checkpoint.jobs import refusal, saved_steps, train, train_in
from tests.ranks import run_ranks
from titan.train.resume import saving
from titan.train.trainer import Trainer

TIMED = {"checkpoint.interval": 7, "checkpoint.interval_minutes": 2.5}


def use_clock(monkeypatch, seconds_a_step):
    """Gives the saver a clock that only the steps move."""
    updates, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *args: updates.append(1) or update(*args))
    clock = SimpleNamespace(monotonic=lambda: seconds_a_step * len(updates), perf_counter=time.perf_counter)
    monkeypatch.setattr(saving, "time", clock)


def test_the_clock_starts_again_with_every_save(tmp_path, monkeypatch):
    use_clock(monkeypatch, 60)
    train(tmp_path, TIMED, {"training.steps": 11, "lr_scheduler.total_steps": 11})
    assert saved_steps(tmp_path) == [3, 6, 7, 10, 11]


def train_with_own_clock(world, folder):
    use_clock(pytest.MonkeyPatch(), (100, 40)[world.rank])
    train_in(world, folder, TIMED, {"training.steps": 6})


@pytest.mark.slow
def test_ranks_whose_clocks_differ_save_the_same_steps(tmp_path):
    run_ranks(train_with_own_clock, 2, tmp_path)
    assert saved_steps(tmp_path) == [4, 6]


def test_milestones_are_saved_and_outlast_a_launch_that_names_none(tmp_path):
    keep = {"checkpoint.keep_latest_k": 2, "lr_scheduler.total_steps": 20}
    train(tmp_path, keep, {"checkpoint.keep_every": 4, "training.steps": 10})
    assert saved_steps(tmp_path) == [4, 8, 9, 10]
    train(tmp_path, keep, {"training.steps": 16})
    assert saved_steps(tmp_path) == [4, 8, 15, 16]


def test_a_load_step_without_checkpoints_is_refused_unless_they_are_turned_off(tmp_path, caplog):
    settings = {"checkpoint.load_step": 3, "training.steps": 1}
    assert "load_step=3 needs checkpoint.enable=true" in refusal(tmp_path, settings, {"checkpoint.enable": ""})
    train(tmp_path, settings, {"checkpoint.enable": False})
    assert "step 3 is not loaded" in caplog.text
