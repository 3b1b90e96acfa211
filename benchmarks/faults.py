"""A training job on the hosts of `namespaces.py`, and the faults that it must survive."""

import json
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.namespaces import Host

FAULTS = ("kill", "frozen rank", "cut link", "lost node", "lost first node", "frozen first node")


class ClusterJob:
    """Runs `command(node)` on each host. All write their records to `folder`."""

    def __init__(self, hosts: Sequence[Host], command: Callable[[int], Sequence[str]], folder: Path) -> None:
        self.hosts, self.folder, self._command = hosts, folder, command
        self.launchers: dict[int, psutil.Popen] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        for node in range(len(self.hosts)):
            self.start(node)
        return self

    def __exit__(self, *_error: object) -> None:
        for node in self.launchers:
            self.signal_all(node, signal.SIGKILL)
            self.launchers[node].wait()

    def start(self, node: int) -> None:
        with (self.folder / f"node{node}.log").open("ab") as log:
            words = [*self.hosts[node].prefix, *self._command(node)]
            self.launchers[node] = psutil.Popen(words, stdout=log, stderr=log, stdin=subprocess.DEVNULL)

    def processes(self, node: int) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.launchers[node], *self.launchers[node].children(recursive=True)]
        return []

    def signal_all(self, node: int, number: int) -> None:
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def ranks(self, node: int) -> dict[int, psutil.Process]:
        """Returns a node's ranks, whether titan has forked them or torchrun has started them."""
        found: dict[int, psutil.Process] = {}
        for process in self.processes(node):
            with suppress(psutil.Error):
                name = process.name()
                rank = name.removeprefix("titan-rank-") if name.startswith("titan-rank-") else None
                if rank := rank or process.environ().get("RANK"):
                    found.setdefault(int(rank), process)  # a rank comes before its own children
        return found

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("runs/*/run.json"))]

    def rows(self, launch: str = "*") -> list[dict[str, Any]]:
        """Returns the logged rows of one launch or of all, so a step that was repeated appears more than once."""
        texts = [path.read_text() for path in sorted(self.folder.glob(f"runs/{launch}/metrics.jsonl"))]
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def newest_launch(self) -> str:
        return max((path.name for path in self.folder.glob("runs/2*")), default="")

    def wait_for_steps(self, after: str = "", steps: int = 1, nodes: int | None = None, limit_s: float = 180) -> None:
        """Waits until a launch later than `after`, on that many `nodes` if given, has logged `steps` steps."""
        end = time.monotonic() + limit_s
        while time.monotonic() < end and any(one.poll() is None for one in self.launchers.values()):
            if (launch := self.newest_launch()) > after and len(self.rows(launch)) >= steps:
                record = json.loads((self.folder / "runs" / launch / "run.json").read_text())
                if nodes in (None, record["environment"]["nodes"]):
                    return
            time.sleep(0.05)
        raise TimeoutError(f"the job did not go on:\n{self.logs()}")

    def stop(self) -> list[int]:
        """Has the job save and stop, and returns the launchers' exit codes."""
        for launcher in self.launchers.values():
            launcher.terminate()
        return [launcher.wait(120) for launcher in self.launchers.values()]

    def logs(self) -> str:
        return "\n".join(f"--- {path.name}\n{path.read_text()[-3000:]}" for path in sorted(self.folder.glob("*.log")))

    def suffer(self, fault: str, node: int) -> float:
        """Causes one of `FAULTS`, and returns the seconds until the next step. Then it repairs the node.

        A fault of the first node strikes the node of rank 0 in place of `node`.
        """
        if "first" in fault:
            node = next(one for one in self.launchers if 0 in self.ranks(one))
        host, launch, began = self.hosts[node], self.newest_launch(), time.monotonic()
        if fault in ("kill", "frozen rank"):
            max(self.ranks(node).items())[1].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        elif fault == "frozen first node":
            self.signal_all(node, signal.SIGSTOP)
        else:
            host.cut()
        if fault.startswith("lost"):  # like a power cut, which closes no connection
            self.signal_all(node, signal.SIGKILL)
            self.launchers[node].wait()
        self.wait_for_steps(launch)
        seconds = time.monotonic() - began
        host.mend()
        self.signal_all(node, signal.SIGCONT)
        if self.launchers[node].poll() is not None:  # it was lost, or left out because it keeps failing
            self.start(node)
        return seconds
