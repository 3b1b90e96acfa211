"""Keeps validation data out of training. It refuses overlap that remains after shared documents have been left out."""

from pathlib import Path

from titan.data.corpus import Corpus
from titan.data.sampler.holdout import validation_leak_error
from titan.data.sampler.overlap import overlap_fraction
from titan.data.sampler.stored import StoredTokens
from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.spec.files import read_text, write_atomically

# Some overlap is normal: a few percent of web text and code, such as licences, occur many times.
MAX_OVERLAP = 0.25


def require_separate(training: Corpus, validation: Corpus) -> None:
    """Raises if validation uses the training data, one of its files, or too much of its text."""
    for part in training.parts or [training]:
        if part.fingerprint == validation.fingerprint:
            raise validation_leak_error(f"the job trains and validates on {validation.description}")
        digests = {file.digest for file in part.watched}
        for file in validation.watched:
            if file.digest in digests:
                raise validation_leak_error(f"{file.path} is also among the training files")
        overlap = _cached_overlap(part, validation)
        if overlap > MAX_OVERLAP:
            raise validation_leak_error(f"{overlap:.0%} of {validation.description} is also in {part.description}")


def _cached_overlap(training: Corpus, validation: Corpus) -> float:
    """Returns the share of the validation text that is in the training text. Only stored text can be searched."""
    training_tokens, validation_tokens = training.tokens, validation.tokens
    if not (isinstance(training_tokens, StoredTokens) and isinstance(validation_tokens, StoredTokens)):
        return 0.0

    def write(into: Path) -> None:
        write_atomically(into / "share", str(overlap_fraction(training_tokens, validation_tokens)))

    key = fingerprint_of("shared passages", training.fingerprint, validation.fingerprint)
    return float(read_text(build_once(cache_folder() / "files" / key, write) / "share"))
