"""Parses an SFT record of any usual shape (messages, ShareGPT, Alpaca, prompt and completion) as a conversation."""

import functools
import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from titan.data.records.columns import COLUMN_SETTING, BadRecord
from titan.data.records.loss_flags import parse_flag, take_record_flag
from titan.data.records.record_file import ExpectedFields
from titan.data.records.turns import (
    CONTENT_KEYS,
    REASONING_KEYS,
    Message,
    decode_structure,
    is_trained,
    messages_of,
    role_of,
    text_of,
    texts_in,
    turns_in,
)

log = logging.getLogger(__name__)

PAIR_SETTINGS = (
    "training.prompt_column and training.answer_column (--prompt-column and --answer-column for `titan prepare`)"
)
# The usual field names, each list in the order of preference.
TURN_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
ANSWER_FIELDS = ("output", "response", "completion", "solution", "answer", "answers", "target", "targets")
_USUAL_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
ROLE_PAIRS = (("user", "assistant"), ("human", "assistant"))
_PAIRS = tuple(dict.fromkeys([*_USUAL_PAIRS, *itertools.product(PROMPT_FIELDS, ANSWER_FIELDS), *ROLE_PAIRS]))
CONTEXT_FIELDS = ("input", "context", "passage")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
# Text under these names belongs to the conversation, so a record is refused if that text would not be read.
_BACKGROUND = ("context", "contexts", "passage", "passages", "document", "documents", "article", "story", "schema")
_REASONING = (*REASONING_KEYS, "rationale", "cot", "complex_cot", "thinking_trajectories")
# Beside turns, an `answer` or a `solution` is the reference that they were checked against.
_PARTS_BESIDE_TURNS = ("instruction", "input", "output", "response", "completion", "history", *_BACKGROUND, *_REASONING)
_PARTS_BESIDE_A_PAIR = (*_PARTS_BESIDE_TURNS, *PROMPT_FIELDS, *ANSWER_FIELDS, "text", "choices", "options", "a", "b")
_FORMATTED = ("prompt", "text", "input")  # may repeat the record, formatted with another trainer's template
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_OPTIONS = "chat_template_kwargs"

Fields = dict[str, Any]


