"""`titan COMMAND`: runs the command's module, and turns its errors into one message and an exit code."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from titan import __version__
from titan.cli.output import NamedOutput, RedactedOutput, discard_output, say_error, show_log
from titan.runtime.disks import full_disk
from titan.runtime.signals import holding_profile_requests
from titan.spec.errors import TitanError

# Each is a module of this package with `run(argv) -> exit code`.
COMMANDS = {
    "qualify": "check whether a cluster is healthy, and name what is at fault",
    "train": "train a model and measure it",
    "status": "show a run over all its launches: state, failures and goodput",
    "validate": "evaluate a checkpoint or a Hugging Face model, without training",
    "config": "check a config and print it resolved",
    "prepare": "tokenize text or conversations into the token cache",
    "export": "write a checkpoint as a Hugging Face model",
    "verify": "check a config's layout and optimizations against one plain process",
    "converge": "check that this build, layout and precision learn as they should",
    "plan": "predict memory and speed, and find the best layout",
    "tune": "measure the best layouts, and write the fastest as a job file",
    "machine": "measure ranks, links and collectives, or burn them in",
    "micro": "time optimizer steps or sharded embeddings, in one launch",
    "bench": "run a sweep, each repeat in a fresh process",
    "compare": "say whether two sets of results differ",
    "explain": "say where a run's time goes, or why one run is slower than another",
    "history": "find lasting changes and flapping in a series of results",
    "bisect": "find the commit that changed a metric",
    "mlperf": "check and score runs of MLPerf's Llama 3.1 8B task, unofficially",
    "report": "write tables and plots from results",
    "slurm": "print a Slurm script that runs a command on every node",
}


def _command(words: list[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="titan",
        usage="titan COMMAND [options]",
        description="A distributed LLM training benchmark.\n\ncommands:\n"
        + "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items()),
        epilog="`titan COMMAND --help` gives a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return str(parser.parse_args(words[:1] or ["--help"]).command)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command in this process and returns its exit code. Without `argv`, it reads `sys.argv`."""
    words = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    return run_as_command(lambda: _run(words), owns_process=argv is None)


def run_as_command(command: Callable[[], int], owns_process: bool) -> int:
    """Calls `command` with titan's log and redacted output, and reports its error. Returns the exit code."""
    errors: Any = RedactedOutput(sys.stderr)
    if owns_process:
        sys.stderr = errors  # until the process ends, which may print a traceback
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # TOML is UTF-8 in every locale
    show_log()
    try:
        with (
            holding_profile_requests(until_exit=owns_process),
            _restoring_variables(),
            redirect_stdout(NamedOutput(sys.stdout)),
            redirect_stderr(errors),
        ):
            code = command()
            sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has exited, as `head` does
        discard_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except Exception as error:
        known = error if isinstance(error, TitanError) else full_disk(error)
        if known is None:
            raise
        say_error(known.failure)
        return known.exit_code


@contextmanager
def _restoring_variables() -> Iterator[None]:
    """Restores the environment for a calling program. Workers and PyTorch take some settings only from there."""
    before, path = dict(os.environ), list(sys.path)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        sys.path[:] = path  # importing a user's model adds the working folder


def _run(words: list[str]) -> int:
    try:
        command = importlib.import_module(f"titan.cli.{_command(words)}")
        from titan.cli.arguments import refuse_urls

        refuse_urls(words[1:])
        return int(command.run(words[1:]))
    except SystemExit as exiting:  # for example from argparse, which has printed the reason
        if not isinstance(exiting.code, int):
            raise
        return exiting.code
