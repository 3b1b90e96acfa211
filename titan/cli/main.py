"""`titan COMMAND`: finds the command's module and turns its errors into one message and an exit code."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from titan import __version__
from titan.spec.errors import TitanError

# Each is a module of this package with `run(argv) -> exit code`.
COMMANDS = {
    "train": "train a model and measure it",
    "config": "check a config and print it resolved",
    "prepare": "tokenize text into the token cache",
    "export": "write a checkpoint as a Hugging Face model",
    "verify": "check a config's layout and optimizations against one plain process",
    "plan": "predict memory and speed, and find the best layout",
    "machine": "measure matmul, memory and collective ceilings",
    "micro": "time optimizer steps or sharded embeddings, in one launch",
    "bench": "run a sweep, each repeat in a fresh process",
    "compare": "say whether two sets of results differ",
    "history": "find lasting changes and flapping in a series of results",
    "bisect": "find the commit that changed a metric",
    "report": "write tables and plots from results",
}


def _command(words: list[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="titan",
        usage="titan COMMAND [options]",
        description="A distributed Llama training benchmark.\n\ncommands:\n"
        + "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items()),
        epilog="`titan COMMAND --help` gives a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return str(parser.parse_args(words[:1] or ["--help"]).command)


def main(argv: Sequence[str] | None = None) -> int:
    words = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    show_log()
    try:
        return int(importlib.import_module(f"titan.cli.{_command(words)}").run(words[1:]))
    except SystemExit as ending:  # as from argparse, which has said why
        if not isinstance(ending.code, int):
            raise
        return ending.code
    except TitanError as error:
        print(f"titan: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Keep Python from failing again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{prefix}{record.getMessage()}", file=sys.stderr, flush=True)


def show_log() -> None:
    """Notices go to standard error, from the ranks named in LOG_RANK only, so that each shows once."""
    log = logging.getLogger("titan")
    shown = os.environ.get("RANK", "0") in os.environ.get("LOG_RANK", "0").replace(" ", "").split(",")
    log.setLevel(logging.INFO if shown or "RANK" not in os.environ else logging.ERROR)
    if not log.handlers:
        log.addHandler(_StandardError())
