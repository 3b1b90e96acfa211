"""Turns a signal into a request to stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def on_stop_signal(handle: Callable[[int], None], numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Calls `handle` with the signal's number for each of the signals `numbers` that arrives during the block."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield
        return
    # Under nohup, SIGHUP stays ignored.
    numbers = [number for number in numbers if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda received, _frame: handle(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_on_termination() -> AbstractContextManager[None]:
    """Makes SIGTERM and SIGHUP unwind like Ctrl-C, so that children are stopped and scratch files removed."""
    # A signal that is ignored, as under nohup, stays ignored.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    return on_stop_signal(lambda number: sys.exit(128 + number), numbers)
