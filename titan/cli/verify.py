"""`titan verify`: checks a config's layout and optimizations against one plain process."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from titan.cli.arguments import check_output, job_parser, parse_job
from titan.cli.ranks import add_node_options, checking_input, place_ranks, run_on_ranks
from titan.preflight.job import preflight, refuse_simulation
from titan.report.verification import verification_lines
from titan.spec.config import JobConfig
from titan.spec.files import write_atomically
from titan.spec.shapes import Shape
from titan.train.resume.start import first_start


def run(argv: list[str]) -> int:
    parser = job_parser("verify", "Train five steps in a config's layout, and compare with one plain float64 process.")
    add_node_options(parser, "1")
    parser.add_argument("--out", type=Path, help="also write every check to this JSON file")
    parser.add_argument("--json", action="store_true", help="print every check as JSON")
    with checking_input(parser, argv):
        args, config = parse_job(parser, argv)
        refuse_simulation(config.comm.mode, "there is nothing to verify")
        placement = place_ranks(args, config.job.device)
        if args.out and placement.prints_result:
            check_output(args.out, "verify.json")
        start = first_start(config, thorough=False)
        preflight(start, "verify", placement.local_ranks, placement.world_size)
    work = partial(_verify_rank, start.config, start.shape)
    result = run_on_ranks(work, placement, ["verify", *argv], config.comm.init_timeout_seconds)
    if result is None:  # only rank 0 has one
        return 0
    if args.out:
        write_atomically(args.out, json.dumps(result, indent=2) + "\n")
    print(json.dumps(result, indent=2) if args.json else "\n".join(verification_lines(result)))
    return 0 if result["passed"] else 1


def _verify_rank(config: JobConfig, shape: Shape) -> dict[str, Any] | None:
    from titan.verify.judge import verify_rank

    with redirect_stdout(sys.stderr):  # a user's model may print
        return verify_rank(config, shape)
