"""The shape table: every model that titan knows by name."""

from titan.spec.shapes import DecoderShape, RopeScaling, WordShape

# Columns: width, layers, heads, KV heads, feed-forward width, vocabulary. From Meta's model cards.
FLAVORS = {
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
}


WORD_SHAPES = {
    "word_transformer": WordShape("word_transformer", n_heads=2, ffn_dim=200),
    "word_lstm": WordShape("word_lstm"),
}
