"""`titan train`: checks the job, and then runs it on one rank or on several."""

import argparse
from functools import partial

from titan.cli.arguments import job_parser, parse_job
from titan.cli.ranks import Placement, add_node_options, checking_input, place_ranks, run_here, run_on_ranks
from titan.preflight.fit import check_fit
from titan.preflight.job import preflight
from titan.spec.config import JobConfig
from titan.spec.idle import refuse_idle_overrides, warn_of_idle_overrides
from titan.spec.shapes import Shape
from titan.spec.toml import as_toml
from titan.train.resume.start import find_start


def _parser() -> argparse.ArgumentParser:
    parser = job_parser("train", "Train a model and measure it.")
    add_node_options(parser, "1")
    return parser


def run(argv: list[str]) -> int:
    parser = _parser()
    with checking_input(parser, argv):
        args, config = parse_job(parser, argv)
        refuse_idle_overrides(config, args.overrides)
        placement = place_ranks(args, config.job.device, config.comm.mode)
        start = find_start(config, placement.world_size, thorough=False, first_node=placement.is_first_node)
        checked = preflight(start, "train", placement.local_ranks, placement.world_size, placement.is_first_node)
        warn_of_idle_overrides(config, args.overrides, checked.layout, start.shape)
    if config.job.print_config and placement.prints_result:
        print(as_toml(config.model_dump(mode="json")), flush=True)
    command = _command(args, placement)
    work = partial(_train_rank, config, command, placement, start.config, start.shape)
    if config.comm.mode != "default":  # one process simulates all ranks
        return run_here(work)
    return run_on_ranks(work, placement, command[1:], config.comm.init_timeout_seconds, config.job.dump_folder) or 0


def _command(args: argparse.Namespace, placement: Placement) -> list[str]:
    """Returns the command that repeats this launch, for its record."""
    words = ["titan", "train", "--config", args.config, "--nproc", str(placement.local_ranks)]
    if placement.world_size > placement.local_ranks:
        words += ["--nnodes", str(placement.world_size // placement.local_ranks)]
    return [*words, *args.overrides]


def _train_rank(config: JobConfig, command: list[str], placement: Placement, resumed: JobConfig, shape: Shape) -> int:
    """Runs on each rank. `resumed` is `config` with the settings that come from its checkpoint, if it has one."""
    from titan.train.run import run_rank

    if config.comm.mode == "fake_tensors":
        from titan.verify.dry_run import dry_run  # it loads the compiler

        return run_rank(config, command, placement.world_size, dry_run)
    simulated_size = None if config.comm.mode == "default" else placement.world_size
    check_memory = partial(check_fit, resumed, shape, placement.local_ranks, placement.world_size)
    return run_rank(config, command, simulated_size, check_memory=check_memory)
