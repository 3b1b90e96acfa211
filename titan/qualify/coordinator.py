"""Node 0's part of a qualification: it runs the stages in order, and rewrites the record and the report after each."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from titan.qualify.agent import NodeAgent
from titan.qualify.judge import health
from titan.qualify.judge.checks import check_measures, overall, stand_in_check
from titan.qualify.judge.coverage import check_coverage, check_load
from titan.qualify.judge.limits import BASELINE
from titan.qualify.judge.nodes import check_nodes, failed_nodes
from titan.qualify.judge.training import STRAGGLER_STEPS
from titan.qualify.report.qualification import TITLE, as_blocks
from titan.qualify.stages import TITLES, NodesLost, QualifyPlan, Stages
from titan.report.document import write_document
from titan.results.cluster_records import (
    BURN_IN_MEASURES,
    MACHINE_MEASURES,
    MEASURES,
    QUALIFICATION_NAME,
    TRAINING_MEASURES,
    ClusterCheck,
)
from titan.results.verdict import FAIL, PASS, SKIPPED, UNDECIDED
from titan.spec.errors import InputError
from titan.spec.failure import Failure
from titan.spec.files import writing
from titan.spec.record import RunRecord, read_record
from titan.spec.record_fields import Summary

log = logging.getLogger(__name__)

REPORT_NAME = "report.html"
# The stage that makes each check, in the order of the report.
_STAGE_OF_CHECK = {
    **dict.fromkeys(["machine", *MACHINE_MEASURES, "corruption"], "machine"),
    "layout": "layout",
    **dict.fromkeys(["training", *TRAINING_MEASURES], "training"),
    **dict.fromkeys(["burn_in", *BURN_IN_MEASURES, "throttling", "ecc"], "burn_in"),
}
_GPU_CHECKS = ("host_to_device", "device_to_host", "energy", "clocks", "temperature", "throttling", "ecc")
_TITLES = TITLES | health.TITLES | {name: measure.title for name, measure in MEASURES.items()}


def refuse_unused_limits(
    stages: Collection[str], with_thresholds: Collection[str], in_baseline: Collection[str]
) -> None:
    """Refuses --marks or --baseline if none of the checks that it has figures for would run."""
    for option, names in (("--marks", with_thresholds), ("--baseline", in_baseline)):
        needed = sorted({_STAGE_OF_CHECK[name] for name in names if name in _STAGE_OF_CHECK})
        if needed and set(needed).isdisjoint(stages):
            raise InputError(
                f"{option} has figures only for {' and '.join(needed)}, which --only leaves out; change one of them"
            )


@contextmanager
def claim_folder(out: Path) -> Iterator[None]:
    """Locks `out`. The report and record of an earlier qualification move into the folder of its launches."""
    report, path = out / REPORT_NAME, out / QUALIFICATION_NAME
    if report.exists() and not path.exists():
        raise InputError(f"{report} is not from `titan qualify`, and would be replaced; choose another --out")
    try:
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
            lock = FileLock(out / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another titan is writing to {out}; wait for it, or choose another --out") from None
    with lock:
        if path.exists():
            kept = out / "launches" / Path(read_record(path).id).name
            kept.mkdir(parents=True, exist_ok=True)
            for file in filter(Path.exists, (report, path)):
                file.replace(kept / file.name)
            log.info(f"moved the earlier report to {kept}")
        yield


def coordinate(agent: NodeAgent, plan: QualifyPlan, record: RunRecord) -> None:
    """Waits for the nodes and runs the stages. It fills in and writes `record`, even if it is interrupted."""
    stages = Stages(agent, plan, f"launches/{record.id}")
    steps = {"machine": stages.machine, "layout": stages.layout, "training": stages.training, "burn_in": stages.burn_in}
    pending = [name for name in steps if name in plan.stages]
    nproc = plan.job.nproc

    def write() -> None:
        record.summary = _summary(stages, pending)
        if stages.machine_records:
            record.environment = stages.machine_records[0].environment
        record.write(agent.out / QUALIFICATION_NAME)
        write_document(as_blocks(record), TITLE, agent.out / REPORT_NAME)

    try:
        if agent.node_count > 1:
            log.info(f"Waiting up to {plan.timeout_s:g} s for all {agent.node_count} nodes")
        nodes = agent.wait_for_nodes(plan.timeout_s)
        hosts = [facts["host"] if facts else f"node {node}" for node, facts in enumerate(nodes)]
        stages.ranks = [{"rank": r, "host": hosts[r // nproc], "node": r // nproc} for r in range(nproc * len(nodes))]
        if len(nodes) > 1:
            stages.checks["nodes"] = check_nodes(nodes, nproc)
        nodes_are_usable = len(nodes) == 1 or stages.checks["nodes"].verdict != FAIL
        try:
            while pending and nodes_are_usable:
                write()
                steps[pending[0]]()
                pending.pop(0)
        except NodesLost as lost:
            faults = {node: f"node {node} ({hosts[node]}) stopped answering" for node in lost.nodes}
            stages.checks["nodes"] = failed_nodes(faults, nodes, nproc)
        record.finish("ok")
    finally:
        if record.status == "running":
            record.fail(Failure("interrupted", "it was stopped before its end"))
        write()


def _summary(stages: Stages, pending: Collection[str]) -> Summary:
    """Returns the record's summary so far. `pending` are the stages that have not run to their end."""
    checks = _all_checks(stages, pending)
    figures = ("tokens_per_s_per_device", "mfu", "joules_per_token", "goodput")
    summary: Summary = {
        "verdict": overall(checks),
        "ranks_at_fault": sorted({rank for check in checks for rank in check.ranks}),
        "hosts_at_fault": list(dict.fromkeys(host for check in checks for host in check.hosts)),
        "checks": [check.model_dump() for check in checks],
        "ranks": stages.ranks,
        "series": [one.series.model_dump(exclude_none=True) for found in stages.results.values() for one in found],
        "training": [
            {"ranks": count} | {key: record.summary.get(key) for key in figures}
            for count, record in stages.training_records.items()
            if not record.stand_in
        ],
    }
    if burn_ins := [record for record in stages.machine_records if record.kind == "burn_in"]:
        summary["burn_in_s"], summary["cards"] = burn_ins[-1].summary["burn_in_s"], burn_ins[-1].summary["cards"]
    summary["launches"] = stages.launches
    return summary


