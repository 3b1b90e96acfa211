"""The word-level Transformer and LSTM, on PyTorch's stock layers. Hidden states are [seq, batch, dim]."""

import warnings

import torch
from torch import Tensor, nn

from titan.models.lm_head import LMHead
from titan.spec.shapes import WordShape

# cuDNN warns whenever it copies the weights into one buffer. `LSTMLayer` leaves that copy to it on purpose.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class LSTMLayer(nn.Module):
    """Computes one layer of `nn.LSTM` from a zero state, then dropout.

    `nn.LSTM` itself is not used for two reasons. On a GPU it moves its weights out of the storage that FSDP gathers
    into. And its dropout uses a random state inside cuDNN, which a checkpoint cannot save.
    """

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.weight_ih = nn.Parameter(torch.empty(4 * dim, dim))
        self.weight_hh = nn.Parameter(torch.empty(4 * dim, dim))
        self.bias_ih = nn.Parameter(torch.empty(4 * dim))
        self.bias_hh = nn.Parameter(torch.empty(4 * dim))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(1, *x.shape[1:])
        outputs, _, _ = torch.lstm(
            x,
            (zeros, zeros),
            (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh),
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=False,
        )
        return self.dropout(outputs)


class CausalEncoderLayer(nn.TransformerEncoderLayer):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        # The layer demands a mask beside `is_causal`, and then passes only the flag to the kernel.
        mask = nn.Transformer.generate_square_subsequent_mask(len(x), x.device, x.dtype)
        return super().forward(x, mask, is_causal=True)


class WordModel(nn.Module):
    def __init__(self, shape: WordShape, loss_chunks: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.dropout = nn.Dropout(shape.dropout)
        self.layers = nn.ModuleList(_layer(shape) for _ in range(shape.n_layers))
        self.output = LMHead(shape.dim, shape.vocab_size, loss_chunks, shape.tie_embeddings)

    def build_position_tables(self, positions: range, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.positions = None if self.shape.recurrent else sinusoids(positions, self.shape.dim).to(device, dtype)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """Takes tokens and labels [batch, seq], and returns the summed loss."""
        x = self.tok_embeddings(tokens.T)
        if self.positions is not None:
            x = (x * self.shape.dim**0.5 + self.positions[:, None]).to(x.dtype)
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x)
        tied = self.tok_embeddings.weight if self.shape.tie_embeddings else None
        return self.output(x.flatten(0, 1), labels.T.flatten(), tied)


def _layer(shape: WordShape) -> nn.Module:
    if shape.n_heads is None or shape.ffn_dim is None:
        return LSTMLayer(shape.dim, shape.dropout)
    return CausalEncoderLayer(shape.dim, shape.n_heads, shape.ffn_dim, shape.dropout)


def sinusoids(positions: range, dim: int) -> Tensor:
    """Returns [seq, dim] in float64: sines in the even channels, cosines in the odd ones."""
    channels = torch.arange(dim, dtype=torch.float64)
    angles = torch.tensor(positions, dtype=torch.float64).outer(10_000 ** -((channels - channels % 2) / dim))
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


def initial_std(shape: WordShape, name: str) -> float | None:
    """Returns the standard deviation of PyTorch's usual uniform initial values, or None for a norm (ones)."""
    if "bias" in name:
        return 0.0
    if ".norm" in name:
        return None
    if not name.startswith("layers."):
        return 0.1 / 3**0.5
    if name.endswith("in_proj_weight"):
        return (2 * shape.dim) ** -0.5
    inputs = shape.ffn_dim if shape.ffn_dim and name.endswith("linear2.weight") else shape.dim
    return (3 * inputs) ** -0.5
