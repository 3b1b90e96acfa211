"""Run a sweep: each repeat is a fresh launch, and the cases take turns. Run it again to continue it."""

import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from titan.cli.arguments import at_least, new_parser, parse_with_overrides, print_json, seconds
from titan.spec.errors import InputError


def run(argv: Sequence[str]) -> int:
    parser = new_parser("bench", __doc__)
    parser.epilog = "--section.key value overrides a setting in every case."
    parser.add_argument("sweep", help="a sweep file, or the name of one in train_configs/sweeps")
    parser.add_argument("--out", type=Path, help="the folder for the results (required)")
    parser.add_argument("--repeats", type=at_least(1), help="launches of each case")
    parser.add_argument("--nproc", type=at_least(1), help="ranks of each case that does not set its own")
    parser.add_argument("--timeout", type=seconds, dest="timeout_seconds", help="seconds that a launch may take")
    parser.add_argument("--verify", action="store_true", default=None, help="time only cases that pass titan verify")
    parser.add_argument("--case", action="append", default=[], help="run only this case or pattern; may be repeated")
    parser.add_argument("--retry-failed", action="store_true", help="repeat the launches that failed before")
    parser.add_argument("--dry-run", action="store_true", help="check the sweep and list its commands")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args, overrides = parse_with_overrides(parser, argv)
    if not args.out and not args.dry_run:
        parser.error("--out is required: name a folder for the results")

    from titan.bench.job import slurm_command
    from titan.bench.runner import run_sweep, slurm_of
    from titan.bench.sweep import load_sweep
    from titan.report import export, ranking
    from titan.report import runs as report
    from titan.report.document import to_text
    from titan.results.compare import selected
    from titan.results.ranking import rank_cases
    from titan.runtime.signals import exit_on_termination

    changes = {key: value for key in ("repeats", "nproc", "timeout_seconds", "verify") if (value := getattr(args, key))}
    sweep, cases = load_sweep(args.sweep, changes, overrides, _find_device)
    for pattern in args.case:
        if not any(selected([pattern], case.name) for case in cases):
            raise InputError(f"--case {pattern!r} matches no case; use one of {[case.name for case in cases]}")
    cases = [case for case in cases if selected(args.case, case.name)]
    if args.dry_run:
        slurm, commands = slurm_of(sweep), {}
        for case in cases:
            words = ["titan", *case.job.arguments]
            if slurm:
                words = [
                    "env",
                    f"CONFIG_FILE={case.job.config}",
                    *slurm_command(case.job, slurm, sweep.timeout_seconds),
                ]
            commands[case.name] = shlex.join(words)
        if args.json:
            print_json({"repeats": sweep.repeats, "commands": commands})
        else:
            print("\n".join(f"{name} ({sweep.repeats} launches)\n  {command}" for name, command in commands.items()))
        return 0
    with exit_on_termination():
        run_sweep(sweep, cases, args.out, args.retry_failed)
    found = report.load_report([args.out])
    rankings = rank_cases(found.groups)
    if args.json:
        print_json(export.as_json(found) | {"rankings": ranking.as_json(rankings)})
    else:
        blocks = report.as_blocks(found, ["results", "latency", "skipped", "problems"])
        print(to_text([*blocks, *ranking.as_blocks(rankings, len(found.groups))]), end="")
    return 1 if found.problems else 0


@cache
def _find_device(asked: str) -> str:
    if asked != "auto":
        return asked
    from titan.runtime.world import device_type

    return device_type(asked)
