"""The opened data of one split, or of one of its sources. Corpora join into mixtures and into phases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from titan.data.sampler.mixture import Mixture
from titan.data.sampler.peers import Peers
from titan.data.sampler.phases import PhasedSampler
from titan.data.sampler.rows import Sampler, TokenSource
from titan.data.sft.templates import Templates
from titan.data.store.watch import WatchedFile
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.runtime.build_cache import fingerprint_of
from titan.spec.record_fields import PhaseFacts
from titan.spec.secrets import redact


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
    weights: tuple[Fraction, ...] = ()  # of the parts
    name: str = ""  # of a single source, as the config gives it
    phases: tuple[tuple[int, "Corpus"], ...] = ()  # the training data that follows, each with its first step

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
        weights=tuple(weight for weight, _ in parts),
    )


def with_phases(first: Corpus, later: Sequence[tuple[int, Corpus]]) -> Corpus:
    """Returns the first phase's corpus with the `later` ones, each with its first step, and with what they all need.

    The description and the fingerprint stay those of the first phase, so that a resume may change a future one.
    """
    if not later:
        return first
    corpora = [first, *(corpus for _, corpus in later)]
    return replace(
        first,
        tokenizer=next((corpus.tokenizer for corpus in corpora if corpus.tokenizer), None),
        needed_vocab_size=max(corpus.needed_vocab_size for corpus in corpora),
        is_streamed=any(corpus.is_streamed for corpus in corpora),
        templates=next((corpus.templates for corpus in corpora if corpus.templates), None),
        stop_ids=tuple(dict.fromkeys(stop_id for corpus in corpora for stop_id in corpus.stop_ids)),
        watched=tuple({file.path: file for corpus in corpora for file in corpus.watched}.values()),
        phases=tuple(later),
    )


def training_sampler(corpus: Corpus, seq_len: int, seed: int, peers: Peers) -> Sampler:
    if not corpus.phases:
        return corpus.tokens.sampler(seq_len, seed, peers)
    sources, weights = _numbered_sources(corpus)
    return PhasedSampler([source.tokens for source in sources], weights, seq_len, seed, peers)


def source_names(corpus: Corpus) -> list[str]:
    """Returns the name for each value of `Sampler.source_of`, or nothing for a run with one source and no phases."""
    return [redact(source.name) for source in _numbered_sources(corpus)[0]] if corpus.parts or corpus.phases else []


def _numbered_sources(corpus: Corpus) -> tuple[list[Corpus], list[dict[int, Fraction]]]:
    """Returns the sources in the order of their first use, and each phase's weights by their index.

    A source is known by its content, under any path. One that a mixture names twice counts as two.
    """
    sources: dict[tuple[str, int], Corpus] = {}
    phases = []
    for phase in [corpus, *(later for _, later in corpus.phases)]:
        seen, weights = Counter[str](), {}
        for weight, source in zip(phase.weights or [Fraction(1)], phase.parts or [phase], strict=True):
            sources.setdefault(key := (source.fingerprint, seen[source.fingerprint]), source)
            weights[list(sources).index(key)] = weight
            seen[source.fingerprint] += 1
        phases.append(weights)
    return list(sources.values()), phases


def phase_facts(corpus: Corpus, last_step: int | None = None) -> list[PhaseFacts]:
    """Describes the phases after the first: all of them, or those that have begun by `last_step`."""
    return [
        {"from_step": step, "data": phase.description, "data_fingerprint": phase.fingerprint}
        for step, phase in corpus.phases
        if last_step is None or step <= last_step
    ]


def changed_phase(saved: list[PhaseFacts], corpus: Corpus, step: int) -> str | None:
    """Describes the first difference between the phases that a run had begun by `step` and those of `corpus`."""
    then, now = ({phase["from_step"]: phase for phase in phases} for phases in (saved, phase_facts(corpus, step)))
    for first in sorted(then.keys() | now.keys()):
        if first not in now:
            return f"its phase from step {first} ({then[first]['data']}) is no longer in training.phases"
        if first not in then:
            return f"it has trained steps {first} to {step} without the new phase from step {first}"
        if then[first]["data_fingerprint"] != now[first]["data_fingerprint"]:
            was, given = (f"{one[first]['data']} [{one[first]['data_fingerprint']}]" for one in (then, now))
            return f"the data of its phase from step {first} was {was} and is now {given}"
    return None
