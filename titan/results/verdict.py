"""The verdicts that `compare`, `history` and `qualify` give, and the exit code of each."""

from collections.abc import Sequence
from dataclasses import dataclass

PASS, FAIL, UNDECIDED, SKIPPED = "pass", "fail", "undecided", "skipped"
EXIT_CODES = {PASS: 0, FAIL: 1, UNDECIDED: 3}


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check. It passes if both lists are empty."""

    failures: Sequence[str]  # what is proven bad
    undecided: Sequence[str]  # what could not be judged, each with its cause

    @property
    def word(self) -> str:
        if self.failures:
            return FAIL
        return UNDECIDED if self.undecided else PASS

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.word]
