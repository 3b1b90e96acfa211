"""Watches a run's validations for `validation.target_loss`, and records what it took to get there."""

import math

from titan.spec.history import History, Reached
from titan.train.recorder import Recorder
from titan.train.trainer import Trainer


class Target:
    """Every rank must make the same calls. All get the same validation loss, and so decide alike."""

    def __init__(self, trainer: Trainer, recorder: Recorder, history: History) -> None:
        self._trainer, self._recorder = trainer, recorder
        self._target_loss = trainer.config.validation.active_target
        # The loss of a dry run or of the stand-in GPU means nothing, so it must not end the run.
        self._is_measured = not recorder.record.simulated
        self._lowest_loss = history.lowest_validation_loss
        self.reached = history.reached if history.has_reached(self._target_loss) else None
        self._record()

    def note_validation(self, loss: float, elapsed_s: float) -> None:
        """Takes the loss of the current step's validation, which ended at `elapsed_s` on the run's clock."""
        if not (self._is_measured and math.isfinite(loss)):
            return
        self._lowest_loss = loss if self._lowest_loss is None else min(loss, self._lowest_loss)
        if self._target_loss is not None and loss <= self._target_loss:
            self.reached = Reached(
                target_loss=self._target_loss,
                step=self._trainer.step,
                tokens=self._trainer.tokens_seen,
                seconds=elapsed_s,
                joules=self._recorder.clock.joules(),
            )
            self._record()

    def added_to(self, history: History) -> History:
        """Returns `history` with what a checkpoint must hold for the clock and the target to go on."""
        clock = self._recorder.clock
        fields = {"clock_began_at": clock.began_at, "joules": clock.joules(), "reached": self.reached}
        return history.model_copy(update=fields | {"lowest_validation_loss": self._lowest_loss})

    def _record(self) -> None:
        if self._target_loss is not None and self._is_measured:
            self._recorder.note_target(self.reached)
