"""Finds missing data and tokenizers before any rank starts: no torch, no network, no tokenizing."""

from titan.data.sources import configured_sources, is_hub_name
from titan.data.tokenizers.files import local_tokenizer_file, named_tokenizer
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError


def check_inputs(config: JobConfig) -> None:
    training = {source.kind for _, source in configured_sources(config, "train")}
    validation = (
        {source.kind for _, source in configured_sources(config, "validation")} if config.validation.enable else set()
    )
    if "synthetic" in validation and config.validation.steps == -1:
        raise ConfigError("validation.steps=-1 reads the whole set, and synthetic data has no end; give a count")
    tokenizer = named_tokenizer(config)
    is_needed = (training | validation) != {"synthetic"}
    if is_needed and tokenizer and tokenizer != "builtin" and not is_hub_name(tokenizer):
        local_tokenizer_file(tokenizer)
