"""Find lasting changes and flapping in a series of results, and print a summary in Markdown.

Exit code: 0 if every metric was judged and none is worse, else 3; with --fail-on worse, 1 for a lasting regression.
"""

import argparse
import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from titan.cli.arguments import fraction, new_parser, print_json
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


def _date(text: str) -> datetime:
    from titan.results.read import parse_time

    try:
        return parse_time(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} should be a date, as 2026-01-31 or 2026-01-31T18:00 is") from None


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("history", __doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="run records, sweeps or TorchBench files")
    add("--metric", action="append", default=[], help="only this name or pattern; repeatable")
    add(
        "--min-change",
        type=fraction,
        help="the smallest change to report (default: 2.5%%; 0.5%% for --metric validation_loss)",
    )
    add("--since", type=_date, metavar="DATE", help="ignore the launches that began before this time, in UTC")
    add("--fail-on", choices=["worse"], help="exit with 1 during a lasting regression, or if the newest launch failed")
    add("--plot-by", choices=["date", "commit", "point"], help="the x axis (default: date, if the results have dates)")
    add("--out", type=Path, help="also write the summary with plots to a .md or .html file")
    add("--json", action="store_true", help="print JSON")
    return parser


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    if args.out and args.out.suffix.lower() not in (".md", ".html"):
        raise InputError(f"--out {args.out} names no format; end it in .md or .html")
    if args.plot_by and not args.out:
        raise InputError("--plot-by applies only to a file with plots; add --out history.html, or leave it out")

    from titan.explain import regressions
    from titan.report.comparison import verdict_blocks, verdict_json
    from titan.report.document import to_markdown, write_document
    from titan.report.history import as_blocks, as_json
    from titan.results.changes import MIN_CHANGE
    from titan.results.history_verdict import judge_history

    history = judge_history(args.folder, args.metric, args.min_change, args.since)
    is_gate = bool(args.fail_on)
    verdict = history.verdict(is_gate)
    causes = regressions.of_history(history.trends, args.min_change or MIN_CHANGE)
    blocks = [*verdict_blocks(verdict, is_gate), *regressions.as_blocks(causes)]
    blocks += as_blocks(history.trends, history.results, args.plot_by)
    if args.out:
        write_document(blocks, "Benchmark history", args.out)
    if args.json:
        for problem in history.results.problems:
            log.warning(problem.message)
        trends = as_json(history.trends, history.results)
        print_json(verdict_json(verdict) | trends | regressions.as_json(causes) | {"gate_failures": history.failures})
    else:
        print(to_markdown(blocks), end="")
    return verdict.exit_code
