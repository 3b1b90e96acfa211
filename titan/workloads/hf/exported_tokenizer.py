"""Chooses and writes the tokenizer of an export, with the chat template of the run."""

from pathlib import Path

from titan.checkpoint.manifest import Checkpoint
from titan.data.sft.templates import templates_in
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.same_ids import gives_same_ids
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.errors import InputError


def choose_tokenizer(checkpoint: Checkpoint, named: str | None, vocab_size: int) -> Tokenizer | None:
    """Returns the `named` tokenizer, or else the checkpoint's. None for a run on token files that had none."""
    own = load_tokenizer(checkpoint.tokenizer_folder, vocab_size) if checkpoint.manifest.tokenizer else None
    if not named:
        return own
    tokenizer = load_tokenizer(named, vocab_size)
    if own and not gives_same_ids(own, tokenizer):
        raise InputError(
            f"--tokenizer {named} gives other ids than the tokenizer with which {checkpoint.folder} was trained; "
            "remove the option"
        )
    if own is None and any(
        tokenizer.token_bytes()[vocab_size:]
    ):  # Only special tokens may lie past the model's vocabulary.
        raise InputError(
            f"tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} ids, and the model only {vocab_size:,}; give the "
            "one that made the training data"
        )
    return tokenizer


def write_tokenizer(tokenizer: Tokenizer, checkpoint: Checkpoint, folder: Path) -> None:
    """Writes the tokenizer and the checkpoint's chat template into the export's `folder`."""
    saved = checkpoint.manifest
    is_chat = saved.config["training"]["dataset_format"] == "chat"
    templates = templates_in(checkpoint.tokenizer_folder, "the checkpoint")
    if is_chat and templates and not saved.stop_ids:
        raise InputError(
            f"{checkpoint.folder} was trained with a chat template that ends no answer with a stop token, so the "
            "exported model would never stop; give it as checkpoint.initial_load_path to a run with a template that "
            'has one, such as training.chat_template="plain", and export that'
        )
    tokenizer.export_hf(folder)
    if templates:
        templates.save(folder)
