"""What the commands with several ranks share: their options, starting the ranks, and printing an error once."""

import argparse
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from titan.cli.arguments import at_least, split_overrides
from titan.cli.output import say_error
from titan.runtime import torchrun
from titan.runtime.agreement import Disagreement
from titan.runtime.dead_job import finish_dead_job
from titan.runtime.failure_file import report_to_parent
from titan.runtime.launch import launch
from titan.runtime.slurm import slurm_nodes
from titan.runtime.torchrun import Nodes
from titan.spec.errors import InputError, TitanError, error_from
from titan.spec.files import write_atomically
from titan.spec.record import RUN_ID_VARIABLE, new_run_id, record_path

T = TypeVar("T")

WORK_NAME, RESULT_NAME = "work.pickle", "result.pickle"
_FIRST_RANK_S = 30  # for a node's first rank to print an error, after which torchrun ends the others


@dataclass(frozen=True)
class Placement:
    """Where a command's ranks run."""

    local_ranks: int
    world_size: int
    nodes: Nodes | None = None  # set if titan's launchers must meet
    is_worker: bool = False  # whether torchrun or a scheduler has already started the ranks

    @property
    def is_first_node(self) -> bool:
        if self.is_worker:
            return torchrun.place().node_rank == 0
        return self.nodes is None or self.nodes.rank == 0

    @property
    def prints_result(self) -> bool:
        """Whether this is the one process of the job that prints its result."""
        return torchrun.place().rank == 0 if self.is_worker else self.is_first_node


def rank_count(text: str) -> int | str:
    return text if text == "auto" else at_least(1)(text)


class _NodeCount(argparse.Action):
    """Notes that --nnodes was given, so that `--nnodes 1` under srun means a separate job on each node."""

    def __call__(self, _parser: Any, args: argparse.Namespace, count: Any, _option: str | None = None) -> None:
        args.min_nodes, args.nnodes = count if isinstance(count, tuple) else (count, count)
        args.has_nnodes = True


def _node_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    most = most if colon else least
    if not (least.isdecimal() and most.isdecimal() and 1 <= int(least) <= int(most)):
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, at least 1, or MIN:MAX as in 3:4")
    return int(least), int(most)


def add_node_options(parser: argparse.ArgumentParser, default: str, is_elastic: bool = False) -> None:
    """Adds --nproc, whose default is `default`, and the options for several nodes. `is_elastic` allows MIN:MAX."""
    add = parser.add_argument
    about = f"ranks on this node (default: {default}); `auto` is one for each GPU, or 2 without a GPU"
    add("--nproc", type=rank_count, metavar="N", help=about)
    about = "nodes in the job (default: the nodes that srun started, or 1)"
    if is_elastic:
        about += "; with MIN:MAX it goes on without lost nodes, at the same global batch"
    count, shown = (_node_range, "N|MIN:MAX") if is_elastic else (at_least(1), "N")
    add("--nnodes", type=count, default=1, action=_NodeCount, metavar=shown, help=about)
    add("--node-rank", type=int, default=0, metavar="N", help="this node's number, counted from 0")
    add("--rdzv-endpoint", metavar="HOST:PORT", help="where the nodes meet: node 0 and a free port on it")
    parser.set_defaults(has_nnodes=False, min_nodes=None, default_nproc=rank_count(default))


def asks_for_restarts(args: argparse.Namespace) -> bool:
    return bool(getattr(args, "max_restarts", 0)) or args.min_nodes not in (None, args.nnodes)


def nodes_of(args: argparse.Namespace) -> Nodes | None:
    """Returns this node's place, or None in a job of one node. Without --nnodes, it asks srun."""
    is_worker = torchrun.started_this() or torchrun.is_worker(args.nproc)
    if not (args.has_nnodes or is_worker) and (step := slurm_nodes()):
        return Nodes(step.count, step.rank, args.rdzv_endpoint or step.endpoint)
    if args.nnodes > 1 and not args.rdzv_endpoint:
        raise InputError(f"--nnodes {args.nnodes} needs --rdzv-endpoint HOST:PORT, a free port on node 0")
    _check_node_rank(args)
    return Nodes(args.nnodes, args.node_rank, args.rdzv_endpoint) if args.nnodes > 1 else None


def _check_node_rank(args: argparse.Namespace) -> None:
    is_spare = args.node_rank >= args.nnodes > 1 and asks_for_restarts(args)
    if not (0 <= args.node_rank < args.nnodes or is_spare):
        raise InputError(f"--node-rank {args.node_rank} does not exist with --nnodes {args.nnodes}; count from 0")


