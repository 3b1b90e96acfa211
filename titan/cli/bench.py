"""Run a sweep. Each repeat is a fresh launch, and the cases alternate. The same command continues a stopped sweep."""

import argparse
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from titan.cli.arguments import at_least, new_parser, parse_with_overrides, print_json, seconds
from titan.runtime.signals import exit_on_termination


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("bench", __doc__)
    parser.epilog = "--section.key value overrides a setting in every case."
    add = parser.add_argument
    add("sweep", help="a sweep file, or the name of one in train_configs/sweeps")
    add("--out", type=Path, help="the folder for the results (required)")
    add("--repeats", type=at_least(1), help="launches of each case")
    add("--nproc", type=at_least(1), help="ranks of each case that does not set its own")
    add("--timeout", type=seconds, dest="timeout_seconds", help="seconds that one launch may take")
    add("--verify", action="store_true", default=None, help="time only the cases that pass titan verify")
    add("--rank-by", metavar="METRIC", help="the metric that picks the winner (default: the sweep's, or the speed)")
    add("--case", action="append", default=[], help="run only this case or pattern; repeatable")
    add("--retry-failed", action="store_true", help="repeat the launches that failed before")
    add("--dry-run", action="store_true", help="check the sweep and list its commands")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args, overrides = parse_with_overrides(parser, argv)
    if not args.out and not args.dry_run:
        parser.error("--out is required: name a folder for the results")

    from titan.bench.runner import command_line, run_sweep
    from titan.bench.sweep import load_sweep, select_cases, warn_of_useless_settings
    from titan.report import export, quality_ranking, ranking
    from titan.report import runs as report
    from titan.report.document import to_text
    from titan.report.load import load_report
    from titan.results.ranking import rank_cases

    keys = ("repeats", "nproc", "timeout_seconds", "verify", "rank_by")
    changes = {key: getattr(args, key) for key in keys if getattr(args, key) is not None}
    sweep, cases = load_sweep(args.sweep, changes, overrides, _find_device)
    warn_of_useless_settings(sweep, cases)
    cases = select_cases(cases, args.case)
    if args.dry_run:
        commands = {case.name: command_line(sweep, case) for case in cases}
        seeds = sweep.seeds[: sweep.repeats] if sweep.seeds else []
        if args.json:
            print_json({"repeats": sweep.repeats, "commands": commands} | ({"seeds": seeds} if seeds else {}))
        else:
            each = f"{sweep.repeats} launches" + (f", with --debug.seed {', '.join(map(str, seeds))}" if seeds else "")
            print("\n".join(f"{name} ({each})\n  {command}" for name, command in commands.items()))
        return 0
    with exit_on_termination():
        run_sweep(sweep, cases, args.out, args.retry_failed)
    found = load_report([args.out])
    rankings = rank_cases(found.groups)
    if args.json:
        print_json({"rankings": ranking.as_json(rankings)} | export.as_json(found))
    else:
        blocks = report.as_blocks(found, ["results", "quality", "latency", "skipped", "problems"])
        if sweep.rank_by:
            blocks += ranking.winners(found)
        else:
            blocks += [*ranking.as_blocks(rankings, len(found.groups)), *quality_ranking.suggestion(found.recipes)]
        print(to_text(blocks), end="")
    return 1 if found.problems else 0


@cache
def _find_device(asked: str) -> str:
    if asked != "auto":
        return asked
    from titan.runtime.world import device_type

    return device_type(asked)
