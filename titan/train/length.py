"""Converts `training.epochs` into steps, once the data's size is known."""

import math
from fractions import Fraction
from typing import NamedTuple

from titan.data.corpus import Corpus
from titan.spec.check import check_length
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.layout import Layout
from titan.spec.load import changed


class Progress(NamedTuple):
    """What earlier launches of a run have done, perhaps with another global batch."""

    steps: int = 0
    rows: int = 0
    data_fingerprint: str = ""


def with_length(config: JobConfig, corpus: Corpus, layout: Layout, done: Progress) -> tuple[JobConfig, int | None]:
    """Returns the config with `training.steps` filled in, and the number of rows in its epochs."""
    if (epochs := config.training.epochs) is None:
        return config, None
    if done.data_fingerprint != corpus.fingerprint:  # the resume will be refused later, with the reason
        done = Progress()
    assert corpus.n_tokens is not None
    rows = math.ceil(Fraction(str(epochs)) * (corpus.n_rows or Fraction(corpus.n_tokens, layout.seq_len)))
    steps = done.steps - (done.rows - rows) // layout.global_batch_size
    if steps < done.steps:
        raise ConfigError(
            f"the checkpoint of step {done.steps} is already past training.epochs={epochs:g}; raise that, pick an "
            "earlier checkpoint.load_step, or choose another job.dump_folder"
        )
    check_length(config := changed(config, {"training.steps": steps}))
    return config, rows
