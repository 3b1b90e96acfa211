"""A client of the rendezvous store that never blocks for long.

The store's own timeout does not apply when its host has stopped answering, so each call runs on a worker thread.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class WorkerThread:
    """Runs calls in order on a daemon thread. Unlike a thread pool, it does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class StoreNotResponding(RuntimeError):
    def __init__(self) -> None:
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        super().__init__(f"the rendezvous store at {address} does not answer")


class StoreClient:
    """Reads and writes the keys under `prefix`, on its own connection.

    A call raises `StoreNotResponding` after `timeout_s`, and another `RuntimeError` if the store has closed.
    """

    def __init__(self, store: dist.Store, prefix: str, timeout_s: float) -> None:
        # Connecting has no such limit: the store looks up each client's name, and a lost DNS reply costs 5 seconds.
        self._store = dist.PrefixStore(prefix, store.clone())  # type: ignore[attr-defined]
        self._thread, self._timeout_s = WorkerThread("store"), timeout_s
        self._unanswered: Future[Any] | None = None

    def has(self, *keys: str) -> bool:
        """Whether all of the keys exist."""
        return self._call(lambda store: store.check(list(keys)))

    def get(self, key: str) -> str:
        return self._call(lambda store: store.get(key)).decode()

    def set(self, key: str, value: str) -> None:
        self._call(lambda store: store.set(key, value))

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter, and returns its new value."""
        return self._call(lambda store: store.add(key, amount))

    def claim(self, key: str, value: str) -> str:
        """Sets the key unless it exists. Returns the value of whoever came first."""
        return self._call(lambda store: store.compare_set(key, "", value)).decode()

    def wait_for(self, keys: Sequence[str], timeout_s: float, poll_s: float = 0.1) -> bool:
        """Waits until all of the keys exist. Returns False if they do not after `timeout_s`."""
        end = time.monotonic() + timeout_s
        while keys and not self.has(*keys):
            if time.monotonic() >= end:
                return False
            time.sleep(poll_s)
        return True

    def close(self) -> None:
        self._thread.close()

    def _call(self, call: Callable[[dist.Store], T]) -> T:
        if self._unanswered is not None and not self._unanswered.done():
            raise StoreNotResponding
        answer = self._thread.submit(lambda: call(self._store))
        try:
            return answer.result(self._timeout_s)
        except TimeoutError:
            self._unanswered = answer
            raise StoreNotResponding from None
