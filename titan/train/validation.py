"""One pass over the validation data: its loss, perplexity and bits per byte."""

import math
from collections.abc import Callable, Iterator

import torch

from titan.batch import Batch
from titan.data.corpus import Corpus
from titan.data.loader import ValidationLoader
from titan.data.tokenizers.token_bytes import ByteCounter
from titan.parallel.model import Loss
from titan.spec.errors import InputError
from titan.spec.record_fields import ValidationFigures
from titan.train.trainer import Evaluator


class Validator:
    def __init__(self, evaluator: Evaluator, corpus: Corpus, loader: ValidationLoader) -> None:
        self._evaluator, self._corpus, self._loader = evaluator, corpus, loader
        self._bytes = None
        if tokenizer := corpus.tokenizer:
            start = corpus.document_end_id if corpus.document_start_id is None else corpus.document_start_id
            self._bytes = ByteCounter(tokenizer, None if corpus.is_chat else start)

    def run(
        self, progress: Callable[[], None], timed: Callable[[Iterator[Loss]], Iterator[Loss]] = iter
    ) -> ValidationFigures:
        """Every rank must call it, and gets the same figures. Bits per byte need a tokenizer."""
        world, layout, own_bytes = self._evaluator.world, self._evaluator.layout, 0

        def batches() -> Iterator[Batch]:
            nonlocal own_bytes
            for batch in self._loader:
                own_bytes += self._bytes.count(batch.tokens.numpy(), batch.labels.numpy()) if self._bytes else 0
                yield batch

        sums = torch.zeros(2, dtype=torch.float64, device=world.device)
        for loss in timed(self._evaluator.losses(batches())):
            sums += torch.stack(list(loss))
            progress()
        shares = world.gather([*sums.tolist(), own_bytes * layout.dp / layout.world_size])
        total, tokens, size = map(sum, zip(*shares, strict=True))
        if not tokens and not world.simulated:
            raise InputError(
                f"{self._corpus.description} has nothing to validate on; raise validation.holdout, or give other data"
            )
        loss_per_token = total / max(tokens, 1)  # a simulated stage may have none
        figures: ValidationFigures = {
            "validation_loss": loss_per_token,
            "validation_perplexity": math.exp(min(loss_per_token, 700)),
        }
        if size:
            figures["validation_bits_per_byte"] = total / math.log(2) / size
        figures["validation_tokens"] = round(tokens)
        return figures
