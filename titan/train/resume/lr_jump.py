"""Describes the jump in the learning rate that follows when a resumed run has another length."""

import math

from titan.checkpoint.manifest import Manifest
from titan.optim.schedule import learning_rate, lr_factor
from titan.spec.config import JobConfig, LrScheduler


def describe_lr_jump(saved: Manifest, config: JobConfig) -> str | None:
    """Returns a warning with the remedy, or None if the new length leaves the rate of the next step as it was."""
    schedule, steps = LrScheduler.model_validate(saved.config["lr_scheduler"]), saved.config["training"]["steps"]
    old_length, length = schedule.total_steps or steps, config.lr_scheduler.total_steps or config.training.steps
    step = saved.step + 1
    known = min(step, old_length)  # the old schedule may have ended
    factor = lr_factor(known, steps, schedule)
    if math.isclose(factor, lr_factor(known, length, schedule.model_copy(update={"total_steps": None}))):
        return None
    before, after = saved.config["optimizer"]["lr"] * factor, learning_rate(step, config)
    if math.isclose(before, after) or not after:
        return None
    last_flat = old_length - schedule.decay_steps(old_length)
    if config.training.steps <= old_length:
        remedy = f"set lr_scheduler.total_steps={old_length} to keep the old schedule"
    elif schedule.decay_ratio is not None and schedule.warmup_steps < last_flat <= saved.step:
        remedy = f"to avoid that, go back to before the decay, with a checkpoint.load_step of at most {last_flat}"
    else:
        remedy = (
            f"to avoid that, set optimizer.lr={config.optimizer.lr * before / after:.3g}; a run that may be extended "
            "should start with the full length in lr_scheduler.total_steps, or a plateau (lr_scheduler.decay_ratio)"
        )
    return (
        f"the schedule's length was {old_length:,} steps and is now {length:,}, so the learning rate jumps from "
        f"{before:.3g} to {after:.3g} at step {step}; {remedy}"
    )
