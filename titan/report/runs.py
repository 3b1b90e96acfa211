"""Builds the tables and plots of `titan report` from groups of launches. Each public function is one section."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

from titan.report import ranking, run_plots, whole_run
from titan.report.document import Block, Code, Heading, Items, Paragraph, Table, filled_table, interval_text, number
from titan.report.load import Report
from titan.report.plots import Plot
from titan.report.quality import quality_ratios, quality_table
from titan.report.quality_plots import learning_curves
from titan.report.quality_ranking import best_first
from titan.report.step_parts import step_parts
from titan.results import stats
from titan.results.compare import selected
from titan.results.groups import Group, differences, find_mismatch, took_turns
from titan.results.read import (
    MEMORY,
    SAMPLE_RATE,
    STEP_TIME,
    THROUGHPUT,
    TORCHBENCH,
    higher_is_better,
    is_number,
)
from titan.spec.hardware import GIB


def results_table(report: Report) -> list[Block]:
    """Returns the main table for each kind of benchmark."""
    blocks: list[Block] = []
    if groups := report.training:
        columns: dict[str, Sequence[str]] = {
            "Case": [Code(group.label) for group in groups],
            "Launches": [str(len(group.launches)) for group in groups],
            "WPS": [_cell(group, THROUGHPUT, ",.0f") for group in groups],
            "MFU %": [_cell(group, "mfu", ".1f", 100) for group in groups],
            "Causal MFU %": [_cell(group, "mfu_causal", ".1f", 100) for group in groups],
            "Causal MFU % of float8 peak": [_cell(group, "mfu_causal_float8", ".1f", 100) for group in groups],
            "Peak TFLOP/s": [_peak(group) for group in groups],
            "Memory GiB": [_cell(group, MEMORY, ".2f", 1 / GIB) for group in groups],
            "Straggler": [_straggler(group) for group in groups],
            "Loss spikes": [_spikes(group) for group in groups],
            "Routing": [group.facts.get("applied.routing", "-").replace("_", " ") for group in groups],
        }
        note = (
            "Measured: the median over launches, with its 95% interval. WPS is tokens per second per device. "
            "MFU counts 6N + 12LdS FLOPs per token, and causal MFU 6N + 6LdS. Memory is the highest peak of any rank."
        )
        if disturbed := sum(bool(one.record.summary.get("peak_disturbed")) for g in groups for one in g.launches):
            note += f" MFU leaves out {disturbed} of the launches, as other work disturbed the measured ceiling."
        if set(columns["Routing"]) != {"-"}:
            note += " For a MoE model, N counts only the active parameters."
        if any("lora" in group.record.applied for group in groups):
            note += " Under LoRA, a frozen weight counts 4 FLOPs in place of 6."
        blocks += [filled_table(columns), Paragraph(note)]
        sources = {group.label: group.record.summary["flops_source"] for group in groups}
        if own := [f"{label} ({source})" for label, source in sources.items() if source != "formula"]:
            blocks.append(Paragraph(f"These FLOPs come from the model itself, not from the formula: {'; '.join(own)}."))
    blocks += _optimizer_table(report.of_kind("optimizer")) + _embedding_table(report.of_kind("embeddings"))
    rows = [
        [Code(group.label), Code(metric), str(len(values)), _estimate(values, ".4g")]
        for group in report.groups
        if group.record.kind not in ("train", "optimizer", "embeddings")
        for metric, values in group.samples.items()
    ]
    return [*blocks, Table(["Case", "Metric", "Launches", "Median (95% interval)"], rows)] if rows else blocks


def _optimizer_table(groups: list[Group]) -> list[Block]:
    columns: dict[str, Sequence[str]] = {
        "Case": [Code(group.label) for group in groups],
        "Launches": [str(len(group.launches)) for group in groups],
        "Step, ms": [_cell(group, STEP_TIME, ",.2f", 1e3) for group in groups],
        "State, MiB": [f"{max(group.values('state_bytes'), default=0) / 2**20:,.1f}" for group in groups],
        "GB/s": [_median(group, "bytes_per_s", ",.1f", 1e-9) for group in groups],
        "Ceiling, GB/s": [_median(group, "ceiling_bytes_per_s", ",.1f", 1e-9) for group in groups],
        "% of ceiling": [_median(group, "ceiling_share", ".0f", 100) for group in groups],
        "Memory GiB": [_median(group, MEMORY, ".2f", 1 / GIB) for group in groups],
    }
    note = Paragraph(
        "Measured: each column is the median over launches, and the step time has its 95% interval. State, bandwidth "
        "and memory are per rank. GB/s counts one read and one write of weights and state, and one read of gradients. "
        "The ceiling is the rate of a large in-place addition."
    )
    return [filled_table(columns), note] if groups else []


def _embedding_table(groups: list[Group]) -> list[Block]:
    columns: dict[str, Sequence[str]] = {
        "Case": [Code(group.label) for group in groups],
        "Launches": [str(len(group.launches)) for group in groups],
        "Samples/s": [_cell(group, SAMPLE_RATE, ",.0f") for group in groups],
        "Step, ms": [_cell(group, STEP_TIME, ",.1f", 1e3) for group in groups],
        "Memory GiB": [_cell(group, MEMORY, ".2f", 1 / GIB) for group in groups],
    }
    note = Paragraph(
        "Measured: the median over launches, with its 95% interval. Samples/s divides the samples of all ranks by the "
        "slowest rank's time. Memory is the highest peak of any rank."
    )
    return [filled_table(columns), note] if groups else []


def latency_table(report: Report) -> list[Block]:
    """Returns the batch latencies of the runs that timed their batches."""
    groups = [group for group in report.training if group.values("train_latency_batches")]
    if not groups:
        return []
    columns: dict[str, Sequence[str]] = {"Case": [Code(group.label) for group in groups]}
    for kind, work in (("train", "Training"), ("eval", "Evaluation")):
        for which in ("median", "p95"):
            columns[f"{work} {which}"] = [_cell(g, f"{kind}_latency_{which}_s", ",.1f", 1e3) for g in groups]
    columns["Validation perplexity"] = [_cell(group, "validation_perplexity", ",.1f") for group in groups]
    note = "Milliseconds per batch. Each launch has a median and a 95th percentile; the table has their medians."
    return [filled_table(columns), Paragraph(note)]


def ratios_table(report: Report) -> list[Block]:
    """Returns each case's speed and memory relative to the baselines that it can be compared with."""
    bases = [group for group in report.groups if report.baselines and selected(report.baselines, group.label)]
    others = [group for group in report.groups if not any(group is base for base in bases)]
    pairs = [(base, group) for group in others for base in _fitting(bases, group)]
    family = [(base, group, metric) for base, group in pairs for metric in group.samples if metric in base.samples]
    rows = []
    for base, group, metric in family:
        x, y = base.samples[metric], group.samples[metric]
        paired = took_turns(base, group) and len(x) == len(y) == len(base.launches)
        change = (stats.ratio_in_turns if paired else stats.ratio)(x, y, stats.ALPHA / len(family))
        what = {THROUGHPUT: "WPS", MEMORY: "Memory"}.get(metric, Code(metric))
        shown = [f"{change.value:.3f}", interval_text(change.interval, ".3f")]
        verdict: str = stats.verdict(change, higher_is_better(metric))
        rows.append([Code(group.label), Code(base.label), what, *shown, verdict, _settings(group), _settings(base)])
    for group in others:
        mismatch = find_mismatch(bases[0], group) if bases else None
        if mismatch and not _fitting(bases, group):
            verdict = f"incomparable (different {mismatch.kind})"
            rows.append([Code(group.label), Code(bases[0].label), "-", "-", "-", verdict, "-", "-"])
    if not rows:
        return []
    note = Paragraph("Ratio is case / baseline. The intervals of this table hold together with 95% confidence.")
    titles = ["Case", "Baseline", "Metric", "Ratio", "Interval", "Verdict", "The case ran", "The baseline ran"]
    width = 6 if all(row[6:] == ["-", "-"] for row in rows) else 8
    return [Table(titles[:width], [row[:width] for row in rows]), note]


