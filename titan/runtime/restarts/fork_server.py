"""A process that imports torch once, and forks each launch's ranks. Imports are most of a small job's start-up.

multiprocessing's own fork server would run the calling program's main module again in each rank, and has one set of
imports and variables for the whole process. This one also kills its ranks when the launcher dies.

CUDA does not survive a fork, so the server never starts it.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from titan.runtime.signals import STOP_SIGNALS
from titan.spec.errors import TitanError

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, an import that asks whether there is a GPU does not start CUDA


class ForkServer:
    """The launcher's side. It starts the server at once, and again if that has died."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = modules
        self._running: set[int] = set()
        self._exit_codes: dict[int, int] = {}
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), *self._modules]
            self._server = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self._link = Connection(ours.detach())

    def fork(self, work: Callable[[], int], variables: Mapping[str, str]) -> int:
        """Starts a process that exits with the result of `work()`, and returns its id. It leads its process group."""
        if self._server.poll() is not None:
            self._link.close()
            self._start()
        try:
            self._link.send((pickle.dumps(work), dict(variables)))
            while (pid := self._receive()) is None:
                pass
        except (EOFError, OSError):
            cause = f"the process that starts the ranks ended with code {self._server.wait()}"
            raise TitanError(cause, remedy="see its output above", kind="rank_died") from None
        self._running.add(pid)
        self._exit_codes.pop(pid, None)
        return pid

    def exit_code(self, pid: int) -> int | None:
        """Returns None while the process runs. A negative code is a signal."""
        try:
            while self._running and self._link.poll():
                self._receive()
        except (EOFError, OSError):  # the server was killed, so nobody can tell how its ranks end
            self._server.wait()
            while self._running:
                _kill_group(orphan := self._running.pop())
                self._exit_codes[orphan] = -signal.SIGKILL
        return self._exit_codes.get(pid)

    def send_signal(self, pid: int, number: int) -> None:
        if self.exit_code(pid) is None:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self) -> None:
        for pid in self._running:
            _kill_group(pid)
        self._server.kill()
        self._server.wait()
        self._link.close()

    def _receive(self) -> int | None:
        """Returns the id of a new process, or notes an exit and returns None."""
        pid, exit_code = self._link.recv()
        if exit_code is None:
            return int(pid)
        self._running.discard(pid)
        self._exit_codes[pid] = exit_code
        return None


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _import(modules: Sequence[str]) -> None:
    is_users_choice = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # no rank's collector walks these objects, so their pages stay shared
    gc.enable()
    if not is_users_choice:
        del os.environ[_ASK_NVML]


def _serve(link: Connection) -> tuple[bytes, dict[str, str]]:
    """Forks a process for each request. It returns the request in that process, and never in the server."""
    children: set[int] = set()
    with suppress(EOFError, OSError):  # the launcher is gone
        while True:
            if link.poll(0.02 if children else None):
                request: tuple[bytes, dict[str, str]] = link.recv()
                if (pid := os.fork()) == 0:
                    return request
                children.add(pid)
                link.send((pid, None))
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                children.discard(ended[0])
                _kill_group(ended[0])  # its own children, such as the compiler's workers
                link.send((ended[0], os.waitstatus_to_exitcode(ended[1])))
    for pid in children:
        _kill_group(pid)
    os._exit(1)


def _main(descriptor: str, *modules: str) -> int:
    # A scheduler signals every process of a job. This one must stay, to tell how the ranks end.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    _import(modules)
    with Connection(int(descriptor)) as link:
        work, variables = _serve(link)
    os.setsid()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    os.environ.update(variables)
    with suppress(OSError):  # the name that `ps` and `top` show
        Path("/proc/self/comm").write_text(f"titan-rank-{variables.get('RANK', 0)}")
    return int(pickle.loads(work)())


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
