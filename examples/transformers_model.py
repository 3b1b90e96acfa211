"""A model of `transformers`, with random weights. `model.args` goes to its config, and `model_type` picks the class.

From the repository's root, with transformers installed:

    titan train --nproc 2 --model.name examples.transformers_model:build --model.args.num_hidden_layers 2
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import titan

SMALL: dict[str, Any] = {
    "model_type": "qwen2",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


class SummedLoss(nn.Module):
    def __init__(self, inner: PreTrainedModel) -> None:
        super().__init__()
        self.inner = inner

    @property
    def layers(self) -> nn.Module:
        return self.inner.get_submodule("model.layers")

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        # Given the labels, transformers would shift them a second time and take their mean.
        logits = self.inner(input_ids=tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def build(config: titan.JobConfig) -> nn.Module:
    settings = AutoConfig.for_model(**SMALL | config.model.args, vocab_size=config.model.vocab_size)
    return SummedLoss(AutoModelForCausalLM.from_config(settings))
