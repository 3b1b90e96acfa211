"""One record in any of the usual shapes, as the messages that a chat template takes."""

import functools
import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from titan.data.text.records import COLUMN_SETTING, BadRecord

log = logging.getLogger(__name__)

TURN_FIELDS = ("messages", "conversations", "conversation")
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_CONTEXT_FIELDS = ("input", "context")  # of an instruction
_SYSTEM_FIELDS = ("system", "system_prompt")
_TRAINING_FLAGS = ("weight", "train", "training", "loss_mask")  # of a turn, as different trainers call it
_OPTIONS = "chat_template_kwargs"
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # more variables for the template

    @property
    def answers(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to learn from."""
        return not any(is_trained(one) and (one["content"].strip() or "tool_calls" in one) for one in self.answers)

    def hash(self) -> int:
        """The same in every shape of record, and under every template."""
        return xxhash.xxh3_64_intdigest(ascii([(one["role"], one["content"]) for one in self.messages]).encode())


def is_trained(answer: Message) -> bool:
    return all(answer.get(flag, 1) for flag in _TRAINING_FLAGS)


def conversation_of(record: Any, column: str | None = None, padded: bool = False) -> Conversation:
    """`column` holds the turns. In a `padded` record, Arrow has given each object the keys of all others, as nulls."""
    if isinstance(record, list):
        return Conversation(_messages(record, "the record", padded))
    if not isinstance(record, dict):
        raise BadRecord('the record is no object; write it as {"messages": [{"role": "user", "content": "..."}, ...]}')
    fields = {name.strip().casefold(): None if _is_nan(value) else value for name, value in record.items()}
    if len(fields) < len(record):
        raise BadRecord("two fields differ only in case or in spaces, so one would be lost; keep one")
    shape, unread = _shape(fields, column), dict(fields)
    if len(shape) == 1:
        messages = _messages(_decoded(unread.pop(shape[0]), shape[0]) or [], shape[0], padded)
    else:
        messages = _exchanges(unread, shape[0], shape[1], padded)
    for name in _SYSTEM_FIELDS:
        if (system := _text(unread.pop(name, None) or "", name)) and messages:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                raise BadRecord(f"{name!r} differs from the system turn; keep one of them")
    tools, options = (_decoded(unread.pop(name, None), name, padded) for name in ("tools", _OPTIONS))
    if not (isinstance(tools, list | None) and isinstance(options, dict | None)):
        raise BadRecord(f"'tools' should be a list and {_OPTIONS!r} an object; repair or remove them")
    _announce(shape, tuple(unread)[:20])
    return Conversation(messages, tools or None, options or {})


def _is_nan(value: Any) -> bool:
    """That is how pandas writes an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def _shape(fields: Mapping[str, Any], column: str | None) -> tuple[str, ...]:
    """The fields that hold the conversation. In a table of several shapes, those of the others are empty."""
    shapes: list[tuple[str, ...]] = [*((name,) for name in TURN_FIELDS), *PAIRS]
    if column:
        named = column.strip().casefold()
        shapes = [("prompt", named) if "prompt" in fields and _is_only_an_answer(fields.get(named)) else (named,)]
    if present := [shape for shape in shapes if all(name in fields for name in shape)]:
        return next((shape for shape in present if fields[shape[-1]]), present[0])
    names = ", ".join(repr(name[:40]) for name in list(fields)[:20]) or "none"
    if column:
        raise BadRecord(f"there is no {column!r} (the fields are {names}); correct the record, or {COLUMN_SETTING}")
    raise BadRecord(
        f"the record is no conversation (its fields are {names}); give it 'messages', 'conversations', 'prompt' and "
        f"'completion', or 'instruction' and 'output', or name its list of turns with {COLUMN_SETTING}"
    )


def _is_only_an_answer(value: Any) -> bool:
    """Preference data has either that or the whole conversation under 'chosen'."""
    if isinstance(value, str):
        return not re.match(r"\s*\[\s*\{", value)
    return isinstance(value, list) and bool(value) and _message(value[0], padded=False)["role"] == "assistant"


@functools.lru_cache(maxsize=256)
def _announce(read: tuple[str, ...], unread: tuple[str, ...]) -> None:
    if unread:
        log.info(
            "In records with %s, these fields are not read: %s", *(", ".join(map(repr, n)) for n in (read, unread))
        )


def _exchanges(fields: dict[str, Any], question: str, answer: str, padded: bool) -> list[Message]:
    """Takes what it reads out of `fields`."""
    asked, answered = fields.pop(question), fields.pop(answer)
    if answered is None:
        return []
    if question == "instruction":
        context = [_text(fields.pop(name, None) or "", name) for name in _CONTEXT_FIELDS]
        asked = "\n\n".join(filter(str.strip, [_text(asked, question), *context]))
    history = _decoded(fields.pop("history", None), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("'history' should be a list of [question, answer] pairs; repair or remove it")
    sides = [(value, "history") for pair in history for value in pair] + [(asked, question), (answered, answer)]
    messages = []
    for place, (value, name) in enumerate(sides):
        if isinstance(value, list):
            messages += _messages(value, name, padded)
        else:
            messages.append({"role": ("user", "assistant")[place % 2], "content": _text(value, name)})
    return messages


def _messages(turns: Any, name: str, padded: bool) -> list[Message]:
    if not isinstance(turns, list):
        raise BadRecord(f'{name!r} is no list of turns; write it as [{{"role": "user", "content": "..."}}, ...]')
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn, padded))
        except BadRecord as problem:
            raise BadRecord(f"in turn {number}, {problem}") from None
    return messages


