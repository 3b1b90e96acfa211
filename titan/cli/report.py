"""Write tables and plots from results."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from titan.cli.arguments import new_parser, print_json
from titan.spec.errors import InputError

if TYPE_CHECKING:
    from titan.report.load import Report

log = logging.getLogger(__name__)

_PRINTED_SECTIONS = (
    *("whole_run", "results", "quality", "winner", "ratios", "quality_ratios"),
    *("breakdown", "machine", "skipped", "problems"),
)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = new_parser("report", __doc__)
    parser.add_argument("sources", type=Path, nargs="+", metavar="DIR", help="result folders or files")
    parser.add_argument("--out", type=Path, help="a .md, .html, .csv or .json (TorchBench) file; without it, print")
    parser.add_argument("--baseline", action="append", default=[], help="add ratios against this case or pattern")
    parser.add_argument(
        "--rank-by",
        action="append",
        default=[],
        metavar="METRIC",
        help="name the winner by this metric, in place of a sweep's own; repeatable",
    )
    parser.add_argument("--title", help="the heading of a .md or .html file")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    args = parser.parse_args(argv)
    suffix = args.out.suffix.lower() if args.out else None
    if suffix not in (None, ".md", ".html", ".csv", ".json"):
        raise InputError(f"--out {args.out} names no format; end it in .md, .html, .csv or .json")
    if args.baseline and (suffix in (".csv", ".json") or (args.json and not suffix)):
        raise InputError("--baseline adds a table to text, Markdown and HTML only; `titan compare --json` gives ratios")
    if args.rank_by and suffix in (".csv", ".json") and not args.json:
        raise InputError(
            f"--rank-by names a winner, for which a {suffix} file has no place; add --json, or leave it out"
        )
    return args


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)

    from titan.qualify.report.sections import cluster_section
    from titan.report.document import to_text
    from titan.report.export import as_json
    from titan.report.load import load_report
    from titan.report.runs import as_blocks

    report = load_report(args.sources, args.baseline, args.rank_by)
    report.require_results()
    report = replace(report, machine_section=cluster_section(report.machines))
    if args.out or args.json:
        for problem in report.problems:
            log.warning(problem)
    if args.out:
        _write(report, args)
        log.info(f"wrote {args.out}")
    if args.json:
        print_json(as_json(report))
    elif not args.out:
        print(to_text(as_blocks(report, _PRINTED_SECTIONS)), end="")
    return 0


def _write(report: "Report", args: argparse.Namespace) -> None:
    """Writes the file `--out` in the format that its suffix names."""
    from titan.qualify.report import qualification
    from titan.report import export
    from titan.report.document import write_document, write_output
    from titan.report.runs import as_blocks

    suffix, only_qualification = args.out.suffix.lower(), report.only_qualification(args.sources)
    if suffix == ".csv":
        write_output(args.out, export.to_csv(report))
    elif suffix == ".json":
        export.refuse_to_replace_record(args.out)
        write_output(args.out, export.to_torchbench(report))
    elif only_qualification:
        write_document(qualification.as_blocks(only_qualification), args.title or qualification.TITLE, args.out)
    else:
        write_document(as_blocks(report), args.title or "Benchmark report", args.out)
