"""The shape table: every model that titan knows by name. A family of decoders is a row here, and a table of weight
names in `workloads/hf/names.py`.
"""

from dataclasses import replace
from typing import NamedTuple

from titan.spec.shapes import DecoderShape, RopeScaling, WordShape


class Family(NamedTuple):
    architecture: str  # its class in transformers
    flavors: dict[str, dict[str, DecoderShape]]  # by model.name, then by model.flavor


# By transformers' model_type. Columns: width, layers, heads, KV heads, feed-forward width, vocabulary.
FAMILIES = {
    "llama": Family(  # from Meta's model cards
        "LlamaForCausalLM",
        {
            "llama2": {
                "debugmodel": DecoderShape(256, 6, 8, 8, 768, 2048),
                "7B": DecoderShape(4096, 32, 32, 32, 11008, 32000),
                "13B": DecoderShape(5120, 40, 40, 40, 13824, 32000),
                "70B": DecoderShape(8192, 80, 64, 8, 28672, 32000),
            },
            "llama3": {
                "debugmodel": DecoderShape(256, 6, 8, 4, 768, 2048, 500_000.0, RopeScaling(8.0)),
                "1B": DecoderShape(2048, 16, 32, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
                "3B": DecoderShape(3072, 28, 24, 8, 8192, 128256, 500_000.0, RopeScaling(32.0), tie_embeddings=True),
                "8B": DecoderShape(4096, 32, 32, 8, 14336, 128256, 500_000.0, RopeScaling(8.0)),
                "70B": DecoderShape(8192, 80, 64, 8, 28672, 128256, 500_000.0, RopeScaling(8.0)),
                "405B": DecoderShape(16384, 126, 128, 8, 53248, 128256, 500_000.0, RopeScaling(8.0)),
            },
        },
    ),
}
FLAVORS = {
    name: {flavor: replace(shape, family=key) for flavor, shape in shapes.items()}
    for key, family in FAMILIES.items()
    for name, shapes in family.flavors.items()
}
DEFAULT_NAME = "llama3"
OLDER_NAMES = {"llama": "llama2"}  # in torchtitan's job files

WORD_SHAPES = {
    "word_transformer": WordShape("word_transformer", n_heads=2, ffn_dim=200),
    "word_lstm": WordShape("word_lstm"),
}
