"""Judges one launch of `titan machine`."""

from titan.qualify.judge.checks import check_measures, overall, stand_in_check
from titan.qualify.judge.coverage import check_coverage, check_load, load_by_host, overloaded
from titan.qualify.judge.floors import floors_for
from titan.qualify.judge.health import check_cards, check_corruption, series_of
from titan.qualify.judge.limits import PEERS, Criteria, SubjectResult, combine_launches, judge_launch
from titan.qualify.thresholds import load_thresholds
from titan.results.cluster_records import MEASURES, ClusterCheck, levels
from titan.results.verdict import FAIL, UNDECIDED
from titan.spec.record import RunRecord


def judge_record(record: RunRecord, criteria: Criteria) -> list[SubjectResult]:
    return judge_launch(series_of(record), criteria, record.summary["ranks"], record.summary["busy_hosts"])


def add_verdict(record: RunRecord) -> None:
    """Adds the checks and the verdict to a record. The limits come from the peers, and from a known GPU's floors."""
    if record.stand_in:
        record.summary |= {"verdict": UNDECIDED, "checks": [stand_in_check().model_dump()], "slow_ranks": []}
        return
    gpu, device_name = record.applied["device"] == "cuda", str(record.environment.get("device_name"))
    thresholds = load_thresholds(None, device_name, gpu)
    criteria = Criteria(thresholds, floors=floors_for(device_name, gpu, thresholds))
    hosts = [one["host"] for one in record.summary["ranks"]]
    results = combine_launches([judge_record(record, criteria)], confirm=False)
    checks: list[ClusterCheck] = [
        *check_measures(results, criteria.thresholds, hosts),
        check_corruption(record.summary["mismatches"], hosts),
    ]
    if record.kind == "burn_in" and gpu:
        checks += check_cards([record], hosts)
    checks += [*check_load(overloaded(load_by_host(record), thresholds.tolerance.load)), *check_coverage(checks, gpu)]
    usual = levels([one.series for one in results])
    behind = [one.series for one in results if one.verdict == FAIL and one.missed == PEERS]
    slow = [one for one in behind if one.measure in ("matmul", "memory")]
    record.summary |= {
        "verdict": overall(checks),
        "checks": [check.model_dump() for check in checks],
        "slow_ranks": [
            {"rank": one.ranks[0], "host": hosts[one.ranks[0]], "measure": MEASURES[one.measure].metric}
            | {"ratio": one.level / usual[one.setting].usual}
            for one in slow
        ],
    }