def _all_checks(stages: Stages, pending: Collection[str]) -> list[ClusterCheck]:
    """Returns every check in the order of the report. One that was not made says why."""
    criteria = stages.plan.criteria
    results = [one for found in stages.results.values() for one in found]
    made = stages.checks | {one.name: one for one in check_measures(results, criteria.thresholds, stages.hosts)}
    checks = [made["nodes"]] if "nodes" in made else []
    if stages.on_stand_in:
        checks.append(stand_in_check())
    for name, stage in _STAGE_OF_CHECK.items():
        has_no_fault = name not in made or made[name].verdict == PASS
        if name == stage and stage in pending and has_no_fault:
            message = "it has not run to its end"
            checks.append(ClusterCheck(name=name, title=_TITLES[name], verdict=UNDECIDED, message=message))
        elif name in ("machine", "burn_in") and has_no_fault:
            continue  # the checks of their measures say it all
        else:
            checks.append(made.get(name) or _missing_check(name, stages, made))
    if criteria.baseline and not pending and not any(BASELINE in check.limits for check in checks):
        message = "it has no figure for these stages at these rank counts and message sizes, so nothing was compared"
        checks.append(ClusterCheck(name="baseline", title="Baseline", verdict=UNDECIDED, message=message))
    checks += check_load(stages.overloaded_hosts)
    if overall(checks) == PASS:  # otherwise, some check already says why little was judged
        checks += check_coverage(checks, stages.plan.device == "cuda")
    return checks


def _missing_check(name: str, stages: Stages, made: Mapping[str, ClusterCheck]) -> ClusterCheck:
    """Returns a check that was not made. It is skipped, or undecided if the user set a threshold for it."""
    stage = _STAGE_OF_CHECK[name]
    if stage not in stages.plan.stages:
        return ClusterCheck(name=name, title=_TITLES[name], verdict=SKIPPED, message="--only leaves it out")
    reason = _why_not_made(name, stages, stage_passed=stage in made and made[stage].verdict == PASS)
    if name in stages.plan.criteria.thresholds.given:
        return ClusterCheck(
            name=name, title=_TITLES[name], verdict=UNDECIDED, message=f"it has a threshold, but {reason}"
        )
    return ClusterCheck(name=name, title=_TITLES[name], verdict=SKIPPED, message=reason)


def _why_not_made(name: str, stages: Stages, stage_passed: bool) -> str:
    nproc, nodes = stages.plan.job.nproc, stages.plan.job.nodes
    if name in _GPU_CHECKS and stages.plan.device == "cpu":
        return "the ranks run on the CPU"
    if name.endswith(("between_nodes", "all_ranks")) and nodes == 1:
        return "there is only one node"
    if name.endswith(("within_nodes", "all_ranks")) and nproc == 1:
        return "a node has only one rank"
    if name in ("scaling", "stragglers") and nproc * nodes == 1:
        return "there is only one rank"
    if not stage_passed:
        return "its stage did not run to its end"
    if stages.on_stand_in:
        return "the stand-in GPU computes nothing"
    if name == "stragglers":
        return f"it needs metrics.enable_straggler_detection, and {STRAGGLER_STEPS} steps after the warm-up"
    if name == "scaling":
        return "the job cannot run on fewer ranks"
    return "the GPUs do not report it"
