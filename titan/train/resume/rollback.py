"""Takes a running job back to one of its own checkpoints, for `training.on_spike = "rollback"`."""

import logging

from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.store import require_whole
from titan.spec.errors import InputError, TitanError
from titan.spec.history import History
from titan.spec.spike import LeftOut
from titan.train.resume.saving import Saver
from titan.train.resume.start import store_of
from titan.train.resume.state import load_state
from titan.train.trainer import Trainer

log = logging.getLogger(__name__)


def roll_back(trainer: Trainer, saver: Saver, newest: int, left_out: list[LeftOut]) -> History:
    """Loads the last checkpoint before the batches that `left_out[-1]` replaces, and returns its history.

    The steps up to those batches are then repeated unchanged, so the curve is the same whichever checkpoint this finds.
    Checkpoints after step `newest` belong to an earlier attempt. Every rank must call it.
    """
    saver.wait()
    checkpoint = _last_checkpoint(trainer, saver.series, min(newest, left_out[-1].first_step - 1), left_out[-1])
    log.warning(f"rolling back to {checkpoint.folder}")
    load_state(trainer, checkpoint, left_out)
    saver.went_back_to(trainer.step)
    return checkpoint.manifest


def _last_checkpoint(trainer: Trainer, series: str, limit: int, left_out: LeftOut) -> Checkpoint:
    store, world = store_of(trainer.config), trainer.world
    for step in reversed(world.gather(store.steps())[0]):
        if step > limit:
            continue
        try:
            checkpoint = require_whole(store.path(step), world)
        except InputError as error:
            log.warning(f"a rollback cannot use step {step}: {error}")
            continue
        if checkpoint.manifest.resumable and checkpoint.manifest.series == series:
            return checkpoint
    raise TitanError(
        f"{left_out.cause()}, and no checkpoint of step {limit} or earlier is left to roll back to",
        remedy='restore one from a copy, or run again with training.on_spike="skip"',
        kind=left_out.why,
    )