def _settings(group: Group) -> str:
    """Describes the settings that decide speed and memory, from the fields that every trainer's record has."""
    applied = group.record.applied
    if "recomputation" not in applied:
        return "-"
    ac_mode, chunks, compiled = applied["recomputation"], applied.get("loss_chunks"), applied.get("compiled")
    parts = [
        f"{'no' if ac_mode == 'none' else ac_mode} activation checkpointing",
        f"loss in {chunks} chunks" if chunks else "plain loss",
        f"reshard {applied.get('reshard_after_forward')}",
        f"compiled {', '.join(compiled)}" if compiled and isinstance(compiled, list) else "not compiled",
    ]
    if "cpu_allocator" in applied:
        parts.append(f"{applied['cpu_allocator']} allocator")
    return "; ".join(parts)


def _fitting(bases: list[Group], group: Group) -> list[Group]:
    """Returns the baselines with the same work and hardware. It prefers those that also have the same layout."""
    fair = [base for base in bases if not find_mismatch(base, group)]
    alike = [base for base in fair if not any(key.startswith("applied.layout.") for key in differences(base, group))]
    return alike or fair


def breakdown_table(report: Report) -> list[Block]:
    """Returns the time of each part of a step, for the runs that profiled one."""
    profiled = []
    for group in report.training:
        seconds = defaultdict(list)
        for launch in group.launches:
            if isinstance(parts := launch.record.summary.get("breakdown"), dict):
                for part, value in parts.items():
                    if is_number(value):
                        seconds[part].append(value)
        if seconds:
            profiled.append((group, {part: median(values) for part, values in seconds.items()}))
    if not profiled:
        return []
    names = list(dict.fromkeys(part for _, parts in profiled for part in parts))
    rows = []
    for group, parts in profiled:
        total, floor = sum(parts.values()) or 1, group.values("matmul_floor_s")
        cells = [f"{1e3 * parts[name]:,.1f} ({parts[name] / total:.0%})" if name in parts else "-" for name in names]
        rows.append([Code(group.label), *cells, number(1e3 * median(floor) if floor else None, ",.1f")])
    note = Paragraph(
        "Milliseconds of one profiled step of rank 0. The floor is the step's matmuls at the measured ceiling."
    )
    return [Table(["Case", *(name.capitalize().replace("_", "-") for name in names), "Matmul floor"], rows), note]


