"""Reads the weights of a LoRA checkpoint's base model, of whichever kind that is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from titan.checkpoint.fingerprint import Fingerprint
from titan.checkpoint.manifest import Checkpoint
from titan.checkpoint.tensors import Piece, TensorReader
from titan.models.decoder import Decoder, initial_std
from titan.parallel.shards import draw_rows
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.base_model import BaseWeights, describe_base, require_same_base
from titan.workloads.hf.names import is_balancing_bias
from titan.workloads.hf.peft_weights import merge_adapters
from titan.workloads.hf.weights import Fill, reading_hf_weights


@contextmanager
def reading_base(base: BaseWeights, shape: DecoderShape) -> Iterator[Fill]:
    if isinstance(base, str):
        with reading_hf_weights(base, shape) as fill:
            yield fill
    elif isinstance(base, Checkpoint):
        yield partial(_fill_from_checkpoint, TensorReader(base))
    else:
        yield partial(_fill_at_random, base, shape)


def _fill_from_checkpoint(reader: TensorReader, pieces: Mapping[str, Piece]) -> None:
    for name, piece in pieces.items():
        reader.fill(f"model.{name}", piece)


def _fill_at_random(seed: int, shape: DecoderShape, pieces: Mapping[str, Piece]) -> None:
    for name, piece in pieces.items():
        rows, *columns = piece.box
        std = 0.0 if is_balancing_bias(name) else initial_std(shape, name)
        drawn = draw_rows(name, torch.Size(piece.whole), range(rows.start, rows.stop), std, seed)
        piece.values.copy_(drawn[:, *columns])


@contextmanager
def reading_merged(checkpoint: Checkpoint, base: BaseWeights) -> Iterator[Callable[[str], Tensor]]:
    """Yields a function that returns a whole weight with its adapter merged in, in float32.

    The block must read every weight. When it ends, a base other than the checkpoint's own is refused.
    """
    lora, shape = checkpoint.manifest.lora, checkpoint.manifest.shape
    assert lora is not None and isinstance(shape, DecoderShape)
    with torch.device("meta"):
        like = Decoder(shape).state_dict()
    adapters, fingerprint = TensorReader(checkpoint), Fingerprint(torch.float32)
    with reading_base(base, shape) as fill:

        def read(name: str) -> Tensor:
            whole = {name: Piece.of(torch.empty(like[name].shape))}
            fill(whole)
            fingerprint.add(whole)
            merge_adapters(lora, shape, lambda factor: adapters.read(f"model.{factor}"), whole)
            return whole[name].values

        yield read
    require_same_base(checkpoint, describe_base(base, fingerprint.result()))
