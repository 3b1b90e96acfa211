"""Time optimizer steps, or training steps of sharded embeddings, in one launch. `titan bench` can repeat it."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from titan.bench.job import BenchJob
from titan.cli.arguments import at_least, new_parser, parse_with_overrides, print_json
from titan.cli.ranks import Placement, printed_once, run_on_ranks
from titan.preflight.micro import preflight_micro
from titan.runtime import torchrun
from titan.runtime.signals import exit_on_termination
from titan.spec.hardware import GIB
from titan.spec.micro import OptimizerConfig, load_micro
from titan.spec.record import RunRecord, record_path
from titan.spec.stand_in import NOTICE

_JOIN_TIMEOUT_S = 1800


def run(argv: Sequence[str]) -> int:
    parser = new_parser("micro", __doc__)
    parser.epilog = "--section.key value overrides a setting; docs/micro.md lists them."
    parser.add_argument("benchmark", choices=["optimizer", "embeddings"])
    parser.add_argument(
        "--config", help="for optimizer, the job whose model to use; for embeddings, a file of settings"
    )
    parser.add_argument("--nproc", type=at_least(1), help="ranks (default: 1); for several nodes, use torchrun")
    parser.add_argument("--json", action="store_true", help="print the record")
    with printed_once():
        args, overrides = parse_with_overrides(parser, argv)
        placement = _place(args.nproc)
        config = load_micro(args.benchmark, args.config, overrides, placement.world_size)
        device = preflight_micro(config, placement.local_ranks)

    from titan.micro.run import run_rank

    words = BenchJob(args.config, overrides, placement.local_ranks, benchmark=args.benchmark).arguments
    work = partial(run_rank, config, ["titan", *words])
    with exit_on_termination() if placement.world_size == 1 else nullcontext():
        record = run_on_ranks(work, placement, words, _JOIN_TIMEOUT_S, config.job.dump_folder)
    if record and placement.prints_result:
        if isinstance(config, OptimizerConfig):
            label = config.case_name(device, placement.world_size)
        else:
            label = config.embeddings.sharding
        _show(record, label, record_path(config.job.dump_folder, record.id), args.json)
    return 0


def _place(nproc: int | None) -> Placement:
    if torchrun.is_worker(nproc):
        place = torchrun.place()
        return Placement(place.local_size or place.size, place.size, is_worker=True)
    return Placement(nproc or 1, nproc or 1)


def _show(record: RunRecord, label: str, path: Path, as_json: bool) -> None:
    from titan.report.document import to_text
    from titan.report.load import Report
    from titan.report.runs import results_table
    from titan.results.groups import Group
    from titan.results.read import Launch

    if as_json:
        print_json(record.model_dump(mode="json"))
    elif record.status == "skipped":
        print(f"skipped: {record.error}")
    elif record.stand_in:
        print(f"peak memory {(record.summary['peak_memory_bytes'] or 0) / GIB:.2f} GiB; {NOTICE}")
    else:
        print(to_text(results_table(Report([Group(label, [Launch(path, record, {})])], []))[:1]), end="")
    print(f"the record is {path}", file=sys.stderr)
