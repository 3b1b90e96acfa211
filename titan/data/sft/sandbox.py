"""Jinja's sandbox, with limits on a template's run time and on the size of the values that it makes."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from titan.data.records.columns import MAX_RECORD_CHARACTERS

MAX_SIZE = MAX_RECORD_CHARACTERS
_MAX_BITS = 1 << 14
_MAX_WIDTH = 10_000
# Filters and methods whose numbers are a width or a count.
_PADDING = (
    "center",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
    "indent",
    "tojson",
    "batch",
    "slice",
    "round",
    "to_bytes",
)
_MULTIPLYING = (*_PADDING, "replace", "join", "format")
_WIDE_FIELD = re.compile(r"%[-+ #.\d]*(\d{6}|\*)|\{[^{}]*:[^{}\s\"']*(\d{6}|\{)")
_CHECKED = "titan_checked"


class LimitExceeded(Exception):
    """A template passed a limit. The message continues a sentence about it: "runs for more than 2 seconds"."""


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """A sandbox for untrusted templates. It has one clock, so it renders one template at a time."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters |= filters
        for name in self.filters.keys() & _MULTIPLYING:
            self.filters[name] = _limited_filter(name, self.filters[name])
        self.filters[_CHECKED] = self._checked
        del self.globals["lipsum"]  # its text is random, and of any length
        self.start_clock(1)

    def with_checks(self, template: nodes.Template) -> nodes.Template:
        """Returns the parsed template with checks of time and size inserted."""
        checked: nodes.Template = _Checks().visit(template)
        return checked

    def start_clock(self, seconds: float) -> None:
        self._seconds = seconds
        self._wall_deadline, self._cpu_deadline = time.monotonic() + seconds, time.thread_time() + seconds

    def check_clock(self) -> None:
        # CPU time decides, so that a busy machine refuses no template. The wall clock is cheaper to read.
        if time.monotonic() > self._wall_deadline and time.thread_time() > self._cpu_deadline:
            raise LimitExceeded(f"runs for more than {self._seconds:.0f} seconds")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.check_clock()
        if not isinstance(function, Macro) and (name := getattr(function, "__name__", None)) in _MULTIPLYING:
            # The sandbox wraps `str.format`.
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", "")
            if name == "join" and args:
                args = (list(args[0]),)
                _check_call(name, args[0], [owner])
            else:
                _check_call(name, owner, [*args, *kwargs.values()])
        result = super().call(context, function, *args, **kwargs)
        return self._checked(result) if isinstance(result, str) else result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            result = left + right
            if isinstance(result, str | list | tuple):
                check_size(len(result) if isinstance(result, str) else 16 * len(result))
            return result
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise LimitExceeded(f"makes a number of more than {_MAX_BITS:,} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            check_size(count * _size(repeated))
        elif operator == "%":
            _check_call("format", left, [])
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins what a macro or a `set` block has written."""
        pieces = list(pieces)
        check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def _checked(self, value: Any) -> Any:
        self.check_clock()
        check_size(len(value) if isinstance(value, str) else _size(value))
        return value


class _Checks(NodeTransformer):
    """Checks the clock in each iteration of a loop, and the size of each value that a loop could keep doubling."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_checked(nodes.Const(""))).set_lineno(node.lineno))
        return node

    def _visit_built_value(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _checked(node)

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _visit_built_value


def _checked(value: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, _CHECKED, [], [], None, None, lineno=value.lineno)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets Jinja's context before its value

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        value, rest = list(args[first]) if name == "join" else args[first], args[first + 1 :]
        _check_call(name, value, [*rest, *kwargs.values()])
        result = function(*args[:first], value, *rest, **kwargs)
        if isinstance(result, str):
            check_size(len(result))
        return result

    return limited


def _check_call(name: str, value: Any, args: Sequence[Any]) -> None:
    """Refuses a call whose result would be too large, before it takes the memory."""
    if name in _PADDING:
        if any(isinstance(arg, int) and abs(arg) > _MAX_WIDTH for arg in args):
            raise LimitExceeded(f"gives {name} a width of more than {_MAX_WIDTH:,}")
    elif name == "format":
        if isinstance(value, str) and _WIDE_FIELD.search(value):
            raise LimitExceeded("formats a value with an unbounded width")
    elif name == "join":
        check_size(_size(value) + len(value) * _size(args[:1]))
    elif len(args) > 1:
        check_size(str(value).count(str(args[0])) * len(str(args[1])))


def _size(value: Any) -> int:
    """Estimates the length of `value` as text. It stops counting past the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_SIZE:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += 4 * len(item)
            pending += item.values() if isinstance(item, dict) else item
    return size


def check_size(size: int) -> None:
    """Raises if a value of `size` characters is past the limit."""
    if size > MAX_SIZE:
        raise LimitExceeded(f"makes more than {MAX_SIZE:,} characters")
