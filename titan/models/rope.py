"""Rotary position embedding. Channel i pairs with channel i + head_dim / 2, as in `transformers`."""

import math

import torch
from torch import Tensor

from titan.spec.shapes import DecoderShape


def frequencies(shape: DecoderShape) -> Tensor:
    """Radians a position for each channel pair: [head_dim / 2], in float64."""
    plain = shape.rope_theta ** -(torch.arange(0, shape.head_dim, 2, dtype=torch.float64) / shape.head_dim)
    if (scaling := shape.rope_scaling) is None:
        return plain
    # Pairs that turn often within the original context stay, slow ones are stretched, the rest are blended.
    turns = plain * scaling.original_max_position_embeddings / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return plain * (kept + (1 - kept) / scaling.factor)


def rope_table(shape: DecoderShape, positions: range) -> Tensor:
    """[seq, 2, head_dim]: the cosines, and the sines with the sign that each half of a head needs."""
    angles = torch.arange(positions.start, positions.stop, dtype=torch.float64).outer(frequencies(shape))
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """[batch, seq, heads, head_dim], turned in the table's precision."""
    halves = x.unflatten(-1, (2, -1)).to(table.dtype)
    cos, sin = table.unflatten(-1, (2, -1)).unsqueeze(2).unbind(1)
    return (halves * cos + halves.flip(-2) * sin).flatten(-2).to(x.dtype)
