"""`titan converge`: trains `converge_small`, or reads runs of it, and holds them against the reference runs."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from titan.cli.arguments import new_parser, parse_job, print_json
from titan.cli.ranks import add_node_options, checking_input, place_ranks, run_on_ranks
from titan.converge.task import PRESET, require_task
from titan.runtime.clock import launch_began
from titan.spec.errors import InputError
from titan.spec.idle import refuse_idle_overrides
from titan.spec.record import RUN_ID_VARIABLE, new_run_id, record_path


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("converge", f"Train {PRESET}, and say whether it learns as its reference runs did.")
    parser.usage = "titan converge [options] [--section.key value ...]"
    parser.epilog = "Overrides may change the layout, the kernels, the precision and the seed, but not the recipe."
    add_node_options(parser, "1")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="train nothing, and judge the runs in FOLDER")
    parser.add_argument("--json", action="store_true", help="print every check as JSON")
    parser.set_defaults(config=PRESET, max_restarts=0)
    return parser


def run(argv: list[str]) -> int:
    parser, began = _parser(), launch_began()
    with checking_input(parser, argv):
        args, config = parse_job(parser, argv)
    if args.results:
        if args.overrides or args.nproc or args.has_nnodes:
            raise InputError("--results judges runs as they were trained; leave out --nproc, --nnodes and overrides")
        return _judge(args.results, args.json)

    from titan.cli import train
    from titan.preflight.job import refuse_simulation

    with checking_input(parser, argv), redirect_stdout(sys.stderr):
        require_task(config)
        refuse_idle_overrides(config, args.overrides)
        refuse_simulation(config.comm.mode, "there is nothing to judge")
        placement = place_ranks(args, config.job.device)
        start = train.check_job(args, config, placement, placement.is_first_node)
    run_id = os.environ.setdefault(RUN_ID_VARIABLE, new_run_id())
    command, folder = train.train_command(args, placement), config.job.dump_folder
    work = partial(train.train_rank, config, command, placement, start.config, start.shape, began)
    code = run_on_ranks(
        partial(_logging_to_stderr, work), placement, command[1:], config.comm.init_timeout_seconds, folder
    )
    if code or not placement.prints_result:
        return code or 0
    return _judge(record_path(folder, run_id), args.json)


def _logging_to_stderr(work: Callable[[], int]) -> int:
    with redirect_stdout(sys.stderr):
        return work()


def _judge(source: Path, as_json: bool) -> int:
    from titan.converge import report
    from titan.converge.judge import judge_runs
    from titan.converge.reference import load_reference
    from titan.report.document import to_text
    from titan.results.read import load_results
    from titan.results.trained_runs import trained_runs
    from titan.results.verdict import EXIT_CODES

    results, reference = load_results(source), load_reference()
    runs = trained_runs(results)
    in_runs = {launch.path for one in runs for launch in one.launches}
    problems = [one.message for one in results.problems if one.path not in in_runs and not one.metric]
    if not (runs or problems):
        raise InputError(f"{source} holds no run that validates; give the dump folder of a run of {PRESET}")
    judged = judge_runs(runs, reference)
    if as_json:
        print_json(report.as_json(judged, problems, reference))
    else:
        print(to_text(report.as_blocks(judged, problems, reference)), end="")
    return EXIT_CODES[report.overall_verdict(judged, problems)]
