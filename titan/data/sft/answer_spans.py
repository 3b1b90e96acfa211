"""Finds the characters of a rendered conversation that count in the SFT loss.

They are each answer from after its header up to and including its end marker.
"""

import functools
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from titan.data.records.columns import BadRecord
from titan.data.records.conversations import Conversation
from titan.data.records.turns import Message
from titan.data.sft.conventions import END_THINK
from titan.data.sft.jinja import Span
from titan.data.sft.rendering import Renderer, TemplateFailed
from titan.spec.errors import InputError

STOP_REMEDY = (
    'choose a training.chat_template with this tokenizer\'s markers, such as "plain", or make the template write '
    "{{ eos_token }} after each answer"
)
_MARK_THEM = "put {% generation %} and {% endgeneration %} around each answer in it, outside any macro"
_ANSWERS = ("First answer", "Second answer")
_QUESTION = {"role": "user", "content": "A question"}
_PROBE = [turn for answer in _ANSWERS for turn in (_QUESTION, {"role": "assistant", "content": answer})]
_CALL = {"type": "function", "id": "123456789", "function": {"name": "probe", "arguments": {}}}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": _CALL["id"], "content": "A tool's result"}
_TOOL_PROBE: list[Any] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT, _PROBE[1]]


class AnswerSpans(NamedTuple):
    """A rendered conversation, with the character range of each answer."""

    text: str
    spans: list[Span]  # of all answers, trained or not
    is_marked: bool  # whether the spans come from {% generation %} blocks


class AnswerFinder:
    """Finds answers in rendered text.

    It first learns the template's header and end marker from a made-up conversation.
    """

    def __init__(self, renderer: Renderer, added_tokens: Collection[str]) -> None:
        self._renderer = renderer
        self._generation_prompt = functools.lru_cache(maxsize=64)(self._find_generation_prompt)
        self._usual_prompt = self._generation_prompt(None, "{}")
        # Some templates take only one exchange.
        try:
            whole = renderer.render(renderer.probe(_PROBE))
        except TemplateFailed:
            whole = renderer.render(renderer.probe(_PROBE[:2]))
        text, spans = whole.text, whole.marked or whole.turns
        if not spans or _ANSWERS[0] not in text[slice(*spans[0])]:
            raise BadRecord(f"{renderer.name} writes no answer within a loop over the messages; {_MARK_THEM}")
        self._header = text[spans[0][0] : text.index(_ANSWERS[0], spans[0][0])]
        closing = text[max(text.rfind(answer) + len(answer) for answer in _ANSWERS if answer in text) :]
        found = [
            (closing.index(token), -len(token), token) for token in added_tokens if token.strip() and token in closing
        ]
        if not found:
            raise InputError(
                f"{renderer.name} ends an answer with {closing.strip()!r:.60}, which holds no special token of the "
                f"tokenizer, so the model would have no id to stop at; {STOP_REMEDY}"
            )
        self.end_marker: str = min(found)[2]
        self._marker_follows = re.compile(rf"\s*{re.escape(self.end_marker)}")
        self._trains_results = False
        with suppress(TemplateFailed):  # many templates know no tools
            text, spans, _ = self.find(renderer.probe(_TOOL_PROBE))
            self._trains_results = any(str(_RESULT["content"]) in text[start:end] for start, end in spans)

    def find(self, conversation: Conversation, add_generation_prompt: bool = False) -> AnswerSpans:
        """Renders the conversation, and returns the text with the range of each answer."""
        if self._trains_results and any(message["role"] == "tool" for message in conversation.messages):
            raise BadRecord(f"{self._renderer.name} writes a tool's result within the assistant's turn; {_MARK_THEM}")
        rendering = self._renderer.render(conversation, add_generation_prompt)
        text, prompt = rendering.text, self._prompt_for(conversation)
        if rendering.marked:
            spans = [self._marked_answer(text, *span, prompt) for span in rendering.marked]
        else:
            spans = [self._answer(text, *turn, prompt) for turn in rendering.turns]
        return AnswerSpans(text, [self._with_marker(text, *span) for span in spans], bool(rendering.marked))

    def prompt_without_thinking(self, conversation: Conversation) -> str | None:
        """Returns the generation prompt if the record turns thinking off, so that it ends with an empty reasoning
        block.
        """
        prompt = self._prompt_for(conversation)
        return prompt if prompt != self._usual_prompt and prompt.rstrip().endswith(END_THINK) else None

    def _prompt_for(self, conversation: Conversation) -> str:
        """Returns the generation prompt.

        A record's variables or system text may change it, as by turning thinking off.
        """
        first = conversation.messages[0] if conversation.messages else _QUESTION
        system = first["content"] if first["role"] == "system" else None
        try:
            return self._generation_prompt(system, json.dumps(conversation.options, default=str))
        except TemplateFailed:
            return self._usual_prompt

    def _find_generation_prompt(self, system: str | None, options: str) -> str:
        messages: list[Message] = [_QUESTION] if system is None else [{"role": "system", "content": system}, _QUESTION]
        probe = self._renderer.probe(messages, json.loads(options))
        asked, asking = (self._renderer.render(probe, prompts) for prompts in (False, True))
        return "" if asking.text == asked.text else asking.text[asking.after_loops :]

    def _marked_answer(self, text: str, start: int, end: int, prompt: str) -> Span:
        """Returns a {% generation %} block, without any text that the record's settings add to the
        generation prompt.
        """
        if prompt and prompt != self._usual_prompt:
            at = text.find(prompt, max(start - len(prompt), 0), min(start + len(prompt), end))
            start = max(start, at + len(prompt)) if at >= 0 else start
        return start, end

    def _answer(self, text: str, start: int, end: int, prompt: str) -> Span:
        """Returns the part of a turn that the model must generate itself."""
        turn = text[start:end]
        header = next((one for one in (prompt, self._usual_prompt) if one and turn.startswith(one)), self._header)
        given = len(os.path.commonprefix([turn, header]))  # noqa: RUF071 (no paths)
        marker = turn.rfind(self.end_marker, given)
        length = len(turn.rstrip()) if marker < 0 else marker + len(self.end_marker)
        return start + given, start + length

    def _with_marker(self, text: str, start: int, end: int) -> Span:
        """Extends the span over an end marker that follows it.

        Without that label, the model would never learn to stop.
        """
        has_it = text[start:end].endswith(self.end_marker) or text[start:end].rstrip().endswith(self.end_marker)
        follows = None if has_it else self._marker_follows.match(text, end)
        return start, follows.end() if follows else end
