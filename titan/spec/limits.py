"""The settings that only the decoder can take, refused by name for the other models."""

from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.shapes import WordShape


def check_word_job(config: JobConfig, shape: WordShape) -> None:

    def refuse(broken: object, setting: str, remedy: str) -> None:
        if broken:
            raise ConfigError(f"{setting} does not apply to {shape.name}; {remedy}")

    for kind in ("tensor", "pipeline", "context"):
        degree = getattr(config.parallelism, key := f"{kind}_parallel_degree")
        refuse(degree > 1, f"parallelism.{key}={degree}", "set it to 1, and use the ranks for data parallelism")
    refuse(config.model.converters, 'model.converters=["float8"]', "leave it empty")
    refuse(config.model.document_masking, "model.document_masking=true", "turn it off")
    backend = config.training.attention_backend
    refuse(backend != "auto", f'training.attention_backend="{backend}"', 'use "auto"')
    # These save some operators' results and run the others again, which can then draw other dropout masks.
    mode, option = config.activation_checkpoint.mode, config.activation_checkpoint.selective_ac_option
    refuse(mode == "memory_budget", f'activation_checkpoint.mode="{mode}"', 'use "none", "selective" or "full"')
    refuse(
        mode == "selective" and not option.isdecimal(),
        f'activation_checkpoint.selective_ac_option="{option}"',
        "use n for every n-th layer",
    )
    refuse(
        shape.recurrent and config.compile.covers("model"),
        '"model" in compile.components',
        'compiling would unroll its fused kernel word by word, so set compile.components=["loss"]',
    )
