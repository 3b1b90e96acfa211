"""Measure each rank, link and collective, and check for wrong bits. Exit code: 0 pass, 1 fail, 3 undecided."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from titan.cli.arguments import at_least, check_output, duration, new_parser, print_json, seconds
from titan.cli.ranks import add_node_options, checking_input, place_ranks, run_on_ranks
from titan.results.cluster_records import COLLECTIVE_MEASURES
from titan.results.verdict import EXIT_CODES
from titan.spec.errors import InputError

_JOIN_TIMEOUT_S = 1800
_REPORTING_S = 3  # for the first node to print, since a scheduler may end it when another node exits with an error


def _message_size(text: str) -> tuple[str, int]:
    name, _, mib = text.partition("=")
    if name not in COLLECTIVE_MEASURES:
        raise argparse.ArgumentTypeError(f"{text!r} should be CHECK=MIB, with one of: {', '.join(COLLECTIVE_MEASURES)}")
    return name, at_least(1)(mib)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("machine", __doc__)
    add_node_options(parser, "auto")
    add = parser.add_argument
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--max-mib", type=at_least(1), help="the largest message, in MiB (default: 1024 on GPUs, 32 on a CPU)")
    add("--message-mib", type=_message_size, action="append", metavar="CHECK=MIB", help="one collective's message size")
    add("--no-ceilings", action="store_true", help="skip the peak rates, which only `titan plan --calibrate` reads")
    add("--burn-in", type=duration, metavar="TIME", help="instead, put all ranks under load for this long, as in 10m")
    add("--timeout", type=seconds, default=600, help="seconds without progress that count as a hang (default: 600)")
    add("--out", type=Path, help="also write the record to this JSON file")
    add("--json", action="store_true", help="print the record")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)

    from titan.qualify.judge.single_launch import add_verdict
    from titan.qualify.measure.worker import Request, measure_on_rank
    from titan.qualify.report.machine_tables import as_blocks
    from titan.report.document import to_text, write_output
    from titan.runtime.world import check_gpu_count, device_type

    with checking_input(parser, argv):
        if args.burn_in and (args.max_mib or args.message_mib or args.no_ceilings):
            raise InputError("--burn-in times no messages; leave out --max-mib, --message-mib and --no-ceilings")
        placement = place_ranks(args, args.device)
        if args.out and placement.prints_result:
            check_output(args.out, "machine.json")
        device = device_type(args.device)
        if device == "cuda" and not placement.is_worker:
            check_gpu_count(placement.local_ranks)
    request = Request(device, args.max_mib, dict(args.message_mib or ()), not args.no_ceilings, args.burn_in)
    record = run_on_ranks(
        partial(measure_on_rank, request, args.timeout), placement, ["machine", *argv], _JOIN_TIMEOUT_S
    )
    if record is None:  # only the first rank of each node has one
        return 0
    record.command = ["titan", "machine", *argv]
    add_verdict(record)
    exit_code = EXIT_CODES[record.summary["verdict"]]
    if not placement.prints_result:
        time.sleep(_REPORTING_S if exit_code else 0)
        return exit_code
    if args.json:
        print_json(record.model_dump(mode="json"))
    else:
        print(to_text(as_blocks(record)), end="")
    if args.out:
        write_output(args.out, record.model_dump_json(indent=2) + "\n")
    return exit_code
