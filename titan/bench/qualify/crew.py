"""One process a node. The first orders launches, the others carry them out, and no folder needs to be shared."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from titan.bench.process import Ending, run_process
from titan.runtime.cores import Load, busy_hosts
from titan.spec.errors import TitanError

if TYPE_CHECKING:
    from titan.runtime.waiting import Board

log = logging.getLogger(__name__)

RESULT_NAME = "result.json"
_POLL_S = 0.2
_LAST_WORDS_S = 10  # after one node's failure, for the others to say what they saw
_ANSWER_S = 120  # for a node to stop its launch and say so
_PARTING_S = 10
_RANKS_ERROR = re.compile(r"^\[rank(\d+)\]: ([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)  # PyTorch adds the prefix
_OF_A_PEER = re.compile(r"by peer|remote (peer|process)|timed out|timeout|broken pipe", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    words: Sequence[str]  # of a titan command, without the node options
    folder: str  # below --out
    nproc: int
    nodes: int
    timeout_s: float
    threads: str
    endpoint: str = ""

    def command(self, node: int, out: Path) -> list[str]:
        folder = out / self.folder
        output = f"--job.dump_folder={folder}" if self.words[0] == "train" else f"--out={folder / RESULT_NAME}"
        place = [f"--nnodes={self.nodes}", f"--node-rank={node}", f"--rdzv-endpoint={self.endpoint}"]
        return [sys.executable, "-m", "titan", *self.words, f"--nproc={self.nproc}", *place * (self.nodes > 1), output]


@dataclass(frozen=True)
class Endings:
    failures: dict[int, str]  # by node
    is_refused: bool  # as bad input, which is no fault of the cluster
    silent: list[int]  # the nodes that did not say how it ended
    busy_hosts: dict[str, float]


@dataclass
class Crew:
    board: "Board"
    node: int
    count: int
    out: Path
    new_endpoint: Callable[[], str]
    orders: int = 0

    def introduce(self, facts: dict[str, Any]) -> None:
        mine = json.dumps(facts)
        if (first := self.board.claim(f"node-{self.node}", mine)) != mine:
            raise TitanError(f"{json.loads(first)['host']} is node {self.node} already; give each its own --node-rank")

    def roll_call(self, timeout_s: float) -> list[dict[str, Any] | None]:
        """What each node has said of itself, and None for one that has not come."""
        return self._collect("node", self.count, timeout_s)

    def launch(self, order: Order) -> Endings:
        order = replace(order, endpoint=self.new_endpoint() if order.nodes > 1 else "")
        self.board.set(f"order-{self.orders}", json.dumps(asdict(order)))
        self._carry_out(order)
        endings = self._collect(f"ending-{self.orders - 1}", order.nodes, _ANSWER_S)
        return Endings(
            {node: one["failure"] for node, one in enumerate(endings) if one and one["failure"]},
            any(one and one["code"] == 2 for one in endings),
            [node for node, one in enumerate(endings) if one is None],
            busy_hosts(one["load"] for one in endings if one),
        )

    def dismiss(self, exit_code: int) -> None:
        """The store ends with this process, so the others get a moment to read it."""
        self.board.set("end", str(exit_code))
        self._wait([f"left-{n}" for n in range(1, self.count) if self.board.has(f"node-{n}")], _PARTING_S)

    def follow(self) -> int:
        """Returns the first node's exit code."""
        try:
            while not self.board.has("end"):
                if self.board.has(key := f"order-{self.orders}"):
                    self._carry_out(Order(**json.loads(self.board.get(key))))
                else:
                    time.sleep(_POLL_S)
            code = int(self.board.get("end"))
            log.info(f"node 0 has ended with exit code {code}; see its output")
        except RuntimeError:
            raise TitanError("node 0 has stopped or is cut off; see its output, and the report that it left") from None
        with suppress(RuntimeError):
            self.board.set(f"left-{self.node}", "0")
        return code

    def _carry_out(self, order: Order) -> None:
        number, self.orders = self.orders, self.orders + 1
        if self.node >= order.nodes:
            return
        failed_at: list[float] = []

        def is_futile() -> bool:
            if not failed_at and self.board.has(f"failed-{number}"):
                failed_at.append(time.monotonic())
            return self.board.has("end") or any(time.monotonic() > at + _LAST_WORDS_S for at in failed_at)

        load, variables = Load(), {"OMP_NUM_THREADS": order.threads}
        path = self.out / order.folder / f"node-{self.node}.log"
        try:
            ending = run_process(
                order.command(self.node, self.out), path, order.timeout_s, variables, is_futile=is_futile
            )
            code, failure = ending.code, "" if ending.code is None and failed_at else _first_cause(ending)
        except TitanError as error:  # as when this node cannot write its log
            code, failure = 2, str(error)
        if failure:
            self.board.set(f"failed-{number}", "")
        self.board.set(
            f"ending-{number}-{self.node}", json.dumps({"code": code, "failure": failure, "load": load.read()})
        )

    def _collect(self, prefix: str, count: int, timeout_s: float) -> list[Any]:
        self._wait(keys := [f"{prefix}-{node}" for node in range(count)], timeout_s)
        return [json.loads(self.board.get(key)) if self.board.has(key) else None for key in keys]

    def _wait(self, keys: Sequence[str], timeout_s: float) -> None:
        end = time.monotonic() + timeout_s
        while keys and not self.board.has(*keys) and time.monotonic() < end:
            time.sleep(_POLL_S)


def _first_cause(ending: Ending) -> str:
    """A log ends with the ranks that lost a peer. The one that broke first says something else."""
    for rank, error in _RANKS_ERROR.findall(ending.log.read_text(errors="replace")) if ending.failure else ():
        if not _OF_A_PEER.search(error):
            return f"rank {rank} failed: {error[:300]}"
    return ending.failure
