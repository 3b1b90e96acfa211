"""Renders a chat template in Jinja's sandbox, and records where in the text each assistant turn is.

Comparing the renderings of growing prefixes would not work, because a template may rewrite earlier turns once later
ones follow. Instead, calls are inserted into the template's loops that report the current message. They write nothing,
so the text stays the same.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from titan.data.sft.sandbox import LimitedSandbox, check_size

# For templates that print today's date, so that the data is the same on every day. Llama 3.1's default.
PINNED_DATE = datetime(2024, 7, 26)
_REPORT = "_titan_report"
_GENERATION = -1  # the loop number under which a {% generation %} block reports
_ANSWER = {"role": "assistant"}

Span = tuple[int, int]


class Rendering(NamedTuple):
    """The text that a template wrote, with the positions that it reported."""

    text: str
    turns: list[Span]  # what the loops wrote for each assistant message
    marked: list[Span]  # what lies between {% generation %} and {% endgeneration %}
    after_loops: int  # where the text after the last loop starts


class TracedTemplate:
    """A compiled template whose loops and {% generation %} blocks report their positions."""

    def __init__(self, source: str) -> None:
        self._sandbox = sandbox = LimitedSandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": PINNED_DATE.strftime}
        self._template = sandbox.from_string(_ReportingLoops().visit(sandbox.with_checks(sandbox.parse(source))))

    def render(self, variables: Mapping[str, Any], seconds: float) -> Rendering:
        """Renders the template, with a limit of `seconds` of CPU time."""
        self._sandbox.start_clock(seconds)
        pieces: list[str] = []
        length = after_loops = 0
        opened: dict[int, int] = {}
        turns: list[Span] = []
        marked: list[Span] = []

        def report(loop: int, item: Any) -> None:
            nonlocal after_loops
            after_loops = length
            if (start := opened.pop(loop, length)) < length:
                (marked if loop == _GENERATION else turns).append((start, length))
            # A loop within a turn, as one that looks ahead, starts no other turn.
            is_within = loop != _GENERATION and opened.keys() - {_GENERATION}
            if isinstance(item, dict) and item.get("role") == "assistant" and not is_within:
                opened[loop] = length

        for piece in self._template.generate({**variables, _REPORT: report}):
            pieces.append(piece)
            length += len(piece)
            check_size(length)
        return Rendering("".join(pieces), turns, marked, after_loops)


def _report(loop: int, item: nodes.Expr, line: int) -> nodes.Node:
    call = nodes.Call(nodes.Name(_REPORT, "load"), [nodes.Const(loop), item], [], None, None)
    return nodes.ExprStmt(call).set_lineno(line)


class _ReportingLoops(NodeTransformer):
    """Adds a report at the start of each iteration and after each loop, which also covers `continue` and `break`."""

    def __init__(self) -> None:
        self._loops = 0

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        if not isinstance(node.target, nodes.Name):
            return [node]
        self._loops += 1
        node.body.insert(0, _report(self._loops, nodes.Name(node.target.name, "load"), node.lineno))
        return [node, _report(self._loops, nodes.Const(None), node.lineno)]


class _GenerationTag(Extension):
    """Parses the {% generation %} tag, with which a template marks the text that counts in the loss."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
        return [_report(_GENERATION, nodes.Const(_ANSWER), line), body, _report(_GENERATION, nodes.Const(None), line)]


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and all characters outside ASCII."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