def place_ranks(args: argparse.Namespace, device: str, comm_mode: str = "default") -> Placement:
    """Works out the ranks from the options of `add_node_options`, or from torchrun. `device` is as in `job.device`."""
    if torchrun.is_worker(args.nproc or args.nnodes > 1):
        place = torchrun.place()
        if comm_mode != "default" and place.size > 1:
            raise InputError(f'comm.mode="{comm_mode}" simulates all ranks in one process; drop torchrun')
        return Placement(place.local_size or place.size, place.size, is_worker=True)
    if comm_mode == "default":
        nodes = nodes_of(args)
        node_count = nodes.count if nodes else 1
    else:  # simulated nodes do not meet
        _check_node_rank(args)
        nodes, node_count = None, args.nnodes
    nproc = args.nproc or args.default_nproc
    if nproc == "auto":
        from titan.runtime.world import count_local_ranks

        nproc = count_local_ranks(nproc, device)
    return Placement(nproc, nproc * node_count, nodes)


@contextmanager
def printed_once(kind: type[TitanError] = TitanError) -> Iterator[None]:
    """For checks that fail alike on every rank under torchrun: only the first rank of each node prints the error."""
    try:
        yield
    except kind:
        place = torchrun.place()
        if torchrun.is_worker() and place.local_rank:
            from titan.runtime.rendezvous import TELLING_S

            time.sleep(_FIRST_RANK_S + (TELLING_S if place.node_count > 1 else 0))
        raise


@contextmanager
def checking_input(parser: argparse.ArgumentParser, argv: Sequence[str]) -> Iterator[None]:
    """For the checks before a launch. If one fails on this node, the other nodes are told why instead of waiting."""
    try:
        with printed_once():
            yield
    except TitanError as error:
        tell = _way_to_other_nodes(parser.parse_known_args(split_overrides(argv)[0])[0])
        if tell is None:
            raise
        say_error(error.failure)  # first, because the other nodes may take a while
        tell(error.failure)
        raise SystemExit(error.exit_code) from None


def _way_to_other_nodes(args: argparse.Namespace) -> Callable[[Any], None] | None:
    """Returns the function that passes a failure to the other nodes, or None if there are none or they are unknown."""
    with suppress(InputError):
        if torchrun.is_worker(args.nproc or args.nnodes > 1):
            if torchrun.place().node_count > 1:
                from titan.runtime.handshake import refuse_handshake

                return refuse_handshake
        elif not asks_for_restarts(args) and (nodes := nodes_of(args)):  # such launchers meet in their own way
            from titan.runtime.rendezvous import tell_other_nodes

            return lambda failure: tell_other_nodes(nodes, failure)
    return None


def run_on_ranks(
    work: Callable[[], T], placement: Placement, words: Sequence[str], timeout_s: float, dump_folder: str | None = None
) -> T | None:
    """Calls `work` on each rank of this node, and returns what the node's first rank returned.

    If this process is itself a rank, it calls `work` here. Otherwise it starts the ranks and sends them `work` as a
    pickle, so they neither resolve the config nor run the preflight again. `words` label the ranks in `ps`.
    `dump_folder` is given if the ranks write a run record there, which is finished should they all die.
    """
    if placement.is_worker or placement.world_size == 1:
        return run_here(work)
    run_id = os.environ.setdefault(RUN_ID_VARIABLE, new_run_id())
    with tempfile.TemporaryDirectory(prefix="titan-work-") as folder:
        write_atomically(Path(folder, WORK_NAME), pickle.dumps(work))
        failed = launch("titan.cli.worker", [folder, *words], placement.local_ranks, placement.nodes, timeout_s)
        if failed is None:
            result = Path(folder, RESULT_NAME)
            return pickle.loads(result.read_bytes()) if result.exists() else None
    if dump_folder is not None:
        finish_dead_job(record_path(dump_folder, run_id), failed.failure)
    if not failed.is_printed:
        raise error_from(failed.failure)
    report_to_parent(failed.failure)
    raise SystemExit(failed.failure.exit_code)


def run_here(work: Callable[[], T]) -> T:
    """Calls `work` as one rank, and then restores the settings of the process that it changed."""
    from titan.train.process_state import restoring_process_state

    with printed_once(Disagreement), restoring_process_state():
        return work()


def run_reporting(work: Callable[[], T]) -> T:
    """Calls `work` as a rank that titan has started, and tells the launcher of an error that no watchdog has seen."""
    from titan.runtime.supervised import explain_error

    try:
        return run_here(work)
    except Exception as error:
        report_to_parent(explain_error(error, torchrun.place().rank)[0])
        raise
