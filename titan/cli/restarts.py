"""`titan train --max-restarts N` and `--nnodes MIN:MAX`: checks such a job, and hands it to the restarting launcher."""

import argparse
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from titan.cli.arguments import at_least
from titan.cli.main import run_as_command
from titan.cli.output import say_error
from titan.cli.ranks import Placement, run_reporting
from titan.data.precheck import check_inputs
from titan.runtime.failure_file import report_to_parent
from titan.runtime.launch import share_cores
from titan.runtime.restarts.fork_server import ForkServer
from titan.runtime.restarts.plan import NEVER_RETRIED, Policy, RestartingJob, WorkFor
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.errors import ConfigError, InputError, TitanError, error_from
from titan.spec.layout import resolve_layout
from titan.spec.load import changed
from titan.spec.record import RunRecord
from titan.spec.shapes import Shape

log = logging.getLogger(__name__)


def add_restart_option(parser: argparse.ArgumentParser) -> None:
    about = "go on from the newest checkpoint after up to N failures (default: 0); needs checkpoint.enable"
    parser.add_argument("--max-restarts", "--max_restarts", type=at_least(0), default=0, metavar="N", help=about)


def check_restarts(args: argparse.Namespace, config: JobConfig, placement: Placement) -> None:
    option = "--max-restarts" if args.max_restarts else "--nnodes MIN:MAX"
    if placement.is_worker:
        raise InputError(f"torchrun has already started the ranks; leave out {option}, or drop torchrun")
    if config.comm.mode != "default":
        raise ConfigError(f'comm.mode="{config.comm.mode}" only simulates a job; leave out {option}')
    if not config.checkpoint.enable:
        raise ConfigError(f"{option} needs checkpoints to go on from; add --checkpoint.enable")


def for_any_node_count(config: JobConfig, resumed: JobConfig, placement: Placement) -> JobConfig:
    """Fixes the global batch at that of all nodes, or of the checkpoint. Fewer nodes then accumulate more.

    The sequences that validation reads are fixed too.
    """
    layout, validation = resolve_layout(resumed, placement.world_size), config.validation
    fixed = {"training.global_batch_size": layout.global_batch_size, "training.shrink_local_batch": True}
    if validation.steps > 0 and validation.sequences is None:
        fixed["validation.sequences"] = validation.steps * layout.dp * layout.local_batch_size
    return changed(config, fixed)


def node_counts(config: JobConfig, shape: Shape, nproc: int, least: int, most: int) -> list[int]:
    """Returns the numbers of nodes from `least` to `most` that fit the layout and the global batch."""
    counts, problem = [], None
    for count in range(least, most):
        try:
            check_job(config, count * nproc, shape)
            counts.append(count)
        except ConfigError as error:
            problem = error
    if problem is None:
        return [*counts, most]
    rows, dp = config.training.global_batch_size, resolve_layout(config, most * nproc).dp
    if not counts:
        raise ConfigError(
            f"--nnodes {least}:{most} cannot go on with fewer than {most} nodes. On {most - 1}: {problem.cause}",
            remedy=f"lower MIN, or choose degrees and a training.global_batch_size (now {rows}) that fit both, such as "
            f"a multiple of {math.lcm(dp, max(dp * (most - 1) // most, 1))} with data_parallel_shard_degree=-1",
        )
    usable = ", ".join(map(str, [*counts, most]))
    log.info(f"restarts: the layout and the global batch of {rows} fit {usable} nodes; any further node stands by")
    return [*counts, most]


@contextmanager
def warm_ranks(config: JobConfig, nproc: int) -> Iterator[ForkServer]:
    """Starts the process that forks the ranks. It imports what they need while the launcher checks the job."""
    share_cores(nproc)
    modules = ["titan.cli.train", "titan.train.run", "titan.train.process_state"]
    if config.metrics.enable_tensorboard:
        modules += ["torch.utils.tensorboard"]
    if config.compile.enable:
        modules += ["torch._inductor.compile_fx", "torch._inductor.lowering"]
    with closing(ForkServer(modules)) as server:
        yield server


def describe_job(
    args: argparse.Namespace, config: JobConfig, placement: Placement, command: list[str]
) -> RestartingJob:
    """Returns the job as it is on all of its nodes."""
    nodes = placement.nodes
    return RestartingJob(
        policy=Policy(args.max_restarts, [nodes.count if nodes else 1]),
        nproc=placement.local_ranks,
        node_rank=nodes.rank if nodes else 0,
        endpoint=nodes.endpoint if nodes else None,
        dump_folder=config.job.dump_folder,
        record=RunRecord(command=command, config=config.model_dump(mode="json")),
        init_timeout_s=config.comm.init_timeout_seconds,
        train_timeout_s=config.comm.train_timeout_seconds,
        check_files=partial(check_inputs, config),
    )


@contextmanager
def telling_other_nodes(job: RestartingJob, server: ForkServer, is_needed: bool) -> Iterator[None]:
    """For the checks before a launch. If one fails on a node that `is_needed`, the others end too, and say why."""
    try:
        yield
    except TitanError as error:
        if job.endpoint is None or not is_needed:
            raise
        from titan.runtime.rendezvous import as_refusal
        from titan.runtime.restarts.agent import run_with_restarts

        say_error(error.failure)  # first, because the other nodes may take a while
        with suppress(TitanError):
            run_with_restarts(replace(job, refusal=as_refusal(error.failure, job.node_rank)), server, lambda *_: int)
        raise SystemExit(error.exit_code) from None


def run_restarting(job: RestartingJob, server: ForkServer, work_for: WorkFor) -> int:
    """Runs this node's part of the job. Returns the exit code."""
    from titan.runtime.restarts.agent import run_with_restarts

    verdict = run_with_restarts(job, server, lambda *launch: partial(_as_rank, work_for(*launch)))
    if verdict is None:
        return 0
    is_printed = verdict.kind in NEVER_RETRIED and job.endpoint is None  # by a rank, in this same output
    if verdict.kind != "interrupted" and not is_printed:
        raise error_from(verdict)
    report_to_parent(verdict)
    return verdict.exit_code


def _as_rank(work: Callable[[], int]) -> int:
    return run_as_command(partial(run_reporting, work), owns_process=True)
