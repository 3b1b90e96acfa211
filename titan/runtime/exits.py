"""Explains why a node's ranks have exited, from their exit codes, their own report and their crash notes."""

import logging
import signal
import socket
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from titan.runtime.crash_notes import KILL_REMEDY, LocalRank
from titan.spec.failure import Failure, signal_name

log = logging.getLogger(__name__)

FROZEN_AFTER_S = 3  # a rank that outlives its own hard timeout by this long is frozen


class RanksFailed(NamedTuple):
    failure: Failure
    is_printed: bool  # whether the ranks have printed it themselves


def explain_exits(exit_codes: Mapping[int, int], reported: Failure | None, notes: Iterable[LocalRank]) -> RanksFailed:
    """Returns the failure behind the `exit_codes`, which are by rank. A negative one is a signal."""
    host = socket.gethostname()
    # After the first failure, the agent itself ends the other ranks with SIGTERM.
    killed = {rank: -code for rank, code in exit_codes.items() if code < 0 and code != -signal.SIGTERM}
    # Without a watchdog, a rank reports the death of its peer as an error of its own.
    if reported is not None and not (killed and reported.kind == "error"):
        for rank, number in killed.items():
            log.warning(f"rank {rank} on {host} was killed by {signal_name(number)}")
        return RanksFailed(reported, is_printed=True)
    for worker in notes:
        if worker.rank in exit_codes and (failure := worker.crash() or worker.hang()):
            print(worker.stacks(), end="", file=sys.stderr)
            return RanksFailed(replace(failure, signal=killed.get(worker.rank)), is_printed=False)
    rank = min(killed or exit_codes)
    if (code := exit_codes[rank]) >= 0:
        cause = f"rank {rank} on {host} exited with code {code}"
        return RanksFailed(Failure("rank_died", cause, "see its output above", [rank], [host]), is_printed=False)
    cause = f"rank {rank} on {host} was killed by {signal_name(-code)}"
    remedy = KILL_REMEDY if -code == signal.SIGKILL else "see its output above"
    return RanksFailed(Failure("rank_died", cause, remedy, [rank], [host], -code), is_printed=False)
