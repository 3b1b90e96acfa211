"""Finds the ranks that cause a hang, from PyTorch's flight recorder and from each rank's stack."""

import json
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypedDict

from torch.distributed import ProcessGroup

from titan.spec.lists import name_places, name_ranks
from titan.torch_private import dump_gloo_trace, dump_nccl_trace, process_groups

# A frame of these modules means that the rank waits for others. The caller of such a frame says more about where it is.
_COMMUNICATION = (
    "torch.distributed.",
    "titan.parallel.collectives",
    "titan.parallel.gloo",
    "titan.runtime.world",
    "titan.torch_private.waits",
)
_OPERATOR_CALL = "torch._ops"  # its frame lies between a PyTorch operator and the code that calls it


class GroupState(TypedDict):
    name: str
    ranks: list[int]
    count: int  # the sequence number of the last collective that the rank entered
    operation: str


class RankReport(TypedDict):
    groups: dict[str, GroupState]
    place: str  # the function and line of the main thread
    is_waiting: bool  # whether the main thread is in a call that waits for other ranks


class Diagnosis(NamedTuple):
    finding: str
    culprits: list[int]  # all of them, although the finding lists only a few


class _Gap(NamedTuple):
    """A collective that some ranks of its group have entered and others have not."""

    group: GroupState
    missing: list[int]
    present: list[int]


def own_report() -> RankReport:
    """Returns where this rank's main thread is, and the last collective that it entered in each of its groups."""
    groups: dict[str, GroupState] = {
        group.group_name: GroupState(name=group.group_desc, ranks=list(ranks), count=0, operation="")
        for group, ranks in list(process_groups.pg_group_ranks.items())
        if isinstance(group, ProcessGroup)  # groups without this rank are listed too, with a marker
    }
    for dump in filter(None, (dump_gloo_trace, dump_nccl_trace)):
        for entry in json.loads(dump()).get("entries", []):
            group = groups.get(entry["process_group"][0])
            if group is not None and not entry["is_p2p"] and entry["collective_seq_id"] >= group["count"]:
                group["count"] = entry["collective_seq_id"]
                group["operation"] = entry["profiling_name"].rpartition(":")[2]
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    stack = list(traceback.walk_stack(innermost))
    frame, line = next((entry for entry in stack if not _is_library(entry[0])), stack[0])
    place = f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{line})"
    modules = (_module_of(entry[0]) for entry in stack)
    caller = next(module for module in modules if module != _OPERATOR_CALL)
    return RankReport(groups=groups, place=place, is_waiting=caller.startswith(_COMMUNICATION))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_library(frame: FrameType) -> bool:
    """Whether a frame is in torch, the standard library or one of titan's thin wrappers around a collective."""
    module = _module_of(frame)
    package = module.partition(".")[0]
    return module.startswith(_COMMUNICATION) or package == "torch" or package in sys.stdlib_module_names


def diagnose(reports: Mapping[int, RankReport], hosts: Sequence[str]) -> Diagnosis:
    """Explains a hang. `reports` holds the ranks that answered, and `hosts` has an entry for every rank."""
    silent = [rank for rank in range(len(hosts)) if rank not in reports]
    lines = []
    if silent:
        lines.append(f"{name_places(silent, hosts)} did not answer (dead, frozen, cut off or stuck in native code)")
    gaps = _find_gaps(reports)
    # A rank that waits in one collective is missing from the next through no fault of its own.
    waiting = {rank for gap in gaps for rank in gap.present}
    absent = {rank for gap in gaps for rank in gap.missing} - waiting
    # So is one that waits for another pipeline stage. But if all absent ranks seem to wait, they are the best clue.
    blocked = {rank for rank in absent if reports[rank]["is_waiting"]}
    if blocked != absent:
        waiting |= blocked
    root_gaps = [gap for gap in gaps if not waiting.issuperset(gap.missing)] or gaps
    culprits: set[int] = set()
    for number, gap in enumerate(root_gaps):
        missing = [rank for rank in gap.missing if rank not in waiting] or gap.missing
        culprits.update(missing)
        if number < 3:
            lines.append(
                f"{name_places(missing, hosts)} did not enter {gap.group['operation']} number {gap.group['count']} of "
                f"the {gap.group['name']} group, which {name_ranks(gap.present)} entered; rank {missing[0]} is in "
                f"{reports[missing[0]]['place']}"
            )
    if not root_gaps:  # as in a hang between pipeline stages, which exchange no collectives
        lines += _describe_places(reports)
        if any(report["is_waiting"] for report in reports.values()):
            culprits = {rank for rank, report in reports.items() if not report["is_waiting"]}
    # Ranks that seem to be missing may only be waiting for a silent one, in another group.
    return Diagnosis("; ".join(lines), silent or sorted(culprits))


def _find_gaps(reports: Mapping[int, RankReport]) -> list[_Gap]:
    furthest: dict[str, GroupState] = {}
    for report in reports.values():
        for key, group in report["groups"].items():
            if key not in furthest or group["count"] > furthest[key]["count"]:
                furthest[key] = group
    gaps = []
    for key, group in furthest.items():
        gap = _Gap(group, [], [])
        for rank in group["ranks"]:
            if rank in reports:
                own = reports[rank]["groups"].get(key)
                has_entered = (own["count"] if own else 0) >= group["count"]
                (gap.present if has_entered else gap.missing).append(rank)
        if gap.missing:
            gaps.append(gap)
    return gaps


def _describe_places(reports: Mapping[int, RankReport]) -> list[str]:
    """Says where the ranks are. The rarest places come first, as they most likely hold the cause."""
    ranks_by_place = defaultdict(list)
    for rank, report in sorted(reports.items()):
        ranks_by_place[report["place"]].append(rank)
    rarest = sorted(ranks_by_place.items(), key=lambda item: len(item[1]))[:4]
    return [f"{name_ranks(ranks)} in {place}" for place, ranks in rarest]
