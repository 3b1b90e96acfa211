"""Tokenizes batches of text on all cores, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from titan.runtime.cores import usable_cores
from titan.runtime.progress import note_progress

BATCH_CHARACTERS = 1 << 18
MAX_THREADS = 32


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


Item = TypeVar("Item", bound=_HasText)
Result = TypeVar("Result")


def in_parallel(items: Iterable[Item], tokenize: Callable[[list[Item]], Result]) -> Iterator[tuple[list[Item], Result]]:
    """Groups the items into batches, and yields each batch with `tokenize(batch)`, in order."""
    # Threads are enough, because all three tokenizer libraries release the GIL.
    threads = min(len(usable_cores()), MAX_THREADS)
    pending: deque[tuple[list[Item], Future[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(items):
            pending.append((batch, pool.submit(tokenize, batch)))
            if len(pending) > 2 * threads:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for batch, future in pending:
            yield batch, future.result()


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.text) + 1  # Empty texts fill a batch too.
        if size >= BATCH_CHARACTERS:
            note_progress()
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
