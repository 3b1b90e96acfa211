"""Finds the exposed collectives, which no computation overlaps, from the order in which streams wait for each other.

The host runs far ahead of a GPU, so the order of its calls says little. A collective can overlap with every matmul that
it does not wait for and that does not wait for it. It is exposed if there is none. Attention counts as a matmul here.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import torch


@dataclass(eq=False)
class Collective:
    kind: str
    bytes: int
    starts_after: int  # the matmuls that are done when it may start
    ends_before: int | None = None  # those that were launched when the computation began to wait for it

    @property
    def exposed(self) -> bool:
        assert self.ends_before is not None, f"nothing was seen to wait for a {self.kind}, so its overlap is unknown"
        return self.ends_before == self.starts_after


class Position(NamedTuple):
    """The work that is complete when a stream reaches some point."""

    matmuls: int = 0
    collectives: frozenset[Collective] = frozenset()


class Streams:
    """Follows the dependencies between CUDA streams. The stream that is current at the start is the compute stream."""

    def __init__(self) -> None:
        self.collectives: list[Collective] = []
        self._matmuls = self._awaited_by_host = 0
        self._compute = torch.cuda.current_stream().stream_id
        self._streams: dict[int, Position] = defaultdict(Position)
        self._events: dict[int, Position] = {}

    def launch_matmul(self) -> None:
        self._matmuls += 1

    def wait_on_host(self) -> None:
        self._awaited_by_host = self._matmuls

    def start(self, kind: str, size: int) -> Collective:
        after = self._position(torch.cuda.current_stream()).matmuls
        self.collectives.append(Collective(kind, size, max(after, self._awaited_by_host)))
        return self.collectives[-1]

    def wait_for(self, collective: Collective) -> None:
        self._wait(torch.cuda.current_stream(), Position(collective.starts_after, frozenset([collective])))

    def _position(self, stream: torch.cuda.Stream) -> Position:
        return Position(self._matmuls) if stream.stream_id == self._compute else self._streams[stream.stream_id]

    def _wait(self, stream: torch.cuda.Stream, target: Position) -> None:
        own = self._position(stream)
        running = frozenset(one for one in own.collectives | target.collectives if one.ends_before is None)
        if stream.stream_id == self._compute:
            for collective in running:
                collective.ends_before = self._matmuls
        else:
            self._streams[stream.stream_id] = Position(max(own.matmuls, target.matmuls), running)

    @contextmanager
    def following_events(self) -> Iterator[None]:
        """Intercepts an event's `record` and `wait`, which all of a stream's methods for waiting call."""
        record, wait = torch.cuda.Event.record, torch.cuda.Event.wait

        def noted_record(event: torch.cuda.Event, stream: torch.cuda.Stream | None = None) -> None:
            self._events[id(event)] = self._position(stream or torch.cuda.current_stream())
            record(event, stream)

        def noted_wait(event: torch.cuda.Event, stream: torch.cuda.Stream | None = None) -> None:
            self._wait(stream or torch.cuda.current_stream(), self._events.get(id(event), Position()))
            wait(event, stream)

        with mock.patch.multiple(torch.cuda.Event, record=noted_record, wait=noted_wait):
            yield
