"""Works out which rank is missing from which collective, from PyTorch's flight recorder."""

import json
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from titan.runtime.agreement import name_ranks
from titan.torch_private import dump_gloo_trace, dump_nccl_trace, process_groups

Report = dict[str, Any]


def own_report() -> Report:
    """Where this rank's main thread is, and the last collective that it entered in each of its groups."""
    groups = {
        group.group_name: {"name": group.group_desc, "ranks": list(ranks), "count": 0, "operation": ""}
        for group, ranks in list(process_groups.pg_group_ranks.items())
        if isinstance(group, ProcessGroup)  # groups without this rank are there too, as a marker
    }
    for dump in filter(None, (dump_gloo_trace, dump_nccl_trace)):
        for entry in json.loads(dump()).get("entries", []):
            group = groups.get(entry["process_group"][0])
            if group is not None and not entry["is_p2p"] and entry["collective_seq_id"] >= group["count"]:
                group.update(count=entry["collective_seq_id"], operation=entry["profiling_name"].rpartition(":")[2])
    frame = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[-1]
    return {"groups": groups, "place": f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"}


def diagnose(reports: dict[int, Report], world_size: int) -> str:
    """`reports` holds the ranks that answered."""
    leaders: dict[str, dict[str, Any]] = {}
    for report in reports.values():
        for key, group in report["groups"].items():
            if group["count"] > leaders.get(key, {"count": 0})["count"]:
                leaders[key] = group
    silent = [rank for rank in range(world_size) if rank not in reports]
    gaps = []
    for key, group in leaders.items():
        counts = {
            rank: reports[rank]["groups"].get(key, {}).get("count", 0) for rank in group["ranks"] if rank in reports
        }
        if behind := [rank for rank, count in counts.items() if count < group["count"]]:
            gaps.append((group, behind, [rank for rank in counts if rank not in behind]))
    # A rank that waits in one collective is missing from the next through no fault of its own.
    waiting = {rank for _, _, present in gaps for rank in present}
    causes = [gap for gap in gaps if not waiting.issuperset(gap[1])] or gaps
    lines = [f"{name_ranks(silent)} did not answer (dead, stopped, cut off or stuck in native code)"] if silent else []
    for group, behind, present in causes[:3]:
        culprits = [rank for rank in behind if rank not in waiting] or behind
        lines.append(
            f"{name_ranks(culprits)} missing from {group['operation']} number {group['count']} of the {group['name']} "
            f"group, which {name_ranks(present)} entered; rank {culprits[0]} is in {reports[culprits[0]]['place']}"
        )
    if not causes:
        places: dict[str, list[int]] = {}
        for rank, report in sorted(reports.items()):
            places.setdefault(report["place"], []).append(rank)
        lines += [
            f"{name_ranks(ranks)} in {place}" for place, ranks in sorted(places.items(), key=lambda p: len(p[1]))[:4]
        ]
    return "; ".join(lines)
