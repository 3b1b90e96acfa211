"""A conversation's ids, as `apply_chat_template` of transformers gives them, and which of them are trained."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from titan.data.chat.answers import AnswerFinder
from titan.data.chat.jinja import Span
from titan.data.chat.messages import Conversation
from titan.data.chat.templates import Templates
from titan.data.text.records import checked_text
from titan.data.tokenizers.settings import spelling
from titan.data.tokenizers.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # that are trained
    hash: int


class Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # of each id, whether it is a label
    stops: list[int]  # the special tokens that end its answers


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, templates: Templates) -> None:
        self._tokenizer, settings = tokenizer.as_exported()
        self._tokenizer.post_processor = None  # it would trim the spaces off the offsets
        named = {key: token for key, token in settings.items() if key.endswith("_token") and token}
        variables = {key: spelling(token) for key, token in named.items() if isinstance(token, str | dict)}
        added = self._tokenizer.get_added_tokens_decoder()
        spelt = {number: token.content for number, token in added.items()} | {tokenizer.eos_id: variables["eos_token"]}
        self._finders = {
            name: AnswerFinder(source, templates.origin, variables, spelt.values(), tools=name == "tool_use")
            for name, source in templates.sources.items()
        }
        self.marker = self._finders["default"].marker
        markers = (self.marker, variables["eos_token"])
        self._ends = {number for number, token in spelt.items() if token in markers or added[number].special}

    def render(self, conversation: Conversation) -> Rendered | None:
        """None if it has nothing to learn from."""
        if conversation.is_empty:
            return None
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        text, spans = self._finders[name].find(conversation)
        return Rendered(checked_text(text, "the conversation"), spans, conversation.hash())

    def encode(self, batch: Sequence[Rendered]) -> list[Encoded]:
        """Several threads may call this at once."""
        # The template writes BOS itself.
        encodings = self._tokenizer.encode_batch([one.text for one in batch], add_special_tokens=False)
        return [self._marked(encoding, one) for encoding, one in zip(encodings, batch, strict=True)]

    def _marked(self, encoding: Any, rendered: Rendered) -> Encoded:
        """A token is trained if any of its characters is. The first has none before it to be predicted from."""
        ids, places = encoding.ids, range(len(encoding))
        trained, stops = np.zeros(len(ids), np.bool_), []

        def beginning_before(character: int) -> int:
            return bisect.bisect_left(places, character, key=lambda place: encoding.token_to_chars(place)[0])

        for start, end in rendered.spans:
            first = bisect.bisect_right(places, start, key=lambda place: encoding.token_to_chars(place)[1])
            trained[max(first, 1) : beginning_before(end)] = True
            # A {% generation %} block may go on past the marker, to the end of its line.
            last = beginning_before(start + len(rendered.text[start:end].rstrip())) - 1
            if first <= last and ids[last] in self._ends:
                stops.append(ids[last])
        return Encoded(np.array(ids, np.uint32), trained, stops)
