"""Converts a SentencePiece or tiktoken vocabulary to a `tokenizer.json` that gives the same ids."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from titan.data.tokenizers.settings import GENERIC_CLASS, Settings, added_tokens_by_id
from titan.spec.errors import InputError

SPACE = "\u2581"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROBES = (
    "Hello, world! It's 1984.",
    " a space first,  two inside and one last ",
    "def f(x):\n    return x ** 2\n\n\ty = [1, 22, 333]",
    "naïve café, 日本語, \U0001f999",
)


def hf_files(
    converted: Tokenizer, bos_id: int | None, eos_id: int, encode: Callable[[str], list[int]]
) -> dict[str, bytes]:
    """Returns the files that AutoTokenizer loads. Raises if `converted` differs from the original's `encode`."""
    for text in PROBES:
        if converted.encode(text, add_special_tokens=False).ids != encode(text):
            raise InputError(
                f"as a tokenizer.json, this tokenizer would give other ids for {text!r}; "
                "use a tokenizer.json from its makers"
            )
    bos = None if bos_id is None else converted.id_to_token(bos_id)
    add_markers_to_texts(converted, bos, None)
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "bos_token": bos,
        "eos_token": converted.id_to_token(eos_id),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {
        "tokenizer.json": converted.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }


def add_markers_to_texts(converted: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Sets a post-processor, so that transformers puts these markers around each text that it encodes."""
    markers = [(marker, converted.token_to_id(marker)) for marker in (bos, eos) if marker]
    if markers:
        first = [part for part in (bos, "$A", eos) if part]
        second = [part for part in (bos, "$B", eos) if part]
        converted.post_processor = processors.TemplateProcessing(first, first + second, special_tokens=markers)


def splits_as_qwen(description: dict[str, Any]) -> bool:
    """Whether Qwen's class in transformers gives the ids of this tokenizer.json. It keeps only tokens and merges."""
    steps = [step.get("pattern", step["type"]) for step in splitting_steps(description)]
    return (
        description["model"].get("type") == "BPE"
        and description.get("normalizer") == {"type": "NFC"}
        and steps == [{"Regex": QWEN_PATTERN}, "ByteLevel"]
    )


def splitting_steps(description: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the pre-tokenizers of a tokenizer.json."""
    pre_tokenizer = description.get("pre_tokenizer")
    return pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Derives the BPE merges.

    SentencePiece and tiktoken join any two neighbours that form a piece, lowest rank first.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    # On a tie, the originals take the leftmost pair, which in a run of spaces has the longest left side.
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))


def from_ranks(ranks: Mapping[bytes, int], pattern: str, special_tokens: Sequence[str]) -> Tokenizer:
    """Converts the ranks of a tiktoken file to byte-level BPE."""
    # Byte-level BPE spells a byte as itself if it is visible, else as the next free character from U+0100.
    visible = set(pre_tokenizers.ByteLevel.alphabet())
    hidden = [byte for byte in range(256) if chr(byte) not in visible]
    escapes = {byte: 256 + index for index, byte in enumerate(hidden)}
    vocab = {token.decode("latin-1").translate(escapes): rank for token, rank in ranks.items()}
    converted = Tokenizer(models.BPE(vocab, _merges(vocab), ignore_merges=True))
    converted.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    converted.decoder = decoders.ByteLevel()
    converted.add_special_tokens(list(special_tokens))
    return converted


def from_sentencepiece(model: bytes, settings: Settings, as_llama: bool = False) -> Tokenizer:
    """Converts a BPE or unigram SentencePiece model. `as_llama` says that Llama's class applies to its folder."""
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(model)
    trainer, kinds = proto.trainer_spec, proto.SentencePiece
    if not as_llama:  # Under the generic class, the settings may give a spare piece another name.
        taken = {piece.piece for piece in proto.pieces}
        for token_id, token in added_tokens_by_id(settings).items():
            if token_id < len(proto.pieces) and token not in taken:
                proto.pieces[token_id].piece = token
    unknown_id = next(index for index, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN)
    symbols = sorted((piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    added_tokens: list[str] = []
    if as_llama and trainer.model_type == trainer.BPE:  # Llama's class matches user-defined symbols as added tokens.
        added_tokens, symbols = symbols, []
    if trainer.model_type == trainer.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        converted = Tokenizer(models.Unigram(scores, unknown_id, trainer.byte_fallback))
    elif trainer.model_type == trainer.BPE:
        converted = Tokenizer(
            models.BPE(
                {piece.piece: index for index, piece in enumerate(proto.pieces)},
                _merges({piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}),
                unk_token=proto.pieces[unknown_id].piece,
                fuse_unk=True,
                byte_fallback=trainer.byte_fallback,
                ignore_merges=bool(symbols),
            )
        )
    else:
        raise InputError("only BPE and unigram SentencePiece models can be exported; use a tokenizer.json")
    # A space goes before each run of text between special tokens or, unless it is `legacy`, only before the first.
    prefixed = proto.normalizer_spec.add_dummy_prefix
    once = prefixed and settings.get("legacy") is False
    splits: list[Any] = []
    if once:
        splits.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    if symbols:
        splits.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    if splits:
        converted.pre_tokenizer = pre_tokenizers.Sequence(splits)
    converted.normalizer = _normalizer(proto.normalizer_spec, prefixed and not once)
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        undo.append(decoders.Strip(" ", left=1))
    converted.decoder = decoders.Sequence(undo)
    markers = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    converted.add_special_tokens([AddedToken(marker, normalized=False, special=True) for marker in markers])
    converted.add_tokens([AddedToken(token, normalized=False) for token in added_tokens])
    return converted


def _normalizer(spec: Any, prefixed: bool) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if prefixed:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
