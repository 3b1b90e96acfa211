"""`titan train`: checks the job, and then runs it on one rank or on several."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from titan.cli import restarts
from titan.cli.arguments import job_parser, parse_job
from titan.cli.ranks import (
    Placement,
    add_node_options,
    asks_for_restarts,
    checking_input,
    place_ranks,
    run_here,
    run_on_ranks,
)
from titan.preflight.fit import check_fit
from titan.preflight.job import preflight
from titan.runtime.clock import launch_began
from titan.spec.config import JobConfig
from titan.spec.idle import refuse_idle_overrides, warn_of_idle_overrides
from titan.spec.shapes import Shape
from titan.spec.toml import as_toml
from titan.train.resume.start import Start, find_start


def _parser() -> argparse.ArgumentParser:
    parser = job_parser("train", "Train a model and measure it.")
    add_node_options(parser, "1", is_elastic=True)
    restarts.add_restart_option(parser)
    return parser


def run(argv: list[str]) -> int:
    parser, began = _parser(), launch_began()
    with checking_input(parser, argv):
        args, config = parse_job(parser, argv)
        refuse_idle_overrides(config, args.overrides)
        placement = place_ranks(args, config.job.device, config.comm.mode)
        if asks_for_restarts(args):
            restarts.check_restarts(args, config, placement)
        else:
            start = check_job(args, config, placement, placement.is_first_node)
    if asks_for_restarts(args):
        return _run_with_restarts(args, config, placement, began)
    command = train_command(args, placement)
    work = partial(train_rank, config, command, placement, start.config, start.shape, began)
    if config.comm.mode != "default":  # one process simulates all ranks
        return run_here(work)
    return run_on_ranks(work, placement, command[1:], config.comm.init_timeout_seconds, config.job.dump_folder) or 0


def check_job(args: argparse.Namespace, config: JobConfig, placement: Placement, first_node: bool) -> Start:
    start = find_start(config, placement.world_size, thorough=False, first_node=first_node)
    checked = preflight(start, "train", placement.local_ranks, placement.world_size, first_node)
    warn_of_idle_overrides(config, args.overrides, checked.layout, start.shape)
    if config.job.print_config and placement.prints_result:
        print(as_toml(config.model_dump(mode="json")), flush=True)
    return start


def _run_with_restarts(args: argparse.Namespace, config: JobConfig, placement: Placement, began: float) -> int:
    nproc, command = placement.local_ranks, train_command(args, placement)
    most = placement.world_size // nproc
    least = args.min_nodes or most
    job = restarts.describe_job(args, config, placement, command)
    with restarts.warm_ranks(config, nproc) as server:
        with restarts.telling_other_nodes(job, server, is_needed=least == most):
            start = check_job(args, config, placement, first_node=True)  # any node may become the first
        resumed = start.config
        if least < most:
            config, resumed = (restarts.for_any_node_count(one, start.config, placement) for one in (config, resumed))
            counts = restarts.node_counts(resumed, start.shape, nproc, least, most)
            job = replace(job, policy=replace(job.policy, node_counts=counts))

        def work_for(nodes: int, is_first_launch: bool) -> Callable[[], int]:
            ranks = Placement(nproc, nproc * nodes)
            return partial(train_rank, config, command, ranks, resumed, start.shape, began if is_first_launch else None)

        return restarts.run_restarting(job, server, work_for)


def train_command(args: argparse.Namespace, placement: Placement) -> list[str]:
    """Returns the command that repeats this launch, for its record."""
    words = ["titan", "train", "--config", args.config, "--nproc", str(placement.local_ranks)]
    if (nodes := placement.world_size // placement.local_ranks) > 1:
        words += ["--nnodes", str(nodes) if args.min_nodes in (None, nodes) else f"{args.min_nodes}:{nodes}"]
    if args.max_restarts:
        words += ["--max-restarts", str(args.max_restarts)]
    return [*words, *args.overrides]


def train_rank(
    config: JobConfig, command: list[str], placement: Placement, resumed: JobConfig, shape: Shape, began: float | None
) -> int:
    """Runs on each rank. `resumed` is `config` with the settings that come from its checkpoint, if it has one.

    `began` is the launcher's start on `time.perf_counter`, which a node's processes share. It is None after a restart.
    """
    from titan.train.run import run_rank

    if config.comm.mode == "fake_tensors":
        from titan.verify.dry_run import dry_run  # it loads the compiler

        return run_rank(config, command, placement.world_size, dry_run, began=began)
    simulated_size = None if config.comm.mode == "default" else placement.world_size
    check_memory = partial(check_fit, resumed, shape, placement.local_ranks, placement.world_size)
    return run_rank(config, command, simulated_size, check_memory=check_memory, began=began)
