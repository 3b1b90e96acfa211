"""The task's fixed values. Runs are judged by them; a log never takes a measurement or a setting from here.

They come from `small_llm_pretraining/nemo` in mlcommons/training, and from the `mlperf-logging` package.
"""

from titan.spec.shapes import DecoderShape, RopeScaling

USAGE, RULESET, BENCHMARK, DIVISION = "training", "6.1.0", "llama31_8b", "closed"
NOTICE = "Unofficial: MLCommons has not reviewed or verified these results."

RUNS = 10
TARGET_LOSS = 3.3
SEQUENCES_BETWEEN_VALIDATIONS = 12_288
END_RATE_FACTOR = 0.1
SHAPE = DecoderShape(
    dim=4096,
    n_layers=32,
    n_heads=32,
    n_kv_heads=8,
    ffn_dim=14_336,
    vocab_size=128_256,
    rope_theta=500_000.0,
    rope_scaling=RopeScaling(8.0),
)
# Megatron spares every parameter with one dimension from weight decay. In this model, those are the norms.
NO_DECAY = frozenset({"layers.*.attention_norm.weight", "layers.*.ffn_norm.weight", "norm.weight"})
# Each is the common prefix of a .bin and an .idx file.
DATA_FILES = {
    "training.dataset_path": "c4-train.en_6_text_document",
    "validation.dataset_path": "c4-validation-91205-samples.en_text_document",
}
DATA_URL = "https://training.mlcommons-storage.org"


def names_data_file(key: str, path: str | None) -> bool:
    """Whether `path`, the value of `key`, names the reference's file. It does not look at the contents."""
    return (path or "").rpartition("/")[2].removesuffix(".bin") == DATA_FILES[key]
