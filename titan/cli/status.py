"""Show a training run over all its launches: its state, its failures, its goodput and what it has cost."""

from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import new_parser, print_json
from titan.spec.errors import InputError


def run(argv: Sequence[str]) -> int:
    parser = new_parser("status", __doc__)
    parser.add_argument("folder", type=Path, metavar="DUMP_FOLDER", help="the run's job.dump_folder")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    args = parser.parse_args(argv)

    from titan.report.document import to_text
    from titan.report.whole_run import as_blocks, as_json
    from titan.results.whole_run import read_whole_run

    whole_run = read_whole_run(args.folder)
    if whole_run is None:
        problem = "holds no record of training in runs/" if args.folder.is_dir() else "is not a folder"
        above = next((folder for folder in args.folder.parents if (folder / "runs").is_dir()), None)
        remedy = "give the job.dump_folder of a run that has started" + (f", such as {above}" if above else "")
        raise InputError(f"{args.folder} {problem}", remedy=remedy)
    if args.json:
        print_json(as_json(whole_run))
    else:
        print(to_text(as_blocks(whole_run)), end="")
    return 0
