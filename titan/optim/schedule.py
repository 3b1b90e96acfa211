"""The learning-rate schedule. It is a function of the step alone, so it has no state to save."""

import math
from collections.abc import Callable

from titan.spec.config import JobConfig, LrScheduler

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(step: int, config: JobConfig) -> float:
    return config.optimizer.lr * lr_factor(step, config.training.steps, config.lr_scheduler)


def muon_learning_rate(step: int, config: JobConfig) -> float:
    peak = config.optimizer.lr if config.optimizer.muon_lr is None else config.optimizer.muon_lr
    return peak * lr_factor(step, config.training.steps, config.lr_scheduler)


def lr_factor(step: int, training_steps: int, settings: LrScheduler) -> float:
    """Returns the share of the peak rate: warm-up, a plateau, then decay. `step` counts from 1.

    No step gets a rate of zero, because the decay would reach zero only one step after the last.
    """
    total = settings.total_steps or training_steps
    warmup = min(settings.warmup_steps, total)
    if step <= warmup:
        return step / warmup
    decay = settings.decay_steps(total)
    decayed = step - 1 - (total - decay)
    if decayed <= 0:
        return 1.0
    return settings.min_lr_factor + (1 - settings.min_lr_factor) * _DECAYS[settings.decay_type](decayed / decay)
