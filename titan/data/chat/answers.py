"""Which characters of a rendered conversation are trained: each answer after its header, up to its end marker."""

import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError

from titan.data.chat.jinja import Rendering, Span, TracedTemplate
from titan.data.chat.messages import Conversation, is_trained
from titan.data.text.records import BadRecord
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

_REASONING = ("reasoning_content", "reasoning", "thinking")
_MARK_THEM = "put {% generation %} and {% endgeneration %} around each answer in it, outside any macro"
_ANSWERS = ("First answer", "Second answer")
_QUESTION = {"role": "user", "content": "A question"}
_PROBE = [turn for answer in _ANSWERS for turn in (_QUESTION, {"role": "assistant", "content": answer})]
_CALL = {"type": "function", "id": "123456789", "function": {"name": "probe", "arguments": {}}}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": _CALL["id"], "content": "A tool's result"}
_TOOL_PROBE: list[Any] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT, _PROBE[1]]


class AnswerFinder:
    """Learns a template's header and end marker from a made-up conversation."""

    def __init__(
        self, source: str, origin: str, variables: Mapping[str, str], added_tokens: Collection[str], tools: bool
    ) -> None:
        """`variables` are the tokenizer's, such as `eos_token`. With `tools`, the template counts on a list of them."""
        self._name, self._variables = f"the chat template of {origin}", variables
        self._unused = {name for name in ("tools", *_REASONING) if name not in source}
        try:
            self._template = TracedTemplate(source)
        except TemplateSyntaxError as error:
            raise InputError(f"{self._name}, line {error.lineno}: {error.message}; repair it") from None
        try:
            self._learn(added_tokens, [] if tools else None)
        except BadRecord as problem:
            raise problem.at("on a plain conversation of two questions and answers") from None

    def _learn(self, added_tokens: Collection[str], tools: list[Any] | None) -> None:
        asked, asking = (self._render(Conversation(_PROBE[:1], tools), prompts) for prompts in (False, True))
        self._prompt = "" if asking.text == asked.text else asking.text[asking.after_loops :]
        # Some templates take only one exchange.
        try:
            whole = self._render(Conversation(_PROBE, tools))
        except BadRecord:
            whole = self._render(Conversation(_PROBE[:2], tools))
        text, spans = whole.text, whole.marked or whole.turns
        if not spans or _ANSWERS[0] not in text[slice(*spans[0])]:
            raise BadRecord(f"{self._name} writes no answer within a loop over the messages; {_MARK_THEM}")
        self._header = text[spans[0][0] : text.index(_ANSWERS[0], spans[0][0])]
        closing = text[max(text.rfind(answer) + len(answer) for answer in _ANSWERS if answer in text) :]
        found = [
            (closing.index(token), -len(token), token) for token in added_tokens if token.strip() and token in closing
        ]
        self.marker = min(found)[2] if found else closing.strip() or closing
        self._trains_results = False
        with suppress(BadRecord):  # many templates know no tools
            text, spans = self._spans(Conversation(_TOOL_PROBE, tools))
            self._trains_results = any(str(_RESULT["content"]) in text[start:end] for start, end in spans)

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and what is trained of it."""
        if self._trains_results and any(message["role"] == "tool" for message in conversation.messages):
            raise BadRecord(f"{self._name} writes a tool's result within the assistant's turn; {_MARK_THEM}")
        given = {key for answer in conversation.answers for key, value in answer.items() if value}
        for name in sorted(self._unused & (given | {"tools"} if conversation.tools else given)):
            log.warning(f"the records have {name!r}, which {self._name} does not write")
            self._unused.remove(name)
        return self._spans(conversation)

    def _spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        rendering, answers = self._render(conversation), conversation.answers
        text = rendering.text
        if rendering.marked:
            spans = [self._with_marker(text, *span) for span in rendering.marked]
        else:
            spans = [self._with_marker(text, *self._answer(text, *turn)) for turn in rendering.turns]
        if len(spans) == len(answers):
            spans = [span for span, answer in zip(spans, answers, strict=True) if is_trained(answer)]
        elif len(spans) < len(answers) or not (rendering.marked and all(map(is_trained, answers))):
            raise BadRecord(
                f"{self._name} writes {len(spans)} assistant turns for the record's {len(answers)}; remove the record, "
                "or choose another training.chat_template"
            )
        for call in (call for answer in filter(is_trained, answers) for call in answer.get("tool_calls", ())):
            if not any(str(call["function"]["name"]) in text[start:end] for start, end in spans):
                raise BadRecord(
                    f"{self._name} leaves out the call of {call['function']['name']!r}; choose a "
                    "training.chat_template that writes tool calls"
                )
        return text, spans

    def _answer(self, text: str, start: int, end: int) -> Span:
        """What a model has to write itself of a turn."""
        turn = text[start:end]
        header = self._prompt if self._prompt and turn.startswith(self._prompt) else self._header
        given = len(os.path.commonprefix([turn, header]))  # noqa: RUF071 (no paths)
        marker = turn.rfind(self.marker, given) if self.marker else -1
        length = len(turn.rstrip()) if marker < 0 else marker + len(self.marker)
        return start + given, start + length

    def _with_marker(self, text: str, start: int, end: int) -> Span:
        """It may stand after the loop, or after {% endgeneration %}. Without it the model would never stop."""
        at = text.find(self.marker, end)
        has_it = text[start:end].endswith(self.marker) or text[start:end].rstrip().endswith(self.marker)
        follows = at >= 0 and not text[end:at].strip() and not has_it
        return start, at + len(self.marker) if follows else end

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        own: dict[str, Any] = {"messages": conversation.messages, "tools": conversation.tools}
        own["add_generation_prompt"] = add_generation_prompt
        try:
            return self._template.render({"documents": None, **self._variables, **conversation.options, **own})
        except Exception as error:  # a template's expressions can raise anything
            raise BadRecord(
                f"{self._name} fails with {type(error).__name__}: {str(error)[:300].rstrip('.')}; repair the record, "
                "or choose another training.chat_template"
            ) from None
