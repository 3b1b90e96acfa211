"""`titan validate`: computes the loss of a checkpoint or a Hugging Face model on held-out data, without training."""

import logging
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from titan.cli.arguments import CONFIG_OPTIONS, job_parser, parse_job, print_json
from titan.cli.ranks import add_node_options, checking_input, place_ranks, run_on_ranks
from titan.preflight.job import preflight, refuse_simulation
from titan.spec import legacy
from titan.spec.config import JobConfig
from titan.spec.overrides import parse_overrides
from titan.spec.record import VALIDATION, RunRecord, record_path
from titan.spec.stand_in import NOTICE
from titan.train.resume.evaluation import evaluation_start

log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    parser = job_parser("validate", "Evaluate the job's newest checkpoint, or checkpoint.initial_load_path.")
    add_node_options(parser, "1")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    with checking_input(parser, argv):
        args, config = parse_job(parser, argv)
        refuse_simulation(config.comm.mode, "its loss means nothing")
        overridden = legacy.translate(parse_overrides(args.overrides)).settings
        has_config_option = any(word.partition("=")[0] in CONFIG_OPTIONS for word in argv)
        placement = place_ranks(args, config.job.device)
        start = evaluation_start(config, placement.world_size, overridden, has_config_option)
        preflight(start, "validate", placement.local_ranks, placement.world_size)
    for notice in start.notices:
        log.warning(notice)
    words = ["validate", "--config", args.config, *args.overrides, *(["--json"] if args.json else [])]
    work = partial(_validate_rank, start.config, ["titan", *words, "--nproc", str(placement.local_ranks)])
    record = run_on_ranks(work, placement, words, config.comm.init_timeout_seconds, config.job.dump_folder)
    if record and placement.prints_result:
        _show(record, args.json)
    return 0


def _validate_rank(config: JobConfig, command: list[str]) -> RunRecord:
    """Runs on each rank. `config` names one checkpoint, so a job that saves meanwhile changes nothing."""
    from titan.train.evaluate import evaluate
    from titan.train.run import run_rank

    records: list[RunRecord] = []
    with redirect_stdout(sys.stderr):  # a user's model may print
        exit_code = run_rank(config, command, None, evaluate, VALIDATION, records.append)
    if exit_code:  # `run_rank` has printed the error
        raise SystemExit(exit_code)
    return records[0]


def _show(record: RunRecord, as_json: bool) -> None:
    path = record_path(record.config["job"]["dump_folder"], record.id)
    result: dict[str, Any] = {key: record.applied[key] for key in ("model", "step", "data")}
    result |= {"validation_bits_per_byte": None, **record.summary, "record": str(path)}
    if record.stand_in:
        result["stand_in"] = True
    if as_json:
        print_json(result)
        return
    from titan.metrics.console import validation_line

    print(f"model: {result['model']}\ndata: {result['data']}")
    print(
        NOTICE if record.stand_in else f"{validation_line(record.summary)}  over {result['validation_tokens']:,} tokens"
    )
