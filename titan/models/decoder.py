"""The decoder-only transformer of every model family.

Hidden states are [tokens, dim]: the sequences of a batch are flattened into one dimension.
"""

import torch
from torch import Tensor, nn

from titan.batch import BatchInfo
from titan.kernels.masks import Mask, attention_mask, flex_mask, varlen_mask
from titan.models.auxiliary_loss import MoEPass, RoutingStatistics
from titan.models.block import Block, DenseBlock, MoEBlock
from titan.models.dropout import seeds_of_layer
from titan.models.lm_head import LMHead
from titan.models.projection import seeded
from titan.models.rope import frequencies, rope_table, table_at
from titan.spec.pipeline import Stage
from titan.spec.shapes import DecoderShape

_DEFAULT_INFO = BatchInfo()


class Decoder(nn.Module):
    """The whole model, or one pipeline stage of it. A stage's parameters have the names of the whole model's."""

    def __init__(
        self,
        shape: DecoderShape,
        stage: Stage | None = None,
        loss_chunks: int = 0,
        attention_backend: str = "math",
        context_parallel_degree: int = 1,
    ) -> None:
        super().__init__()
        self.shape, self.attention_backend = shape, attention_backend
        self.context_parallel_degree = context_parallel_degree
        self.stage = stage = stage or Stage(0, 1, range(shape.n_layers))
        self.routing_statistics = RoutingStatistics(shape)
        # A frozen embedding needs no gradient. With one all the same, the first block is like any other to the
        # compiler, and a pipeline's first stage has a backward pass even if it has no adapter.
        self.embeddings_need_grad = False
        if stage.first or (stage.last and shape.tie_embeddings):
            self.tok_embeddings: nn.Module = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(index): self._build_block(index) for index in stage.layers})
        if stage.last:
            self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)
            self.gather_tokens: nn.Module = nn.Identity()  # loss parallelism puts an all-gather here
            self.output = LMHead(shape.dim, shape.vocab_size, loss_chunks, shape.tie_embeddings)

    def _build_block(self, index: int) -> Block:
        spec = self.shape.layers[index]
        if spec.is_moe:
            return MoEBlock(spec, self.attention_backend, index)
        return DenseBlock(spec, self.attention_backend)

    def build_position_tables(self, positions: range, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Builds the RoPE tables. They are not buffers, because `to_empty` would leave a buffer uninitialized."""
        self.rope = rope_table(self.shape, positions).to(device, dtype)
        self.rope_frequencies = frequencies(self.shape).to(device)

    def forward(
        self,
        x: Tensor,
        labels: Tensor,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        padding_mask: Tensor | None = None,
        info: BatchInfo = _DEFAULT_INFO,
        dropout_seeds: Tensor | None = None,
    ) -> Tensor:
        """Takes the fields of a `Batch`, with the tokens as `x`, and returns the summed loss.

        Between pipeline stages, `x` and the result are hidden states. Under context parallelism `document_ids` covers
        whole sequences, as attention does, and the other tensors cover this rank's part of them.
        """
        if self.stage.first:
            x = self.tok_embeddings(x.flatten())
            if self.embeddings_need_grad and torch.is_grad_enabled():
                x.requires_grad_()
        masks = self._attention_masks(document_ids, info, len(labels), x.device)
        rope = self.rope
        if positions is not None:
            rope = table_at(self.shape, positions, self.rope_frequencies).to(rope.dtype)
        moe_pass = self._begin_moe_pass(padding_mask, info)
        for index, (block, mask) in enumerate(zip(self.layers.values(), masks, strict=True), self.stage.layers.start):
            run = seeded(block, None if dropout_seeds is None else seeds_of_layer(dropout_seeds, index))
            x = run(x, rope, mask, moe_pass) if isinstance(block, MoEBlock) else run(x, rope, mask)
        if moe_pass is not None and moe_pass.routings:
            self.routing_statistics.add(moe_pass.routings)
        if not self.stage.last:
            return x
        tied_weight = self.tok_embeddings.weight if self.shape.tie_embeddings else None
        return self.output(self.gather_tokens(self.norm(x)), labels.flatten(), tied_weight, info.max_loss_tokens)

    def _attention_masks(
        self, document_ids: Tensor | None, info: BatchInfo, rows: int, device: torch.device
    ) -> list[Mask]:
        """Returns a mask for each layer. Layers with the same sliding window share one."""
        seq_len = len(self.rope) * self.context_parallel_degree
        # A block that a user has put in has no spec, and gets the window of the layer in whose place it is.
        windows = [
            (block.spec if isinstance(block, Block) else self.shape.layer_spec(index)).sliding_window
            for index, block in enumerate(self.layers.values(), self.stage.layers.start)
        ]
        # None of the GPU kernels that "sdpa" chooses among can take sinks.
        needs_flex = self.attention_backend == "sdpa" and self.shape.attention_sinks and device.type == "cuda"
        masks: dict[int, Mask] = {}
        for window in dict.fromkeys(windows):
            if self.attention_backend == "varlen":
                masks[window] = varlen_mask(document_ids, info.max_documents, window, (rows, seq_len), device)
            elif self.attention_backend == "flex" or needs_flex:
                masks[window] = flex_mask(document_ids, window, seq_len, device)
            else:
                masks[window] = attention_mask(document_ids, window, seq_len, device)
        return [masks[window] for window in windows]

    def _begin_moe_pass(self, padding_mask: Tensor | None, info: BatchInfo) -> MoEPass | None:
        if not self.shape.moe_layers:
            return None
        # As in transformers, the auxiliary loss is a mean over the MoE layers. But DeepSeek-V3 sums it over the layers,
        # and scales each layer's so that even routing gives 1.
        is_deepseeks = self.shape.moe_score_function == "sigmoid"
        divisor = self.shape.n_active_experts if is_deepseeks else len(self.shape.moe_layers)
        weight = self.shape.moe_aux_loss_weight * info.loss_token_share / divisor
        return MoEPass(padding_mask, info.loss_scale * weight)


def initial_std(shape: DecoderShape, name: str) -> float | None:
    """Returns the standard deviation of a parameter's initial values, or None for a norm, which starts at one."""
    if name.endswith("norm.weight"):
        return None
    if name.endswith((".bias", ".b13", ".b2")):
        return 0.0
    # Layers that write to the residual stream start smaller, so that its variance does not grow with depth.
    return 0.02 / (2 * shape.n_layers) ** 0.5 if name.endswith(("wo.weight", "w2.weight", ".w2")) else 0.02