def _message(turn: Any, padded: bool) -> Message:
    if not isinstance(turn, dict) or not ({"content", "value", "tool_calls"} & turn.keys()):
        raise BadRecord("there is no content; give each turn 'role' and 'content', or 'from' and 'value'")
    rest = {key: value for key, value in turn.items() if value is not None}
    said, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if (role := _ROLES.get(spelt := str(said).strip().casefold())) is None:
        raise BadRecord(f"the role {said!r:.40} is unknown; use one of {', '.join(_ROLES)}")
    for flag in _TRAINING_FLAGS:
        if rest.get(flag, 1) not in (0, 1):
            raise BadRecord(f"the {flag} is {rest[flag]!r:.40}; use 1 or true to train on an answer, or 0 or false")
    if "function_call" in rest:
        rest["tool_calls"] = [rest.pop("function_call")]
    if spelt == "function_call":
        rest["tool_calls"], content = content, None
    if calls := _decoded(rest.pop("tool_calls", None), "tool_calls", padded):
        rest["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if role in ("tool", "ipython") and isinstance(content, dict):
        content = json.dumps(_decoded(content, "content", padded), ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = "".join(map(_part, content))
    return {
        "role": role,
        "content": _text("" if content is None and role == "assistant" else content, "content"),
    } | rest


def _part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") != "text":
        raise BadRecord('the content has a part that is not {"type": "text", "text": "..."}; titan trains on text only')
    return _text(part.get("text"), "text")


def _call(call: Any) -> dict[str, Any]:
    """With its arguments as an object: a template would encode a string of JSON a second time."""
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    if not isinstance(call, dict) or not isinstance(function := call["function"], dict) or not function.get("name"):
        raise BadRecord('a tool call has no name; write it as {"function": {"name": "...", "arguments": {...}}}')
    return call | {"function": function | {"arguments": _decoded(function.get("arguments"), "arguments") or {}}}


def _decoded(value: Any, name: str, padded: bool = False) -> Any:
    """A list or an object, which may be stored as a string of JSON."""
    if not isinstance(value, str):
        return _without_nulls(value) if padded else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{name!r} is text, but not valid JSON ({error}); write it with json.dumps") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise BadRecord(f"{name!r} is {found}, not text; write it as a string")
    return value
