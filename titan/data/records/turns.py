"""Converts the turns of the usual data formats (OpenAI, ShareGPT and others) to the messages of a chat template."""

import ast
import json
import re
from typing import Any

from titan.data.records.columns import BadRecord, pandas_hint
from titan.data.records.loss_flags import take_turn_flag

Message = dict[str, Any]

# The keys under which a turn may have its reasoning. A converted message uses the first.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "think", "analysis")
CONTENT_KEYS = ("content", "value", "text")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = ("image", "audio", "video", "input_", "tool_")  # prefixes of the types of parts that are not text
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("question", "answer"))
# A Python string, or the gap between two objects that numpy prints without a comma.
_STRING_OR_GAP = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?<=\})(\s+)(?=\{)""")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_PYTHON_ROLE = re.compile(rf"'(role|from)': '({'|'.join(_ROLES)})'")


def is_trained(answer: Message) -> bool:
    """Whether an assistant message counts in the loss."""
    return bool(answer.get("weight", 1))


def messages_of(turns: Any, name: str, has_arrow_nulls: bool, trained: bool = True) -> list[Message]:
    """Converts the list of turns in the field `name`. `trained` applies to answers without a loss flag of their own."""
    if not isinstance(turns, list):
        raise BadRecord(f'{name!r} is not a list of turns; write it as [{{"role": "user", "content": "..."}}, ...]')
    messages = []
    for number, turn in enumerate(_with_roles(turns), 1):
        try:
            messages.append(_message(turn, has_arrow_nulls, trained))
        except BadRecord as problem:
            raise BadRecord(f"in turn {number}, {problem}") from None
    return messages


def _with_roles(turns: list[Any]) -> list[Any]:
    """Converts exchanges without roles, such as {"input": ..., "output": ...}, to pairs of turns."""
    for question, answer in _EXCHANGES:
        if turns and all(isinstance(turn, dict) and turn.keys() == {question, answer} for turn in turns):
            sides = (("user", question), ("assistant", answer))
            return [{"role": role, "content": turn[key]} for turn in turns for role, key in sides]
    return turns


def turns_in(value: Any, name: str) -> list[Any] | None:
    """Returns the turns in a prompt or an answer, also if they are stored as a string. None for plain content."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        try:
            value = decode_structure(value, name)
        except BadRecord:
            if _PYTHON_ROLE.search(value):  # turns, in a form that cannot be read
                raise
    elif isinstance(value, dict):
        value = [value]
    return value if isinstance(value, list) and any(map(_is_turn, value)) else None


def is_structured(value: Any) -> bool:
    """Whether decoded JSON holds turns or content parts, as opposed to a text that happens to be valid JSON."""
    items = value if isinstance(value, list) else [value]
    kinds = (str(item.get("type")) for item in items if isinstance(item, dict))
    return any(map(_is_turn, items)) or any(kind.startswith(_TEXT_PARTS + _OTHER_PARTS) for kind in kinds)


def role_of(turn: dict[str, Any]) -> str | None:
    """Returns the standard name of the turn's role, or None if the role is unknown."""
    return _ROLES.get(str(turn.get("role") or turn.get("from")).strip().casefold())


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and bool(role_of(item)) and any(key in item for key in (*CONTENT_KEYS, "tool_calls"))


def _message(turn: Any, has_arrow_nulls: bool, trained: bool) -> Message:
    """Converts one turn. Keys that titan does not know are passed on to the template."""
    no_content = "there is no content; give each turn 'role' and 'content', or 'from' and 'value'"
    if not isinstance(turn, dict):
        raise BadRecord(no_content)
    rest = {key: value for key, value in turn.items() if value is not None}
    role, stated_role = role_of(rest), rest.pop("role", rest.pop("from", None))
    if role is None:
        raise BadRecord(f"the role {stated_role!r:.40} is unknown; use one of {', '.join(_ROLES)}")
    flag = take_turn_flag(rest)
    if flag and role != "assistant":
        raise BadRecord(f"a {role} turn is marked as trained, and titan trains only answers; remove the mark")
    content = _take_one(rest, (*CONTENT_KEYS, "refusal"))
    reasoning = _take_one(rest, REASONING_KEYS) if role == "assistant" else None
    calls = _take_calls(rest, has_arrow_nulls)
    if str(stated_role).strip().casefold() == "function_call":
        calls, content = calls + _calls(content, has_arrow_nulls), None
    is_blank_answer = role == "assistant" and not rest  # Arrow's null content arrives as no key
    if content is None and not (calls or reasoning or is_blank_answer or any(key in turn for key in CONTENT_KEYS)):
        raise BadRecord(no_content)
    if role in ("tool", "ipython") and isinstance(content, dict | list) and not is_structured(content):
        content = json.dumps(decode_structure(content, "content", has_arrow_nulls), ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content, thoughts = _joined_parts(content, role)
        reasoning = text_of(reasoning or "", "reasoning") + thoughts
    if content is None and role == "assistant":
        content = ""
    message: Message = {"role": role, "content": text_of(content, "content")}
    if reasoning and text_of(reasoning, "reasoning").strip():
        message[REASONING_KEYS[0]] = text_of(reasoning, "reasoning")
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and not (trained if flag is None else flag):
        message["weight"] = 0
    return message | rest


def _take_one(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Removes all `names`, which are synonyms, from `fields`, and returns their value. Raises if they disagree."""
    given = {name: fields.pop(name) for name in names if name in fields}
    filled = [name for name, value in given.items() if value != ""] or list(given)
    for other in filled[1:]:
        if given[other] != given[filled[0]]:
            raise BadRecord(f"{filled[0]!r} and {other!r} differ, so one would be lost; keep one")
    return given[filled[0]] if filled else None


def _joined_parts(parts: list[Any], role: str) -> tuple[str, str]:
    """Joins a list of content parts. Returns the visible text and the reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        fields = {"text": part} if not isinstance(part, dict) else {k: v for k, v in part.items() if v is not None}
        kind = fields.get("type", "text")
        is_reasoning = kind in REASONING_KEYS and role == "assistant"
        if not (is_reasoning or kind in _TEXT_PARTS):
            raise BadRecord(
                f"the content has a part of the type {kind!r:.40}, and titan trains on text only; write each part as "
                '{"type": "text", "text": "..."}, and tool calls under \'tool_calls\''
            )
        if take_turn_flag(fields) not in (None, role == "assistant"):
            raise BadRecord("a part has its own loss flag, and titan trains whole answers; put the flag on the turn")
        text = text_of(_take_one(fields, (*CONTENT_KEYS, *REASONING_KEYS)), "text")
        (thoughts if is_reasoning else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _take_calls(turn: dict[str, Any], has_arrow_nulls: bool) -> list[dict[str, Any]]:
    return _calls(turn.pop("tool_calls", None), has_arrow_nulls) or _calls(
        turn.pop("function_call", None), has_arrow_nulls
    )


def _calls(value: Any, has_arrow_nulls: bool) -> list[dict[str, Any]]:
    calls = decode_structure(value, "tool_calls", has_arrow_nulls) or []
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    """Converts a tool call to OpenAI's form. Its arguments stay an object or a JSON string, since templates differ."""
    if isinstance(call, dict) and "function" not in call:
        call = {"function": call} | {key: call[key] for key in ("id",) if key in call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRecord('a tool call has no name; write it as {"function": {"name": "...", "arguments": {...}}}')
    function = dict(function)
    arguments = _take_one(function, ("arguments", "parameters", "args", "input"))
    return {"type": "function"} | call | {"function": function | {"arguments": arguments or {}}}


def decode_structure(value: Any, name: str, has_arrow_nulls: bool = False) -> Any:
    """Returns a list or an object. A string is parsed as JSON, or as the way Python or NumPy prints one."""
    if not isinstance(value, str):
        return _without_nulls(value) if has_arrow_nulls else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        problem = BadRecord(f"{name!r} is text, but not valid JSON ({error}); write it with json.dumps")
    if not value.startswith(("[{'", "{'", "[['")):
        raise problem
    try:
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: ", " if found[1] else found[0], value))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise problem from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def text_of(value: Any, name: str) -> str:
    """Returns the value as text. An integer or a boolean is written as in a CSV file; other types are refused."""
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise BadRecord(f"{name!r} is {found}, not text; write it as a string{pandas_hint(value)}")
    return value


def texts_in(value: Any) -> list[str]:
    """Returns all strings in a value, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []
