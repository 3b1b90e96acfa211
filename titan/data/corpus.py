"""The opened data of one split, or of one of its sources."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from titan.data.sampler.mixture import Mixture
from titan.data.sampler.rows import TokenSource
from titan.data.sft.templates import Templates
from titan.data.store.watch import WatchedFile
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.runtime.build_cache import fingerprint_of


@dataclass(frozen=True)
class Corpus:
    """The tokens of one split, and what a run needs to know about them."""

    tokens: TokenSource
    description: str
    fingerprint: str  # of the content and the tokenizer, not of any path
    tokenizer: Tokenizer | None
    n_tokens: int | None  # None for a stream and for synthetic data
    needed_vocab_size: int
    is_endless: bool = False
    is_streamed: bool = False  # wholly or in part
    is_chat: bool = False  # SFT conversations, packed into rows with a loss mask
    masks_documents: bool = False  # whether its batches get document ids, so that attention stays within documents
    n_rows: int | None = None  # in one epoch of conversations
    templates: Templates | None = None
    stop_ids: tuple[int, ...] = ()  # the special tokens that end its answers
    hashes: np.ndarray | None = None  # of the source's documents, if it has an index of them
    watched: tuple[WatchedFile, ...] = ()  # the files that must not change during the run
    parts: tuple["Corpus", ...] = ()  # of a mixture

    @property
    def document_start_id(self) -> int | None:
        """The id that starts each document, if there is one."""
        return self.tokenizer.bos_id if self.tokenizer and self.tokenizer.adds_bos else None

    @property
    def document_end_id(self) -> int | None:
        """The id that ends each document. It is set only if there is no `document_start_id`."""
        tokenizer = self.tokenizer
        return tokenizer.eos_id if tokenizer and tokenizer.adds_eos and self.document_start_id is None else None


def mix(parts: list[tuple[Fraction, Corpus]], tokenizer: Tokenizer | None) -> Corpus:
    total = sum(weight for weight, _ in parts)
    corpora = tuple(corpus for _, corpus in parts)
    counts = [corpus.n_tokens for corpus in corpora]
    return Corpus(
        tokens=Mixture([(weight, corpus.tokens) for weight, corpus in parts]),
        description=" + ".join(f"{float(weight / total):.1%} {corpus.description}" for weight, corpus in parts),
        fingerprint=fingerprint_of([(str(weight / total), corpus.fingerprint) for weight, corpus in parts]),
        tokenizer=tokenizer,
        n_tokens=None if None in counts else sum(filter(None, counts)),
        needed_vocab_size=max(corpus.needed_vocab_size for corpus in corpora),
        is_endless=any(corpus.is_endless for corpus in corpora),
        is_streamed=any(corpus.is_streamed for corpus in corpora),
        is_chat=corpora[0].is_chat,
        templates=next((corpus.templates for corpus in corpora if corpus.templates), None),
        stop_ids=tuple(dict.fromkeys(stop_id for corpus in corpora for stop_id in corpus.stop_ids)),
        watched=tuple(file for corpus in corpora for file in corpus.watched),
        parts=corpora,
    )
