"""The checks of a machine or burn-in record that are no rates: wrong bits, throttling and memory errors."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from titan.results.acceptance.checks import ClusterCheck, hosts_of, name_places
from titan.results.acceptance.standing import FAIL, PASS, SKIPPED, UNDECIDED
from titan.runtime.agreement import some
from titan.spec.measures import Samples
from titan.spec.record import RunRecord

# NVML's clock event reasons. The others are idling, the power cap, and clocks that someone has set.
_SLOWDOWNS = {
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_STRETCH = 3  # intervals
_LASTING = 0.25  # of the burn-in's intervals
TITLES = {"corruption": "Silent corruption", "throttling": "Throttling", "ecc": "ECC errors"}

Card = dict[str, Any]


def series_of(record: RunRecord) -> list[Samples]:
    """A record's samples, and what follows from a burn-in's."""
    series = [Samples.model_validate(one) for one in record.summary.get("series", [])]
    if record.kind != "burn_in":
        return series
    if record.applied["device"] == "cpu":  # all ranks are at work at once, and may be more than the cores
        series = [Samples(measure=one.measure, ranks=one.ranks, values=one.undisturbed) for one in series]
    series += [_drift(one, record.applied["device"] == "cpu") for one in series]
    for rank, card in enumerate(record.summary["cards"]):
        if not card["problem"] and all(clocks := readings(card, "sm_clock_mhz")) and clocks:
            series.append(Samples(measure="clocks", ranks=[rank], values=clocks))
        if hottest := max(readings(card, "temperature_c"), default=0):
            series.append(Samples(measure="temperature", ranks=[rank], values=[hottest]))
    return series


def _drift(rates: Samples, on_cpu: bool) -> Samples:
    """The slowest stretch against the best third. A GPU is steady enough for a short stretch to count."""
    values, third = rates.values, len(rates.values) // 3
    best = max(median(values[start : start + third]) for start in range(0, 3 * third, third))
    length = third if on_cpu else _STRETCH
    slowest = min((values[start : start + length] for start in range(len(values) - length + 1)), key=fmean)
    return Samples(measure="drift", ranks=rates.ranks, values=[value / best for value in slowest])


def readings(card: Card, key: str) -> list[Any]:
    return [interval[key] for interval in card["intervals"] if interval[key] is not None]


def check_corruption(found: Sequence[dict[str, Any]], hosts: Sequence[str]) -> ClusterCheck:
    """One wrong bit is proof, so it needs no second launch."""
    # A rank that has gone wrong on its own also explains a sum that has.
    ranks = sorted({one["rank"] for one in found if one["work"] != "all-reduce"} or {one["rank"] for one in found})
    ordered = sorted(found, key=lambda one: one["work"] == "all-reduce")
    messages = list(dict.fromkeys("the {work} of rank {rank} on {host} {how}".format(**one) for one in ordered))
    message = some(messages, 3, "; ") or "every repeat on every rank gave the same bits"
    return _check("corruption", FAIL if found else PASS, message, ranks, hosts)


def check_cards(records: Sequence[RunRecord], hosts: Sequence[str]) -> list[ClusterCheck]:
    cards = [(rank, card) for record in records for rank, card in enumerate(record.summary["cards"])]
    is_nvidia = bool(records[0].environment.get("cuda"))
    checks = []
    for name, key, judge, good in (
        ("throttling", "clock_events", _throttling, "no slowdown for heat or by the hardware"),
        ("ecc", "ecc_uncorrected", _memory_errors, "no uncorrected error"),
    ):
        found: dict[str, dict[int, str]] = {FAIL: {}, UNDECIDED: {}, SKIPPED: {}, PASS: {}}
        for rank, card in cards:
            verdict, what = judge(card) if readings(card, key) else (SKIPPED, "the card does not report it")
            if card["problem"] and verdict != FAIL:
                verdict, what = UNDECIDED if is_nvidia else SKIPPED, card["problem"]
            found[verdict][rank] = what
        verdict, causes = next((verdict, causes) for verdict, causes in found.items() if causes)
        if verdict == SKIPPED and not found[PASS]:
            message = next(iter(causes.values()))
        else:
            verdict = UNDECIDED if verdict == SKIPPED else verdict  # its neighbours do report it
            notes = [f"{name_places([rank], hosts)}: {what}" for rank, what in causes.items() if what]
            message = some([good] * (verdict == PASS) + notes, 4, "; ")
        checks.append(_check(name, verdict, message, sorted(causes), hosts))
    return checks


def _throttling(card: Card) -> tuple[str, str]:
    masks = readings(card, "clock_events")
    if not (slowed := sum(bool(mask & sum(_SLOWDOWNS)) for mask in masks)):
        return PASS, ""
    reasons = ", ".join(reason for bit, reason in _SLOWDOWNS.items() if any(mask & bit for mask in masks))
    return FAIL if slowed >= _LASTING * len(masks) else UNDECIDED, f"{reasons} in {slowed} of {len(masks)} intervals"


def _memory_errors(card: Card) -> tuple[str, str]:
    if uncorrected := readings(card, "ecc_uncorrected")[-1]:
        return FAIL, f"{uncorrected:,} uncorrected since the driver was loaded"
    corrected = readings(card, "ecc_corrected")
    return PASS, f"{corrected[-1]:,} corrected since the driver was loaded" if any(corrected) else ""


def _check(name: str, verdict: str, message: str, ranks: list[int], hosts: Sequence[str]) -> ClusterCheck:
    check = ClusterCheck(name=name, title=TITLES[name], verdict=verdict, message=message)
    if verdict == FAIL:
        check.ranks, check.hosts = ranks, hosts_of(ranks, hosts)
    elif verdict == UNDECIDED:
        check.suspects = ranks
    return check
