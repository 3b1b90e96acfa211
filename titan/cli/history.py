"""Find lasting changes and flapping in a series of results, and print a summary in Markdown."""

import logging
from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import fraction, new_parser, print_json
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    parser = new_parser("history", __doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="run records, sweeps or TorchBench files")
    parser.add_argument("--metric", action="append", default=[], help="only this name or pattern; repeatable")
    parser.add_argument("--min-change", type=fraction, default=0.025, help="the least change to report (2.5%%)")
    parser.add_argument("--out", type=Path, help="also write the summary with plots to a .md or .html file")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    if args.out and args.out.suffix.lower() not in (".md", ".html"):
        raise InputError(f"--out {args.out} names no format; end it in .md or .html")

    from titan.report.document import to_markdown, write_document
    from titan.report.history import as_blocks, as_json
    from titan.results.history import find_trends
    from titan.results.read import load_results

    results = load_results(args.folder)
    if not (trends := find_trends(results, args.metric, args.min_change)):
        causes = [problem.message for problem in results.problems] + results.skips
        raise InputError(f"{args.folder} has no usable result: {causes[0]}")
    blocks = as_blocks(trends, results)
    if args.out:
        write_document(blocks, "Benchmark history", args.out)
    if args.json:
        for problem in results.problems:
            log.warning(problem.message)
        print_json(as_json(trends, results))
    else:
        print(to_markdown(blocks), end="")
    return 0