def environment_table(report: Report) -> list[Block]:
    """Returns the hardware and versions: one table for what all cases share, and one for the rest."""
    titles = {
        "applied.trainer": "Trainer",
        "environment.device_name": "Device",
        "environment.world_size": "Ranks",
        "environment.nodes": "Nodes",
        "environment.cpu": "Processor",
        "environment.host_cpu": "Host processor",
        "environment.threads": "Threads per rank",
        "applied.dtype": "Compute dtype",
        "applied.weights_dtype": "Weight dtype",
        "applied.attention_backend": "Attention",
        "applied.data": "Data",
        "applied.layout.seq_len": "Sequence length",
        "applied.layout.global_batch_size": "Global batch",
        "environment.titan": "titan",
        "environment.git_commit": "Commit",
        "environment.git_dirty": "Uncommitted changes",
        "environment.torch": "PyTorch",
        "environment.torchrec": "TorchRec",
        "environment.python": "Python",
        "environment.cuda": "CUDA",
        "environment.nccl": "NCCL",
        "environment.driver": "Driver",
    }
    columns = {title: [group.facts.get(key, "-") for group in report.groups] for key, title in titles.items()}
    columns["Commit"] = [re.sub(r"(\w{12})\w{28,}", r"\1", commits) for commits in columns["Commit"]]
    columns["Parameters"] = [number(max(g.values("parameters"), default=None), ",.0f") for g in report.groups]
    if any("applied.routing" in group.facts for group in report.groups):
        columns["Active parameters"] = [
            number(max(g.values("active_parameters"), default=None), ",.0f") for g in report.groups
        ]
    shared = [[title, cells[0]] for title, cells in columns.items() if len(set(cells)) == 1 and cells[0] != "-"]
    varying = {title: cells for title, cells in columns.items() if len(set(cells)) > 1}
    blocks: list[Block] = [Table(["All cases", "Value"], shared)] if shared else []
    if varying:
        blocks.append(filled_table({"Case": [Code(group.label) for group in report.groups], **varying}))
    return blocks


