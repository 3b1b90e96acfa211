"""Check runs of MLPerf's Llama 3.1 8B task against its rules, and score them. The result is unofficial."""

from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import new_parser, print_json


def run(argv: Sequence[str]) -> int:
    parser = new_parser("mlperf", __doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="DIR", help="a dump folder, or a folder of them, such as a sweep")
    add("--json", action="store_true", help="print JSON instead of tables")
    args = parser.parse_args(argv)

    from titan.mlperf import report
    from titan.mlperf.collect import collect_runs
    from titan.mlperf.requirements import require_package
    from titan.mlperf.score import score_runs
    from titan.report.document import Block, Heading, Items, Paragraph, Table, to_text
    from titan.results.verdict import Verdict

    require_package("titan mlperf")
    found = collect_runs(path for folder in args.folders for path in _records_in(folder))
    result = score_runs(found.runs)
    verdict = Verdict(result.failures, result.undecided)
    if args.json:
        print_json(report.as_json(result, found.unstarted, verdict.word))
        return verdict.exit_code
    blocks: list[Block] = [Heading(report.TITLE)]
    if rows := report.rows(result):
        blocks.append(Table(report.HEADER, rows))
    for title, messages in report.lists(result, found.unstarted).items():
        blocks += [Paragraph(title), Items(messages)]
    print(to_text([*blocks, Paragraph(report.last_line(result, verdict.word))]), end="")
    return verdict.exit_code


def _records_in(folder: Path) -> list[Path]:
    from titan.results.folders import result_files
    from titan.results.manifest import MANIFEST_NAME
    from titan.spec.errors import InputError
    from titan.spec.record import RECORD_NAME

    remedy = "give the job.dump_folder of each run, or a folder that holds them"
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder", remedy=remedy)
    files = list(result_files(folder))
    # A sweep sets a failed or interrupted launch aside when it repeats it. That launch still counts as a miss.
    for sweep in [path.parent for path in files if path.name == MANIFEST_NAME]:
        files += result_files(sweep / ".set-aside")
    if not (records := [path for path in files if path.name == RECORD_NAME]):
        raise InputError(f"{folder} holds no {RECORD_NAME}, which a log is checked against", remedy=remedy)
    return records
