"""Checks the data settings before any rank starts. It needs no torch, and downloads and tokenizes no data."""

from titan.data.sources.resolve import Source, Split, configured_sources, is_hub_name, origin_of
from titan.data.sources.skipped_files import check_skipped_files
from titan.data.tokenizers.files import local_tokenizer_file, named_tokenizer
from titan.spec.config import SYNTHETIC_LANGUAGE, JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import in_phase
from titan.spec.phases import naming_phase


def check_inputs(config: JobConfig, splits: list[Split] | None = None) -> None:
    """Raises if the data or the tokenizer of the job is missing or does not fit its settings.

    `splits` defaults to those that the job reads.
    """
    if splits is None:
        check_validation_data(config)
    splits = splits or (["train", "validation"] if config.validation.enable else ["train"])
    kinds = {}
    for split in splits:
        origin = origin_of(config, split)
        sources = [source for _, source in configured_sources(config, origin, fetch=False)]
        check_source_kinds(config, origin, sources)
        kinds[split] = {source.kind for source in sources}
    for phase in config.training.phases if "train" in splits else ():
        with naming_phase(phase):
            check_inputs(in_phase(config, phase), ["train"])
    if "synthetic" in kinds.get("validation", ()) and config.validation.reads_all:
        raise ConfigError("validation.steps=-1 reads the whole set, and synthetic data has no end; give a count")
    tokenizer = named_tokenizer(config)
    is_needed = set().union(*kinds.values()) != {"synthetic"}
    if is_needed and tokenizer and tokenizer != "builtin" and not is_hub_name(tokenizer):
        local_tokenizer_file(tokenizer)


def check_validation_data(config: JobConfig) -> None:
    """Refuses a job that trains on the user's data and would validate on the default, the builtin text."""
    validation = config.validation
    if validation.enable and config.trains_on_own_data and not (validation.names_data or validation.holdout):
        raise ConfigError(
            "this job trains on its own data and names none for validation; set validation.dataset_path or "
            "validation.holdout, or validation.enable=false. The path may be the same folder, if that has a validation "
            "split; the holdout is a share of the training documents, such as 0.02"
        )


def check_source_kinds(config: JobConfig, split: Split, sources: list[Source]) -> None:
    """Refuses a kind of source that cannot do what the settings ask, such as a stream with `training.epochs`."""
    training, share = config.training, config.validation.holdout
    if split == "train" and training.epochs and len(sources) > 1:
        raise ConfigError(
            f"training.epochs={training.epochs:g} does not apply to training.mixture, whose weights give each source "
            "epochs of its own; set training.steps, or name all the files in training.dataset_path, as a folder or glob"
        )
    for source in sources:
        check_skipped_files(source, training.max_left_out)
        if config.is_chat and (source.kind in ("builtin", "tokens") or source.name == SYNTHETIC_LANGUAGE):
            remedy = "training.dataset_path" if split == "train" else "validation.dataset_path or validation.holdout"
            what = "the builtin text" if source.kind == "builtin" else f"{source.name}, which holds ids,"
            raise ConfigError(f'training.dataset_format="chat" needs conversations, and {what} has none; set {remedy}')
        if split == "train" and share and source.kind in ("synthetic", "tokens"):
            raise ConfigError(
                f"validation.holdout={share:g} sets documents aside, and {source.name} has ids without a list of "
                "documents; set it to 0, and name other data in validation.dataset_path"
            )
        is_endless = source.kind == "synthetic" or (source.kind == "hub" and not config.is_chat)
        if split == "train" and training.epochs and is_endless:
            copy = ", or train on a copy from `titan prepare --out`" if source.kind == "hub" else ""
            raise ConfigError(
                f"training.epochs={training.epochs:g} needs data of a known length, which {source.name} is not; "
                f"set training.steps{copy}"
            )