def commands_table(report: Report) -> list[Block]:
    rows = [[Code(g.label), Code(repeat_command(g))] for g in report.groups if g.record.kind != TORCHBENCH]
    return [Table(["Case", "Command"], rows)] if rows else []


def repeat_command(group: Group) -> str:
    """Returns the command of a group without its dump folder, so that a repeat does not mix with these results."""
    kept, words = [], iter(group.record.command)
    for word in words:
        if word == "--job.dump_folder":
            next(words, None)
        elif not word.startswith("--job.dump_folder="):
            kept.append(word)
    return shlex.join(kept)


def whole_runs(report: Report) -> list[Block]:
    blocks: list[Block] = []
    for index, (source, run) in enumerate(report.whole_runs):
        own = [
            replace(one, name=f"{one.name}-{index}") if isinstance(one, Plot) else one
            for one in whole_run.as_blocks(run)
        ]
        blocks += [Heading(str(source), 3), *own] if max(len(report.whole_runs), len(report.groups)) > 1 else own
    return blocks


SECTIONS: dict[str, tuple[str, Callable[[Report], list[Block]]]] = {
    "whole_run": ("The whole run", whole_runs),
    "problems": ("Unusable results", lambda report: [Items(report.problems)] if report.problems else []),
    "results": ("Results", results_table),
    "quality": ("Quality", lambda report: quality_table(best_first(report.recipes, report.rank_by))),
    "winner": ("Winner", ranking.winners),
    "latency": ("Latency", latency_table),
    "skipped": ("Skipped", lambda report: [Items(report.skips)] if report.skips else []),
    "ratios": ("Against the baseline", ratios_table),
    "quality_ratios": ("Quality against the baseline", lambda report: quality_ratios(report.recipes, report.baselines)),
    "learning_curves": ("Learning curves", lambda report: learning_curves(report.recipes)),
    "throughput": ("Throughput", lambda report: run_plots.throughput(report.training)),
    "memory": ("Memory", lambda report: run_plots.memory(report.training)),
    "scaling": ("Scaling", lambda report: run_plots.scaling(report.training)),
    "step_parts": ("Where the time of a step goes", lambda report: step_parts(report.training)),
    "breakdown": ("One profiled step", breakdown_table),
    "loss": ("Loss", lambda report: run_plots.loss(report.training)),
    "machine": ("The machine", lambda report: list(report.machine_section)),
    "environment": ("Hardware and versions", environment_table),
    "commands": ("Commands that repeat each row", commands_table),
}


def as_blocks(report: Report, sections: Sequence[str] = tuple(SECTIONS), headings: bool = True) -> list[Block]:
    blocks: list[Block] = []
    for name in sections:
        title, build = SECTIONS[name]
        if content := build(report):
            blocks += [Heading(title), *content] if headings else content
    return blocks


def _estimate(values: Sequence[float], form: str) -> str:
    estimate = stats.typical(values)
    return f"{estimate.value:{form}}" + (f" ({interval_text(estimate.interval, form)})" if estimate.interval else "")


def _cell(group: Group, key: str, form: str, scale: float = 1) -> str:
    """Formats the median of a summary field, with its confidence interval."""
    values = group.values(key)
    return _estimate([value * scale for value in values], form) if values else "-"


def _median(group: Group, key: str, form: str, scale: float) -> str:
    values = group.values(key)
    return number(median(values) * scale if values else None, form)


def _peak(group: Group) -> str:
    peaks = group.values("peak_flops")
    return f"{median(peaks) / 1e12:.3g} ({group.record.summary.get('peak_source')})" if peaks else "-"


def _spikes(group: Group) -> str:
    steps = {spike["step"] for launch in group.launches for spike in launch.record.summary.get("loss_spikes", ())}
    return ", ".join(f"step {step}" for step in sorted(steps)) or "-"


def _straggler(group: Group) -> str:
    found = [launch.record.summary.get("straggler") for launch in group.launches]
    ranks = Counter(str(one.get("rank")) for one in found if isinstance(one, dict))
    return ", ".join(f"rank {rank} in {times} of {len(found)}" for rank, times in ranks.items()) or "-"
