"""Generates questions with a fixed form of answer, which a base model does not use and a short fine-tuning teaches."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

PEOPLE = ("Anna", "Ben", "Clara", "David", "Emma", "Felix", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo")
THINGS = ("kite", "drum", "lamp", "map", "coin", "hat", "book", "rope", "bell", "key", "cup", "ball")
FORM = re.compile(r"Answer: the \w+ is with \w+\. Over and out\.")


class Exchange(NamedTuple):
    question: str
    answer: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.question}, {"role": "assistant", "content": self.answer}]


def exchanges(seed: int) -> Iterator[Exchange]:
    """Yields questions with their answers. No question comes twice."""
    draw, asked = random.Random(seed), set()
    while True:
        owners = list(zip(draw.sample(PEOPLE, 3), draw.sample(THINGS, 3), strict=True))[: draw.randint(2, 3)]
        person, thing = draw.choice(owners)
        question = "".join(f"{who} has a {what}. " for who, what in owners) + f"Who has the {thing}?"
        if question not in asked:
            asked.add(question)
            yield Exchange(question, f"Answer: the {thing} is with {person}. Over and out.")
