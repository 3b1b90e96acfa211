"""The arguments of every command that takes a job: `--config` and dotted overrides."""

import argparse

from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError
from titan.spec.load import DEFAULTS, load_config
from titan.spec.overrides import parse_overrides


def job_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"titan {command}",
        usage=f"titan {command} --config FILE [options] [--section.key value ...]",
        description=description,
        epilog="Any key of the config can be overridden, as in --training.steps 100; `titan config` lists them.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        "--job.config_file",
        "--job.config-file",
        dest="config",
        metavar="FILE",
        default="debug_model",
        help="a TOML file or a preset's name (default: debug_model)",
    )
    return parser


def parse_job(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, JobConfig]:
    """The command's own options, with the override words as `overrides`, and the config."""
    args, words = parser.parse_known_args(argv)
    args.overrides = words
    overrides = parse_overrides(words)
    for key in overrides:
        if "." not in key and not any(known.endswith(f".{key}") for known in DEFAULTS):
            options = ", ".join(a.option_strings[0] for a in parser._actions if a.option_strings and a.dest != "help")
            raise ConfigError(f"{parser.prog} has no option --{key}; it takes {options} and --section.key value")
    return args, load_config(args.config, overrides)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number of at least 1")
    return int(text)
