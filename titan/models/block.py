"""One transformer layer: attention, then a dense feed-forward network or a mixture of experts (MoE)."""

from torch import Tensor, nn

from titan.kernels.masks import Mask
from titan.models.attention import Attention
from titan.models.auxiliary_loss import MoEPass
from titan.models.feed_forward import FeedForward
from titan.models.latent_attention import LatentAttention
from titan.models.moe import MoE
from titan.models.projection import seeded
from titan.models.router import Routing
from titan.spec.layers import LayerSpec


class Block(nn.Module):
    """What dense and MoE layers share. Either one maps hidden states [tokens, dim] to new hidden states."""

    def __init__(self, spec: LayerSpec, attention_backend: str) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm = nn.RMSNorm(spec.dim, spec.norm_eps)
        self.attention = (LatentAttention if spec.is_latent else Attention)(spec, attention_backend)
        self.after_attention: nn.Module = nn.Identity()  # a compiled dense block materializes the residual here
        self.ffn_norm = nn.RMSNorm(spec.dim, spec.norm_eps)

    def attend(self, x: Tensor, rope: Tensor, mask: Mask, dropout_seeds: Tensor | None = None) -> Tensor:
        return self.after_attention(x + seeded(self.attention, dropout_seeds)(self.attention_norm(x), rope, mask))


class DenseBlock(Block):
    def __init__(self, spec: LayerSpec, attention_backend: str) -> None:
        super().__init__(spec, attention_backend)
        self.feed_forward = FeedForward(spec.dim, spec.ffn_dim)

    def forward(self, x: Tensor, rope: Tensor, mask: Mask, dropout_seeds: Tensor | None = None) -> Tensor:
        x = self.attend(x, rope, mask, dropout_seeds)
        return x + seeded(self.feed_forward, dropout_seeds)(self.ffn_norm(x))


class MoEBlock(Block):
    """The routed experts are outside the compiled and checkpointed code, because their shapes depend on the routing."""

    def __init__(self, spec: LayerSpec, attention_backend: str, index: int) -> None:
        super().__init__(spec, attention_backend)
        self.index = index
        self.feed_forward = MoE(spec)

    def forward(
        self, x: Tensor, rope: Tensor, mask: Mask, moe_pass: MoEPass, dropout_seeds: Tensor | None = None
    ) -> Tensor:
        x, normed, scores, routing = self.attend_and_route(x, rope, mask, moe_pass.padding_mask, dropout_seeds)
        scores = moe_pass.attach_auxiliary_loss(self.index, scores, routing)
        shared = self.feed_forward.shared_experts
        return self.feed_forward.experts(x, normed, scores, routing.choices, shared and seeded(shared, dropout_seeds))

    def attend_and_route(
        self, x: Tensor, rope: Tensor, mask: Mask, padding_mask: Tensor | None, dropout_seeds: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Routing]:
        """Returns the residual stream, the experts' input, and the router's scores and routing."""
        x = self.attend(x, rope, mask, dropout_seeds)
        normed = self.ffn_norm(x)
        scores, routing = self.feed_forward.router(normed, rope.shape[-3], padding_mask)
        return self.feed_forward.add_output_biases(x, scores, routing.choices), normed, scores, routing
