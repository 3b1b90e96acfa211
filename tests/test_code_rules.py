"""Rules for the source code that no linter checks."""

import ast
import re
from collections import Counter

import pytest

from tests.tiny import ROOT

SOURCES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in (ROOT / "titan").rglob("*.py")}
MESSAGE = re.compile(r"str\(\w*(error|failure|problem|reason)\w*\)|\.(message|error|cause|remedy|strerror|args\[0\])$")
# PyTorch's CPU allocator, NCCL and Triton report a lack of memory as a plain RuntimeError, with no code.
TRANSLATES_UNTYPED_ERRORS = "titan/torch_private/errors.py"


def decisions_from_messages(tree):
    """Yields the code that searches the text of a message, or compares it with a string."""

    def is_message(node):
        return bool(MESSAGE.search(ast.unparse(node))) and isinstance(node, ast.Attribute | ast.Call | ast.Subscript)

    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            left, right, operator = node.left, node.comparators[0], node.ops[0]
            searches = isinstance(operator, ast.In | ast.NotIn) and is_message(right)
            is_text = isinstance(right, ast.JoinedStr) or isinstance(getattr(right, "value", None), str)
            if searches or (is_message(left) and is_text):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            on_message = node.func.attr in ("startswith", "endswith", "find", "index") and is_message(node.func.value)
            matches = node.func.attr in ("search", "match", "fullmatch", "findall") and any(map(is_message, node.args))
            if on_message or matches:
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    ['"x" in str(error)', '"x" not in record.error', 'failure.message.startswith("x")', 're.search("x", str(error))', 'one.cause == "x"'],
)  # fmt: skip
def test_the_search_finds_a_decision_from_a_message(code):
    assert list(decisions_from_messages(ast.parse(code)))


def test_no_code_decides_from_the_text_of_a_message():
    found = {name: list(decisions_from_messages(tree)) for name, tree in SOURCES.items()}
    assert {name: code for name, code in found.items() if code and name != TRANSLATES_UNTYPED_ERRORS} == {}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
