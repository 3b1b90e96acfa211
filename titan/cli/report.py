"""Write tables and plots from results."""

import logging
from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import new_parser, print_json
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    parser = new_parser("report", __doc__)
    parser.add_argument("sources", type=Path, nargs="+", metavar="DIR", help="result folders or files")
    parser.add_argument("--out", type=Path, help="a .md, .html, .csv or .json (TorchBench) file; without it, print")
    parser.add_argument("--baseline", action="append", default=[], help="add ratios against this case or pattern")
    parser.add_argument("--title", help="the heading of a .md or .html file")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    args = parser.parse_args(argv)
    suffix = args.out.suffix.lower() if args.out else None
    if suffix not in (None, ".md", ".html", ".csv", ".json"):
        raise InputError(f"--out {args.out} names no format; end it in .md, .html, .csv or .json")
    if args.baseline and (suffix in (".csv", ".json") or (args.json and not suffix)):
        raise InputError("--baseline adds a table to text, Markdown and HTML only; `titan compare --json` gives ratios")

    from titan.report import export, qualification
    from titan.report.document import to_text, write_document, write_output
    from titan.report.runs import as_blocks, load_report

    report = load_report(args.sources, args.baseline)
    if not report.groups and not report.machines:
        raise InputError(f"there is no usable result: {'; '.join([*report.problems, *report.skips][:5])}")
    if suffix == ".json" and args.out.exists() and '"format_version"' in args.out.read_text(errors="replace"):
        raise InputError(f"--out {args.out} is a run record, which the export would replace; choose another name")
    if args.out or args.json:
        for problem in report.problems:
            log.warning(problem)
    # Of one qualification, by its folder or its file, the report is the one for a vendor.
    own = [
        one for path, one in report.machines if one.kind == "qualification" and args.sources in ([path], [path.parent])
    ]
    if suffix == ".csv":
        write_output(args.out, export.to_csv(report))
    elif suffix == ".json":
        write_output(args.out, export.to_torchbench(report))
    elif suffix and own:
        write_document(qualification.as_blocks(own[0]), args.title or qualification.TITLE, args.out)
    elif suffix:
        write_document(as_blocks(report), args.title or "Benchmark report", args.out)
    if args.out:
        log.info(f"wrote {args.out}")
    if args.json:
        print_json(export.as_json(report))
    elif not args.out:
        print(to_text(as_blocks(report, ["results", "ratios", "breakdown", "machine", "skipped", "problems"])), end="")
    return 0
