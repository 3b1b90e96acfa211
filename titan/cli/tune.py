"""`titan tune`: measures the planner's best layouts and the job's own, and writes the fastest as a job file."""

import argparse
from pathlib import Path

from titan.cli.arguments import at_least, job_parser, parse_job, print_json, seconds
from titan.cli.ranks import rank_count
from titan.runtime.signals import exit_on_termination
from titan.spec.errors import TitanError
from titan.spec.idle import warn_of_idle_overrides


def _parser() -> argparse.ArgumentParser:
    parser = job_parser(
        "tune",
        "Measure the planner's best layouts and the job's own, and write the fastest to DIR/best.toml. Give the config "
        "and the overrides that you would train with.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for best.toml and the launches")
    about = "ranks (default: 1); `auto` is one for each GPU, or 2 without a GPU"
    add("--nproc", type=rank_count, default=1, metavar="N", help=about)
    add("--top", type=at_least(1), default=3, metavar="K", help="candidates to measure besides your own (default: 3)")
    add("--keep", action="append", default=[], metavar="KEY", help="do not change this key or pattern; repeatable")
    about = "most launches of each side in the final comparison (default: 8)"
    add("--max-repeats", type=at_least(2), default=8, metavar="N", help=about)
    add("--timeout", type=seconds, default=3600, help="seconds that one launch may take (default: 3600)")
    about = "records of this machine, for the planner"
    add("--calibrate", type=Path, nargs="+", action="extend", default=[], metavar="PATH", help=about)
    add("--json", action="store_true", help="print JSON instead of tables")
    return parser


def run(argv: list[str]) -> int:
    args, config = parse_job(_parser(), argv)
    warn_of_idle_overrides(config, args.overrides)

    from titan.report.document import to_text
    from titan.tune import report
    from titan.tune.run import TuneOptions, tune

    options = TuneOptions(args.out, args.nproc, args.top, args.keep, args.max_repeats, args.timeout, args.calibrate)
    with exit_on_termination():
        done = tune(config, options)
    if args.json:
        print_json(report.as_json(done.tuning, done.notes, done.job_file, done.command))
    else:
        print(to_text(report.as_blocks(done.tuning, done.notes, done.job_file, done.command)), end="")
    if not done.tuning.winner:
        raise TitanError(f"nothing ran, so {done.job_file} was not written; see the launches' logs in {done.launches}")
    return 0
