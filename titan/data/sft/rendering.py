"""Runs one chat template on conversations, and turns any failure into an error that names the template."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateSyntaxError

from titan.data.records.columns import BadRecord
from titan.data.records.conversations import Conversation
from titan.data.records.turns import Message
from titan.data.sft.jinja import Rendering, TracedTemplate
from titan.data.sft.sandbox import LimitExceeded
from titan.spec.errors import InputError

MAX_TEMPLATE_CHARACTERS = 200_000
# The limit on CPU time for one conversation.
_SECONDS, _SECONDS_A_TURN = 2.0, 1e-3
_ANOTHER = "choose another training.chat_template"


class TemplateFailed(BadRecord):
    """The template raised an error, as many do for a conversation that they do not support."""


class Renderer:
    """One compiled chat template, with the variables that it gets from the tokenizer."""

    def __init__(self, source: str, origin: str, variables: Mapping[str, str], needs_tools: bool) -> None:
        """`variables` are the tokenizer's special tokens, such as `eos_token`."""
        self.source, self.name, self.variables = source, f"the chat template of {origin}", variables
        self._probe_tools: list[Any] | None = [] if needs_tools else None
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(f"{self.name} is longer than {MAX_TEMPLATE_CHARACTERS:,} characters; {_ANOTHER}")
        try:
            self._template = TracedTemplate(source)
        except TemplateSyntaxError as error:
            raise InputError(f"{self.name}, line {error.lineno}: {error.message}; repair it") from None
        except (RecursionError, SyntaxError, MemoryError):  # Python's compiler has limits of its own
            raise InputError(f"{self.name} is nested too deeply to be compiled; flatten it, or {_ANOTHER}") from None
        except (LimitExceeded, ValueError) as error:
            raise InputError(f"{self.name} cannot be compiled: {str(error)[:300]}; repair it") from None

    def probe(self, messages: list[Message], options: Mapping[str, Any] | None = None) -> Conversation:
        """Returns a made-up conversation, which is rendered to learn how the template formats turns."""
        return Conversation(messages, self._probe_tools, options or {})

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        """Renders a conversation. Raises `TemplateFailed` if the template rejects it."""
        own: dict[str, Any] = {"messages": conversation.messages, "tools": conversation.tools}
        own["add_generation_prompt"] = add_generation_prompt
        seconds = _SECONDS + _SECONDS_A_TURN * (len(conversation.messages) + len(conversation.tools or ()))
        try:
            return self._template.render({"documents": None, **self.variables, **conversation.options, **own}, seconds)
        except LimitExceeded as limit:
            raise BadRecord(f"{self.name} {limit}; repair it, shorten the record, or {_ANOTHER}") from None
        except RecursionError:
            raise BadRecord(f"{self.name} nests its calls too deeply; repair it, or {_ANOTHER}") from None
        except Exception as error:  # a template's expressions can raise anything
            raise TemplateFailed(
                f"{self.name} fails with {type(error).__name__}: {str(error)[:300].rstrip('.')}; repair the record, "
                f"or {_ANOTHER}"
            ) from None
