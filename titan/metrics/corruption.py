"""Detects silent data corruption (SDC): every rank repeats the same computations, and the bits must agree.

A result is compared with the rank's own repeats and with the other ranks' results. Where possible it is also compared
with a known answer, which identifies the faulty rank even among two.
"""

import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from titan.metrics.environment import device_name
from titan.runtime.world import World
from titan.spec.record_fields import MismatchFigures

_NO_MAJORITY = "differs from another rank's, and no majority says which is right"


@dataclass(frozen=True)
class Mismatch:
    rank: int
    host: str
    work: str
    how: str

    def __str__(self) -> str:
        return f"the {self.work} of rank {self.rank} on {self.host} {self.how}"

    def figures(self) -> MismatchFigures:
        return {"rank": self.rank, "host": self.host, "work": self.work, "how": self.how}


class Work:
    """One computation to repeat. It counts wrong results on the device, so a repeat never makes the host wait."""

    def __init__(self, name: str, compute: Callable[[], Tensor], answer: Tensor | None = None) -> None:
        self.name, self._compute, self._has_answer = name, compute, answer is not None
        self._expected = _bits(compute() if answer is None else answer)
        self._wrong = torch.zeros((), dtype=torch.int64, device=self._expected.device)
        self.repeats = 0

    def repeat(self) -> None:
        self._wrong += (_bits(self._compute()) != self._expected).any()
        self.repeats += 1

    def outcome(self) -> tuple[str, str | None]:
        """Returns what went wrong on this rank, or else a digest of the result for the ranks to vote on."""
        if wrong := int(self._wrong):
            what = "the known answer" if self._has_answer else "its own first result"
            return f"differed from {what} in {wrong:,} of {self.repeats:,} repeats", None
        return "", None if self._has_answer else xxhash.xxh3_128_hexdigest(self._expected.cpu().numpy().data)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.int64)


def make_works(world: World, dtype: torch.dtype, seed: int, size: int) -> list[Work]:
    """Returns the computations to check. The first is a product of two `size` x `size` matrices."""
    generator = torch.Generator(world.device).manual_seed(seed)
    a, b = (torch.randn(size, size, generator=generator, device=world.device).to(dtype) for _ in range(2))
    # Multiplying by a permutation matrix only moves these values: none is zero, and all are exact in TF32.
    exact = torch.where(a == 0, 1, a).bfloat16().to(dtype)
    order = torch.randperm(size, generator=generator, device=world.device)
    permutation = torch.eye(size, dtype=dtype, device=world.device)[:, order]
    works = [
        Work("matmul", lambda: torch.mm(a, b.T)),
        Work("permuting matmul", lambda: torch.mm(exact, permutation), exact[:, order]),
        Work("softmax", lambda: torch.softmax(torch.nn.functional.silu(a) * b, -1)),
        Work("memory copy", b.clone, b),
    ]
    if world.host_group is not None:
        # Sums of whole numbers are the same in any order.
        pattern = torch.randint(2**40, (size * size // 16,), generator=generator, device=world.device)
        total = pattern * world.size + world.size * (world.size - 1) // 2

        def all_reduce() -> Tensor:
            dist.all_reduce(own := pattern + world.rank)
            return own

        works.append(Work("all-reduce", all_reduce, total))
    return works


def find_mismatches(world: World, works: Sequence[Work]) -> list[Mismatch]:
    # Different chips, and on a CPU different thread counts, may correctly round differently.
    chip = (device_name(world.device), torch.get_num_threads() if world.device.type == "cpu" else 0)
    return vote(world.gather((socket.gethostname(), chip, {work.name: work.outcome() for work in works})))


def vote(ranks: Sequence[tuple[str, Any, dict[str, tuple[str, str | None]]]]) -> list[Mismatch]:
    """Finds the faulty ranks, given each rank's host, kind of chip and outcomes."""
    found = []
    ballots: dict[tuple[str, Any], dict[int, str]] = defaultdict(dict)
    for rank, (host, chip, outcomes) in enumerate(ranks):
        for work, (wrong, digest) in outcomes.items():
            if wrong:
                found.append(Mismatch(rank, host, work, wrong))
            elif digest:
                ballots[work, chip][rank] = digest
    proven = {one.rank for one in found}
    for (work, _), digests in ballots.items():
        if not (voters := Counter(digest for rank, digest in digests.items() if rank not in proven)):
            continue
        usual, votes = voters.most_common(1)[0]
        decided = 2 * votes > voters.total()
        how = "differs from that of the other ranks" if decided else _NO_MAJORITY
        found += [Mismatch(r, ranks[r][0], work, how) for r, own in digests.items() if own != usual or not decided]
    return sorted(found, key=lambda one: one.rank)


def check_bits(world: World, dtype: torch.dtype, seed: int, repeats: int = 3) -> list[Mismatch]:
    """Runs the whole check. Every rank must call it, and gets the same result. The global random state is unchanged."""
    works = make_works(world, dtype, seed, 2048 if world.device.type == "cuda" else 256)
    for _ in range(repeats):
        for work in works:
            work.repeat()
    return find_mismatches(world, works)
