"""Renders the record of `titan machine`."""

from titan.qualify.report import verdict
from titan.qualify.report.heat_maps import heat_maps
from titan.report.document import Block, Paragraph, Table
from titan.spec.hardware import find_device
from titan.spec.record import RunRecord

_MEASURES = {"matmul_flops_per_s": "matmul rate", "memory_bytes_per_s": "memory bandwidth"}


def as_blocks(record: RunRecord, maps: bool = False) -> list[Block]:
    """Returns the peak rates and the checks. An older record has no checks, and a burn-in has no peak rates."""
    summary = record.summary
    blocks = _ceilings(record) if "collectives" in summary else []
    if "checks" not in summary:
        return blocks
    found = verdict.checks_of(record)
    ran = [check for check in found if check.verdict != "skipped" or check.value is not None]
    blocks += [verdict.table(ran), *(heat_maps(record) if maps else [])]
    return [*blocks, *verdict.banner(record, found)]


def _ceilings(record: RunRecord) -> list[Block]:
    name, summary = str(record.environment.get("device_name")), record.summary
    intro = f"Measured on {name} with PyTorch {record.environment.get('torch')}, all ranks at once, at their best."
    if device := find_device(name):
        intro += f" Its datasheet gives {device.bf16_tflops:g} TFLOP/s and {1e3 * device.memory_tb_per_s:,.0f} GB/s."
    rows = [
        [str(one["rank"]), f"{one['matmul_flops_per_s'] / 1e12:.3g}", f"{one['memory_bytes_per_s'] / 1e9:,.1f}"]
        for one in summary["ranks"]
    ]
    header = ["Rank", f"Matmul TFLOP/s ({record.applied['dtype']})", "Memory GB/s (read + write)"]
    blocks: list[Block] = [Paragraph(intro), Table(header, rows)]
    if len(rows) == 1:
        return blocks
    by_size: dict[int, dict[str, str]] = {}
    for row in summary["collectives"]:
        rate = f"{row['bus_bytes_per_s'] / 1e9:.3g} ({1e3 * row['seconds']:.3g} ms)"
        by_size.setdefault(row["bytes"], {})[f"{row['collective'].replace('_', '-')} bus GB/s"] = rate
    rows = [[f"{size / 2**10:,.0f}", *rates.values()] for size, rates in by_size.items()]
    blocks.append(Table(["Message KiB", *next(iter(by_size.values()))], rows))
    slow = [
        f"Rank {one['rank']} on {one['host']} is slow: "
        f"its {_MEASURES[one['measure']]} is {one['ratio']:.0%} of the others'."
        for one in summary["slow_ranks"]
    ]
    return blocks if "checks" in summary else [*blocks, *map(Paragraph, slow or ["No rank is slow."])]
