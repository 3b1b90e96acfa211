"""The one place that starts a child job: with a log and a time limit, and never leaving the child behind.

Sweeps, comparisons, `tune`, `qualify` and `titan.run` all call `run_titan`. The child may then start ranks of its own,
with `titan.runtime.launch`.
"""

import codecs
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from titan.runtime import torchrun
from titan.runtime.failure_file import FAILURE_VARIABLE, failure_file, read_reported
from titan.runtime.reaper import reaping
from titan.runtime.slurm import without_step
from titan.spec.errors import InputError
from titan.spec.failure import Failure
from titan.spec.files import writing
from titan.spec.record import RUN_ID_VARIABLE

_GRACE_S = 30  # between SIGTERM and SIGKILL
_POLL_S = 0.2
# These describe this process's own job, which a child is not part of.
_NOT_INHERITED = (*torchrun.VARIABLES, FAILURE_VARIABLE, RUN_ID_VARIABLE)


@dataclass(frozen=True)
class ProcessExit:
    """How a child process ended."""

    code: int | None  # None if it was stopped at its time limit
    log: Path
    timeout_s: float | None = None
    reported: Failure | None = None  # what the child itself gave as the reason

    @property
    def failure(self) -> Failure | None:
        """Why the child failed, or None after a success."""
        if self.code == 0:
            return None
        if self.code is None:
            return Failure("timeout", f"timed out after {self.timeout_s:g} s")
        if self.reported is not None:
            return self.reported
        # It crashed, or it is not titan. The last line of its log is only quoted, as a hint for the reader.
        lines = self.log.read_text(errors="replace").strip().splitlines()
        hint = f": {lines[-1].strip()[:300]}" if lines else ""
        if self.code < 0:
            return Failure("rank_died", f"killed by signal {-self.code}{hint}", signal=-self.code)
        return Failure("bad_input" if self.code == 2 else "error", f"exit code {self.code}{hint}")


def run_titan(
    arguments: Sequence[str],
    log: Path,
    timeout_s: float | None,
    variables: Mapping[str, str] | None = None,
    python: str | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    echo: bool = False,
) -> ProcessExit:
    """Runs `titan arguments` in a new process, and collects the failure that it reports. See `run_process`."""
    with failure_file() as reported:
        command = [python or sys.executable, "-m", "titan", *arguments]
        variables = {**(variables or {}), FAILURE_VARIABLE: str(reported)}
        exited = run_process(command, log, timeout_s, variables, should_stop=should_stop, echo=echo)
        return replace(exited, reported=read_reported(reported))


def run_process(
    command: str | Sequence[str],
    log: Path,
    timeout_s: float | None,
    variables: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    cleanup_command: Sequence[str] = (),
    should_stop: Callable[[], bool] = lambda: False,
    echo: bool = False,
) -> ProcessExit:
    """Runs a command until it ends, with its output in `log`. With `echo`, the output also goes to `sys.stderr`.

    A string is a shell command. It gets its own process group, since a shell does not forward signals. The child is
    stopped after `timeout_s`, or as soon as `should_stop` returns true. If this process is stopped or killed before the
    child ends, the child is killed and `cleanup_command` runs.
    """
    with reaping(cleanup_command) as reaper, ExitStack() as stack:
        child = _start(command, log, variables or {}, cwd)
        copy_output = _copier(stack.enter_context(log.open("rb"))) if echo else lambda: None
        try:
            reaper.add(child.pid)
            deadline = time.monotonic() + (timeout_s or math.inf)
            while time.monotonic() < deadline and not should_stop():
                with suppress(subprocess.TimeoutExpired):
                    return ProcessExit(child.wait(min(deadline - time.monotonic(), _POLL_S)), log)
                copy_output()
            return ProcessExit(None, log, timeout_s)
        finally:
            if child.returncode is None:
                _stop(child, whole_group=isinstance(command, str))
            copy_output()


def _start(
    command: str | Sequence[str], log: Path, variables: Mapping[str, str], cwd: Path | None
) -> subprocess.Popen[bytes]:
    shell = isinstance(command, str)
    inherited = {name: value for name, value in without_step(os.environ).items() if name not in _NOT_INHERITED}
    with writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("wb")
    try:
        with output:
            return subprocess.Popen(
                command,
                shell=shell,
                start_new_session=shell,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**inherited, **variables},
                cwd=cwd,
            )
    except OSError as error:
        raise InputError(f"cannot start a launch: {error}; check that path and its permissions") from None


def _copier(log: IO[bytes]) -> Callable[[], None]:
    """Returns a function that writes the new lines of `log` to `sys.stderr`."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def copy() -> None:
        for line in log:
            sys.stderr.write(decoder.decode(line))

    return copy


def _stop(child: subprocess.Popen[bytes], whole_group: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            if whole_group:
                os.killpg(child.pid, number)
            else:
                child.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
