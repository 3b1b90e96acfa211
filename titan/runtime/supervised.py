"""Turns an exception on a rank into a `Failure`, and runs work under a watchdog."""

import os
import socket
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from titan.runtime.agreement import Facts
from titan.runtime.disks import full_disk
from titan.runtime.failure_file import report_to_parent
from titan.runtime.signals import on_stop_signal
from titan.runtime.watchdog import TORCH_TIMEOUT_MARGIN_S, Watchdog, print_failure
from titan.runtime.world import World, join_world
from titan.spec.config import Comm
from titan.spec.errors import TitanError, error_from
from titan.spec.failure import Failure
from titan.torch_private.errors import is_out_of_memory

T = TypeVar("T")


def explain_error(error: BaseException, rank: int, memory_remedy: str = "") -> tuple[Failure, str]:
    """Returns the failure for an error on this rank, and the traceback if the error is an unexpected one."""
    if isinstance(error, TitanError):
        return error.failure, ""
    host = socket.gethostname()
    place = f"rank {rank} on {host}"
    if disk_error := full_disk(error):
        return replace(disk_error.failure, cause=f"{place}: {disk_error.cause}", ranks=[rank], hosts=[host]), ""
    if is_out_of_memory(error):
        remedy = f"{memory_remedy}. PyTorch said: {error}" if memory_remedy else f"PyTorch said: {error}"
        return Failure("out_of_memory", f"{place} ran out of memory", remedy, [rank], [host]), ""
    failure = Failure("error", f"{place} failed: {type(error).__name__}: {error}", ranks=[rank], hosts=[host])
    return failure, "".join(traceback.format_exception(error))


def run_supervised(
    work: Callable[[World], T],
    device: str,
    facts: Facts,
    timeout_s: float,
    setting: str,
    report: Callable[[Failure, bool], None] = print_failure,
) -> T:
    """Joins the job and returns `work(world)`. Among several ranks, a failure ends all of them and names the culprit.

    Some rank must call `note_progress` at least every `timeout_s`. `setting` names that limit in the message.
    `report(failure, first)` is called on a failure, as in `Watchdog`.
    """
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(Comm().trace_buf_size))
    world = join_world(device, timeout_s + TORCH_TIMEOUT_MARGIN_S, facts=facts)
    watchdog = Watchdog(world, report)
    watchdog.allow(timeout_s, setting)
    if not watchdog.active:
        return _run_alone(work, world)
    try:
        result = work(world)
        world.barrier()
    except Exception as error:
        with on_stop_signal(lambda _number: None):  # the launcher's SIGTERM must not cut the report short
            watchdog.fail(*explain_error(error, world.rank))
    watchdog.stop()
    world.close()
    return result


def _run_alone(work: Callable[[World], T], world: World) -> T:
    """Runs the only rank of a job. It explains its failure as one of several ranks would."""
    try:
        return work(world)
    except TitanError:
        raise
    except Exception as error:
        failure, stack = explain_error(error, world.rank)
        if not stack:
            raise error_from(failure) from None
        report_to_parent(failure)
        raise
    finally:
        world.close()