class Conversation(NamedTuple):
    """The input of a chat template."""

    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # more variables for the template
    label: Any = None  # the record's "label" field, unless that is a boolean loss flag

    @property
    def answers(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def is_empty(self) -> bool:
        """Whether it has no answer to train on."""
        return not any(is_trained(one) and (one["content"].strip() or "tool_calls" in one) for one in self.answers)

    def hash(self) -> int:
        """Returns a hash of the roles and texts. It does not depend on the record's shape or on the template."""
        return xxhash.xxh3_64_intdigest(ascii([(one["role"], one["content"]) for one in self.messages]).encode())


def conversation_of(
    record: Any, column: str | None = None, has_arrow_nulls: bool = False, pair: tuple[str, str] | None = None
) -> Conversation:
    """Parses one record. The user may name the `column` of turns, or the `pair` of prompt and answer columns.

    `has_arrow_nulls` says that Arrow has given each object the keys of all others, with null values.
    """
    if isinstance(record, list):
        return Conversation(messages_of(record, "the record", has_arrow_nulls))
    if not isinstance(record, dict):
        raise BadRecord(
            'the record is not an object; write it as {"messages": [{"role": "user", "content": "..."}, ...]}'
        )
    fields = {field_name(name): None if _is_nan(value) else value for name, value in record.items()}
    if len(fields) < len(record):
        raise BadRecord("two fields differ only in case or in spaces, so one would be lost; keep one")
    shape = _named_shape(fields, column, pair) if column or pair else _guessed_shape(fields)
    # Each step takes what it reads out of `fields`.
    if len(shape) == 1:
        messages = messages_of(decode_structure(fields.pop(shape[0]), shape[0]) or [], shape[0], has_arrow_nulls)
    else:
        messages = _take_exchanges(fields, shape[0], shape[1], has_arrow_nulls)
    _take_system(fields, messages)
    tools, options = _take_tools(fields, has_arrow_nulls), _take_options(fields, has_arrow_nulls)
    if not take_record_flag(fields):
        messages = [one | {"weight": 0} if one["role"] == "assistant" else one for one in messages]
    if messages and not (column or pair):
        _refuse_unread_parts(fields, shape, messages)
    _log_unread_fields(shape, tuple(fields)[:20])
    return Conversation(messages, tools, options, parse_flag(fields.get("label")))


def expected_fields(named_columns: list[str]) -> ExpectedFields:
    """Returns what a file reader must know about records of conversations, given the columns that the user named."""
    usual_columns = [*TURN_FIELDS, *PROMPT_FIELDS, *ANSWER_FIELDS, *(answer for _, answer in ROLE_PAIRS)]
    holding_text = {*CONTENT_KEYS, *REASONING_KEYS, *PROMPT_FIELDS, *ANSWER_FIELDS, *CONTEXT_FIELDS, *SYSTEM_FIELDS}
    return ExpectedFields(named_columns or usual_columns, holding_text | set(map(field_name, named_columns)))


def field_name(name: str) -> str:
    """Returns the form in which field names are compared."""
    return name.strip().casefold()


def _is_nan(value: Any) -> bool:
    """Whether the value is NaN, which is how pandas writes an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [])


def _named_shape(fields: Fields, column: str | None, pair: tuple[str, str] | None) -> tuple[str, ...]:
    """Returns the fields that the user named, and checks that the record has them."""
    shape = tuple(map(field_name, pair or (column or "",)))
    if len(set(shape)) < len(shape):
        raise BadRecord(f"{shape[0]!r} is named as both the prompt and the answer; correct {PAIR_SETTINGS}")
    for name in shape:
        if name not in fields:
            setting = PAIR_SETTINGS if pair else COLUMN_SETTING
            raise BadRecord(f"there is no {name!r} (the fields are {_names(fields)}); correct the record, or {setting}")
    if not pair and "prompt" in fields and shape[0] != "prompt" and _is_only_an_answer(fields[shape[0]], shape[0]):
        return "prompt", shape[0]
    return shape


def _guessed_shape(fields: Fields) -> tuple[str, ...]:
    """Returns the fields that hold the conversation. In a table of mixed shapes, the other shapes' fields are empty."""
    present = _shapes_among(tuple(fields))
    if not present:
        raise BadRecord(
            f"the record is not a conversation (its fields are {_names(fields)}); name the fields of its prompt and "
            f"its answer with {PAIR_SETTINGS}, or its list of turns with {COLUMN_SETTING}"
        )
    shape = max(present, key=lambda shape: (_is_filled(fields[shape[-1]]), _is_filled(fields[shape[0]])))
    answer = next((name for name in ANSWER_FIELDS if _is_filled(fields.get(name))), None)
    if len(shape) == 1 and answer and (turns := turns_in(fields[shape[0]], shape[0])) and _ends_in_a_question(turns):
        return shape[0], answer
    return shape


@functools.lru_cache(maxsize=256)
def _shapes_among(names: tuple[str, ...]) -> list[tuple[str, ...]]:
    shapes: list[tuple[str, ...]] = [*((name,) for name in TURN_FIELDS), *_PAIRS]
    return [shape for shape in shapes if all(name in names for name in shape)]


def _names(fields: Fields) -> str:
    return ", ".join(repr(name[:40]) for name in list(fields)[:20]) or "none"


def _ends_in_a_question(turns: list[Any]) -> bool:
    return isinstance(turns[-1], dict) and role_of(turns[-1]) == "user"


def _is_only_an_answer(value: Any, name: str) -> bool:
    """Whether the field lacks the prompt. Under 'chosen', preference data has an answer or the whole conversation."""
    if turns := turns_in(value, name):
        return isinstance(turns[0], dict) and role_of(turns[0]) == "assistant"
    return isinstance(value, str)


@functools.lru_cache(maxsize=256)
def _log_unread_fields(read: tuple[str, ...], unread: tuple[str, ...]) -> None:
    if unread:
        log.info(
            "In records with %s, these fields are not read: %s", *(", ".join(map(repr, n)) for n in (read, unread))
        )


def _take_exchanges(fields: Fields, question: str, answer: str, has_arrow_nulls: bool) -> list[Message]:
    """Removes the prompt, the answer and any history from `fields`, and returns them as messages."""
    asked, answered = fields.pop(question), fields.pop(answer)
    if isinstance(answered, dict) and isinstance(answered.get("text"), list):  # as in SQuAD: each of them is right
        answered = next(iter(answered["text"]), None)
    if answered in (None, []):
        return []
    # Answers inside a prompt are only context, and do not count in the loss.
    prompt = _messages_of_side(asked, question, "user", has_arrow_nulls, trained=False)
    if len(prompt) == 1 and prompt[0]["role"] == "user":
        prompt[0]["content"] = _take_context(fields, question, prompt[0]["content"])
    return (
        _take_history(fields, has_arrow_nulls)
        + prompt
        + _messages_of_side(answered, answer, "assistant", has_arrow_nulls)
    )


def _messages_of_side(value: Any, name: str, role: str, has_arrow_nulls: bool, trained: bool = True) -> list[Message]:
    """Converts a prompt or an answer, which is a text, a list of content parts, or a list of turns."""
    if turns := turns_in(value, name):
        return messages_of(turns, name, has_arrow_nulls, trained)
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        return messages_of([{"role": role, "content": value}], name, has_arrow_nulls)
    return [{"role": role, "content": text_of(value, name)}]


def _take_context(fields: Fields, question: str, asked: str) -> str:
    """Returns the prompt with the record's instruction before it and its input after it, separated by blank lines."""

    def take(name: str) -> str:
        value = fields.pop(name, None)
        items = value if isinstance(value, list) else [value]
        text = "\n\n".join(text_of(item, name) for item in items if item is not None)
        # A finished prompt often contains these fields already. Alpaca's input is always added.
        is_copy = text.strip() in asked and not (question == "instruction" and name in CONTEXT_FIELDS)
        return "" if is_copy else text

    inputs = ("question", "query", *CONTEXT_FIELDS) if question == "instruction" else CONTEXT_FIELDS
    parts = [take("instruction"), asked, *map(take, inputs)]
    return "\n\n".join(filter(str.strip, parts)) or asked


def _take_history(fields: Fields, has_arrow_nulls: bool) -> list[Message]:
    history = decode_structure(fields.pop("history", None), "history") or []
    if turns := turns_in(history, "history"):
        return messages_of(turns, "history", has_arrow_nulls)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("'history' should be a list of [question, answer] pairs; repair or remove it")
    sides = (side for pair in history for side in zip(pair, ("user", "assistant"), strict=True))
    return [message for value, role in sides for message in _messages_of_side(value, "history", role, has_arrow_nulls)]


def _take_system(fields: Fields, messages: list[Message]) -> None:
    for name in SYSTEM_FIELDS:
        if (system := text_of(fields.pop(name, None) or "", name)) and messages:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                raise BadRecord(f"{name!r} differs from the system turn; keep one of them")


def _take_tools(fields: Fields, has_arrow_nulls: bool) -> list[Any] | None:
    tools = decode_structure(fields.pop("tools", None), "tools", has_arrow_nulls)
    if not isinstance(tools, list | None):
        raise BadRecord("'tools' is not a list; repair or remove it")
    functions = fields.get("functions")  # OpenAI's older name, and an ordinary one for metadata about code
    if not tools and isinstance(functions, list) and all(isinstance(one, dict) and "name" in one for one in functions):
        tools = [
            {"type": "function", "function": one}
            for one in decode_structure(fields.pop("functions"), "functions", has_arrow_nulls)
        ]
    return tools or None


def _take_options(fields: Fields, has_arrow_nulls: bool) -> dict[str, Any]:
    options = decode_structure(fields.pop(_OPTIONS, None), _OPTIONS, has_arrow_nulls) or {}
    if not isinstance(options, dict):
        raise BadRecord(f"{_OPTIONS!r} is not an object; repair or remove it")
    if isinstance(thinks := parse_flag(fields.get("enable_thinking")), bool):
        options = {"enable_thinking": thinks} | options
        del fields["enable_thinking"]
    documents = fields.get("documents")
    if isinstance(documents, list) and documents and all(isinstance(one, dict) and "text" in one for one in documents):
        options = {"documents": decode_structure(fields.pop("documents"), "documents", has_arrow_nulls)} | options
    return options


def _refuse_unread_parts(fields: Fields, shape: tuple[str, ...], messages: list[Message]) -> None:
    """Refuses a field that is not read although its name says that it is part of the conversation.

    A single word may be a tag, and is allowed.
    """
    if media := next((name for name in _MEDIA if _is_filled(fields.get(name))), None):
        raise BadRecord(
            f"the record has {media!r}, and titan trains on text only; to train without it, remove the field, or say "
            f"what is to be read with {COLUMN_SETTING if len(shape) == 1 else PAIR_SETTINGS}"
        )
    names = _PARTS_BESIDE_TURNS if len(shape) == 1 else _PARTS_BESIDE_A_PAIR
    if not (unread := [name for name in fields if name in names and fields[name]]):
        return
    read = " ".join(" ".join(texts_in(messages)).split())
    questions = [" ".join(one["content"].split()) for one in messages if one["role"] == "user"]
    for name in unread:
        turns = turns_in(fields[name], name)
        texts = texts_in([one["content"] for one in messages_of(turns, name, True)] if turns else fields[name])
        texts = [" ".join(text.split()) for text in texts]
        is_tag = len(texts) == 1 and " " not in texts[0] and texts[0].isascii()
        is_formatted = name in _FORMATTED and any(questions[-1:] and questions[-1][:40] in text for text in texts)
        if not (is_tag or is_formatted or all(text in read for text in texts)):
            settings = COLUMN_SETTING if len(shape) == 1 else PAIR_SETTINGS
            raise BadRecord(
                f"the text of {name!r} is not in {' or '.join(map(repr, shape))}, so the model would never see it; "
                f"move it there, or say what is to be read with {settings}"
            )
