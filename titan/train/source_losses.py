"""Splits a step's loss by row, so that the log can give the tokens and the loss of each data source.

It only reads the losses that the output layer has computed, and leaves the sums on the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from titan.batch import Batch
from titan.metrics.sources import SourceRows
from titan.models.lm_head import LMHead
from titan.models.word import WordModel
from titan.parallel.model import ParallelModel


class SourceLosses:
    def __init__(self, model: ParallelModel, is_custom: bool) -> None:
        """A user's model returns only its summed loss, so its sources get tokens and no loss."""
        self._model, self._token_losses = model, list[Tensor]()
        heads = [module for part in model.parts for module in part.children() if isinstance(module, LMHead)]
        self._head = heads[0] if heads and not is_custom else None  # only the last pipeline stage has one

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Keeps each token's loss in the forward passes of one step."""
        if self._head is not None:
            self._head.token_losses = self._token_losses
        try:
            yield
        finally:
            if self._head is not None:
                self._head.token_losses = None

    def take(self, batch: Batch) -> SourceRows:
        """Returns this rank's share. Summed over all ranks, each token and each token's loss counts once."""
        assert batch.sources is not None
        mesh, rows = self._model.mesh, len(batch.sources)
        counts_tokens = (mesh.pp_rank, mesh.tp_rank, mesh.cp_rank) == (0, 0, 0)
        tokens = (batch.labels[:rows] >= 0).sum(1).tolist() if counts_tokens else [0] * rows
        losses = None if self._head is None else self._row_losses(len(batch.labels))[:rows]
        self._token_losses.clear()
        return SourceRows(batch.sources, tokens, losses)

    def _row_losses(self, rows: int) -> Tensor:
        model, mesh, degree = self._model, self._model.mesh, self._model.mesh.layout.tp
        losses = torch.stack(self._token_losses)  # [forward passes, tokens]
        if isinstance(model.parts[0], WordModel):  # its tokens are in the order [seq, rows]
            losses = losses.unflatten(1, (mesh.layout.seq_len, -1)).transpose(1, 2)
        if not model.loss_parallel and degree > 1:  # each tensor-parallel rank has a slice of the tokens
            length = losses.shape[1]
            losses = F.pad(losses, (mesh.tp_rank * length, (degree - 1 - mesh.tp_rank) * length))
        return losses.reshape(rows, -1).sum(1, dtype=torch.float64) / (degree if model.loss_parallel else 1)
