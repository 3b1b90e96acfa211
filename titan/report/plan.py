"""Renders a plan as tables, as JSON, and as a sweep for `titan bench`."""

import os
import shlex
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from titan.plan.choices import ASYNC, SHARD, Settings
from titan.plan.cluster import Cluster, placed
from titan.plan.predict import Prediction
from titan.plan.ranges import Range, fit_warnings, memory_range, speed_evidence, speed_range
from titan.plan.saving import Reliability
from titan.plan.search import MOST_RANKS, Candidate
from titan.report.document import Block, Items, Paragraph, Table
from titan.report.whole_run import advice_text
from titan.spec.config import JobConfig
from titan.spec.errors import InputError
from titan.spec.hardware import GIB
from titan.spec.load import for_a_short_run, setting_of
from titan.spec.lora import parameter_counts
from titan.spec.overrides import override_words
from titan.spec.shapes import divisors
from titan.spec.toml import as_toml, find_toml, presets_folder

_SWEEP_STEPS = 20
_NOT_ON_FAKE_TENSORS = ("checkpoint.enable", "model.document_masking", ASYNC)  # none changes the predicted memory
_BALANCED = (
    "routing is taken to be balanced, as with debug.moe_force_load_balance; under expert parallelism a rank whose "
    "experts get more rows needs more memory, and the others wait for it"
)
_COSTS = {
    "memory_traffic": "memory traffic",
    "tensor_parallel": "TP",
    "context_parallel": "CP",
    "expert_parallel": "all-to-all",
    "data_parallel": "FSDP",
}


@dataclass(frozen=True)
class Plan:
    """The result of `titan plan`, with the options that its output depends on."""

    config: JobConfig
    given: Settings  # the overrides on the command line
    candidates: list[Candidate]  # best first; if none fits, the one with the least memory
    searched: bool
    least_ranks: int | None = None
    tokens: float | None = None
    price: float | None = None  # of one GPU hour
    source: str = "debug_model"  # the config's file or preset, as the user named it
    reliability: Reliability = field(default_factory=Reliability)

    def overrides(self, candidate: Candidate) -> Settings:
        return self.given | candidate.settings

    def words(self, candidate: Candidate) -> str:
        """Returns the overrides as command-line words, without those that the config already has."""
        settings = dict(self.given)
        for key, value in candidate.settings.items():
            current = setting_of(self.config, key)
            takes_remaining_ranks = key == SHARD and current == -1
            if current != value and not takes_remaining_ranks:
                settings[key] = value
        return shlex.join(override_words(settings))

    def launch_line(self, candidate: Candidate) -> str:
        """Returns the `titan train` command. On several nodes, it reads $NODE_RANK and $NODE_0."""
        cluster, ranks = candidate.prediction.cluster, candidate.prediction.job.layout.world_size
        nproc = max(count for count in divisors(ranks) if count <= cluster.ranks_per_node)
        words = [shlex.join(["titan", "train", f"--config={self.source}", f"--nproc={nproc}"])]
        if ranks > nproc:
            words.append(f'--nnodes={ranks // nproc} --node-rank="$NODE_RANK" --rdzv-endpoint="$NODE_0:29500"')
        if not cluster.gpu and self.config.job.device != "cpu":
            words.append("--job.device=cpu")
        return " ".join([*words, self.words(candidate)]).rstrip()

    def budget_ranges(self, prediction: Prediction) -> dict[str, Range]:
        """Returns the range of each figure of `budget`, from the range of the speed."""
        slow, fast = (prediction.tokens_per_s_per_device / rate for rate in speed_range(prediction))
        return {key: (value * fast, value * slow) for key, value in self.budget(prediction).items()}

    def budget(self, prediction: Prediction) -> dict[str, float]:
        """Returns the days, GPU hours and cost of training on `tokens` tokens, as far as they were asked for."""
        if self.tokens is None:
            return {}
        hours = self.tokens / prediction.tokens_per_s_per_device / 3600
        days = hours / prediction.job.layout.world_size / 24
        return {"days": days, "gpu_hours": hours} | ({} if self.price is None else {"cost": hours * self.price})


def as_json(plan: Plan) -> dict[str, Any]:
    first = plan.candidates[0].prediction
    cluster, ranks = first.cluster, first.job.layout.world_size
    parameters, active = parameter_counts(first.job.shape, first.job.lora)
    return {
        "predicted": True,
        "parameters": parameters,
        "active_parameters": active,
        "trained_parameters": first.job.trained_parameters,
        "assumptions": _assumptions(plan),
        "device": cluster.name,
        "gpus": ranks,
        "gpus_per_node": cluster.ranks_per_node,
        "nodes_per_domain": placed(cluster, ranks).nodes_per_domain,
        "usable_memory_bytes": round(cluster.usable_bytes(ranks)),
        "sources": list(cluster.notes),
        "constants": asdict(cluster.constants),
        "warnings": fit_warnings(cluster),
        "save_advice": _advice_json(plan),
        "least_gpus": plan.least_ranks,
        "candidates": [_candidate_json(plan, candidate) for candidate in plan.candidates],
    }


def _advice_json(plan: Plan) -> dict[str, Any] | None:
    first = plan.candidates[0].prediction
    if (advice := plan.reliability.advice(first)) is None:
        return None
    steps = max(round(advice.interval_s / first.step_time_s), 1)
    return {**advice.figures(), "interval_steps": steps, "assumptions": plan.reliability.assumptions()}


def _advice_blocks(plan: Plan) -> list[Block]:
    if (advice := plan.reliability.advice(plan.candidates[0].prediction)) is None:
        return []
    assumed = f" Assumed: {'; '.join(plan.reliability.assumptions())}." if plan.reliability.assumptions() else ""
    return [Paragraph(f"Saving: {advice_text(advice)}{assumed}")]


def _candidate_json(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    prediction = candidate.prediction
    return {
        "overrides": plan.overrides(candidate),
        "layout": asdict(prediction.job.layout),
        "fits": prediction.fits,
        "peak_memory_bytes": prediction.peak_memory_bytes,
        "peak_memory_rank": prediction.memory.rank,
        "memory_bytes": prediction.memory_parts,
        "tensor_memory_bytes": prediction.memory.tensors,
        "tokens_per_s_per_device": prediction.tokens_per_s_per_device,
        "mfu": prediction.mfu(),
        "mfu_causal": prediction.mfu(causal=True),
        "step_time_s": prediction.step_time_s,
        "seconds": prediction.seconds._asdict(),
        "limit": _ranked_costs(prediction)[0][0],
        **plan.budget(prediction),
        "ranges": {
            "tokens_per_s_per_device": speed_range(prediction),
            "peak_memory_bytes": memory_range(prediction),
            **plan.budget_ranges(prediction),
        },
        "range_basis": f"The speed's range {speed_evidence(prediction).basis}.",
        "command": plan.launch_line(candidate),
    }


def _assumptions(plan: Plan) -> list[str]:
    """Returns the simplifications of the planner that matter for this job."""
    assumptions = []
    if plan.config.model.document_masking:
        assumptions.append("attention is counted over whole sequences; with model.document_masking it is faster")
    if plan.config.is_chat:
        assumptions.append(
            "every position is counted as a trained token of one long text; conversations take less work"
        )
    first = plan.candidates[0].prediction
    if first.job.shape.n_experts:
        assumptions.append(_BALANCED)
    if first.cluster.nodes_per_domain > 1 and first.job.layout.world_size > first.cluster.ranks_per_node:
        assumptions.append(_placement(first.cluster, first.job.layout.world_size))
    return assumptions


def _segment(cluster: Cluster, ranks: int) -> int | None:
    """Returns the `--segment` with which Slurm places the job as the plan assumes, or None if there is none."""
    nodes, together = -(-ranks // cluster.ranks_per_node), placed(cluster, ranks).nodes_per_domain
    return together if together > 1 and nodes % together == 0 else None


def _placement(cluster: Cluster, ranks: int) -> str:
    """Says how the job's nodes are taken to lie in NVLink domains of several nodes."""
    nodes, together = -(-ranks // cluster.ranks_per_node), placed(cluster, ranks).nodes_per_domain
    where = "one NVLink domain" if nodes == together else f"NVLink domains of {together} nodes, in rank order"
    if nodes % together:
        where += f", with {nodes % together} in the last"
    slurm = f" (sbatch --segment={together})" if _segment(cluster, ranks) else ""
    return f"the {nodes} nodes are taken to lie in {where}{slurm}; --nodes-per-domain sets the most in one domain"


def _ranked_costs(prediction: Prediction) -> list[tuple[str, float]]:
    return sorted(prediction.seconds._asdict().items(), key=lambda pair: -pair[1])


def layout_text(prediction: Prediction) -> str:
    job = prediction.job
    return job.layout.describe() + (" interleaved" if job.schedule.startswith("Interleaved") else "")


def checkpointing_text(prediction: Prediction) -> str:
    return prediction.job.config.activation_checkpoint.describe()


def _speed_row(plan: Plan, one: Prediction) -> dict[str, str]:
    job, budget, ranges = one.job, plan.budget(one), plan.budget_ranges(one)
    costs = [f"{_COSTS.get(name, name)} {seconds / one.step_time_s:.0%}" for name, seconds in _ranked_costs(one)[:2]]
    row = {
        "Layout": layout_text(one),
        "Micro-batches": f"{job.microbatches * job.layout.accumulation} of {job.sizes.sequences}",
        "Activation checkpointing": checkpointing_text(one),
        "Tokens/s/device": _with_range(one.tokens_per_s_per_device, speed_range(one), ",.0f"),
        "MFU": f"{one.mfu():.1%}",
        "Limited by": ", ".join(costs),
    }
    if days := budget.get("days"):
        row["Days"] = _with_range(days, ranges["days"], ",.1f" if days >= 1 else ".2g")
    if cost := budget.get("cost"):
        row["Cost"] = _with_range(cost, ranges["cost"], ",.0f" if cost >= 100 else ",.2f")
    return row


def _with_range(value: float, within: Range, form: str) -> str:
    return f"{value:{form}} ({within[0]:{form}} to {within[1]:{form}})"


def _memory_row(one: Prediction) -> dict[str, str]:
    form, (low, high) = ",.1f" if one.peak_memory_bytes > 10 * GIB else ",.2f", memory_range(one)
    whole = _with_range(one.peak_memory_bytes / GIB, (low / GIB, high / GIB), form)
    return {"Memory, GiB": whole} | {name: f"{size / GIB:{form}}" for name, size in one.memory_parts.items()}


def _numbered(rows: list[dict[str, str]]) -> Table:
    return Table(["", *rows[0]], [[str(number), *row.values()] for number, row in enumerate(rows, 1)])


def as_blocks(plan: Plan) -> list[Block]:
    predictions = [candidate.prediction for candidate in plan.candidates]
    first = predictions[0]
    cluster, layout, shape = first.cluster, first.job.layout, first.job.shape
    size = f"{shape.parameters:,} parameters"
    if shape.n_experts:
        size += f" ({shape.active_parameters:,} active)"
    if first.job.lora:
        size += f", frozen, and {first.job.trained_parameters:,} of LoRA adapters,"
    usable = f"{cluster.usable_bytes(layout.world_size) / GIB:,.1f} GiB, {cluster.usable_share:.0%} of a rank's memory"
    blocks: list[Block] = [
        Paragraph(
            f"Predicted for {size} on {layout.world_size:,} x {cluster.name} "
            f"({cluster.ranks_per_node} per node), at {layout.global_batch_size:,} x {layout.seq_len:,} tokens per step"
            + (f" and {plan.tokens:,.0f} in all" if plan.tokens else "")
            + f". From: {'; '.join(cluster.notes)}."
        ),
        _numbered([_speed_row(plan, one) for one in predictions]),
        _numbered([_memory_row(one) for one in predictions]),
    ]
    if plan.searched:
        words = [plan.words(candidate) or "(the config as it is)" for candidate in plan.candidates]
        blocks.append(Table(["", "Overrides"], [[str(number), text] for number, text in enumerate(words, 1)]))
    blocks += [Paragraph(f"Warning: {text}.") for text in fit_warnings(cluster)]
    if assumptions := _assumptions(plan):
        blocks.append(Items(assumptions))
    if not first.fits:
        return [*blocks, Paragraph(_no_fit(plan, usable))]
    ending = f"{'These fit' if len(predictions) > 1 else 'It fits'} in {usable}."
    ending += f" {_range_bases(predictions)} The memory range holds for dense models. `titan tune` measures instead."
    where = ""
    if layout.world_size > cluster.ranks_per_node:
        where = ", run this on each node, with NODE_RANK set to its index and NODE_0 to the first node's host"
    launch = [Paragraph(f"To launch the first{where}:"), Paragraph(plan.launch_line(plan.candidates[0]))]
    return [*blocks, Paragraph(ending), *_advice_blocks(plan), *launch, Paragraph(_dry_run(first))]


def _range_bases(predictions: list[Prediction]) -> str:
    """Returns sentences that say where each candidate's speed range comes from."""
    numbers = defaultdict(list)
    for number, one in enumerate(predictions, 1):
        numbers[speed_evidence(one).basis].append(str(number))
    if len(numbers) == 1:
        return f"The speed's range {next(iter(numbers))}."
    return " ".join(f"For {', '.join(own)}, the speed's range {basis}." for basis, own in numbers.items())


def _dry_run(one: Prediction) -> str:
    """Returns a sentence with the options that check the predicted memory on fake tensors."""
    config, rank = one.job.config, one.memory.rank
    words = [f"--nproc={one.job.layout.world_size}", "--comm.mode=fake_tensors"]
    if rank != config.comm.simulated_rank:
        words.append(f"--comm.simulated_rank={rank}")
    if not one.cluster.gpu:
        words.append("--job.device=cpu")
    words += [f"--{key}=false" for key in _NOT_ON_FAKE_TENSORS if setting_of(config, key)]
    words += override_words(for_a_short_run(config))
    if config.is_chat:
        words.append("--training.dataset_format=text")
    tensors = f"{one.memory.tensors / GIB:,.2f} GiB of tensors"
    return f"To check the first layout's {tensors}, train it with {shlex.join(words)}"


def _no_fit(plan: Plan, usable: str) -> str:
    if not plan.searched:
        return f"It does not fit in {usable}. Leave out --as-is to look for a layout that does."
    remedy = (
        f"The least that would: --gpus {plan.least_ranks}."
        if plan.least_ranks
        else f"Nor would any number up to {MOST_RANKS:,}, as far as the links are known; shorten training.seq_len, "
        "fix fewer settings, or take a device with more memory."
    )
    return f"Nothing fits in {usable}; the smallest layout is shown. {remedy}"


def _is_save_setting(key: str) -> bool:
    """Whether `key` says where or how a job saves. A sweep saves no checkpoints, so it leaves such keys out."""
    return key == "job.dump_folder" or (key.startswith("checkpoint.") and not key.startswith("checkpoint.initial_"))


def _config_as_seen_from(sweep: Path, config: str) -> str:
    """Returns how the file `sweep` must name the config: a preset by its name, and a file by a relative path."""
    path = find_toml(config, presets_folder()).resolve()
    hidden = sweep.name in (path.name, path.stem) or (sweep.parent / path.name).exists()
    is_preset = path.parent == presets_folder().resolve() and not hidden
    return path.stem if is_preset else os.path.relpath(path, sweep.resolve().parent)


def as_sweep(plan: Plan, path: Path) -> str:
    """Returns the candidates that fit as the TOML of a sweep, which is to be saved at `path`."""
    config = _config_as_seen_from(path, plan.source)
    fitting = [candidate for candidate in plan.candidates if candidate.prediction.fits]
    cluster, ranks = fitting[0].prediction.cluster, fitting[0].prediction.job.layout.world_size
    nproc = min(ranks, cluster.ranks_per_node)
    if ranks % nproc:
        raise InputError(f"a sweep runs on whole nodes, and {ranks} ranks are not a multiple of {nproc}; change --gpus")
    top = {"description": f"The planner's choices for {ranks} x {cluster.name}", "config": config, "nproc": nproc}
    top |= {"nodes": ranks // nproc, "launcher": "slurm"} if ranks > nproc else {}
    if segment := _segment(cluster, ranks):
        top["slurm_options"] = [f"--segment={segment}"]
    steps = min(plan.config.training.steps, _SWEEP_STEPS + (plan.config.metrics.warmup_steps or 0))
    shared = {key: value for key, value in plan.given.items() if not _is_save_setting(key)}
    shared |= {"job.device": "cuda" if cluster.gpu else "cpu", "training.steps": steps, "checkpoint.enable": False}
    shared |= for_a_short_run(plan.config)
    tables = [as_toml(top | {"repeats": 3, "overrides": shared})]
    for number, candidate in enumerate(fitting, 1):
        one = candidate.prediction
        comment = (
            f"# Predicted: {one.tokens_per_s_per_device:,.0f} tokens/s/device, {one.peak_memory_bytes / GIB:.1f} GiB\n"
        )
        name = f"{number}: {layout_text(one)}, AC {checkpointing_text(one)}"
        tables.append(f"{comment}[[cases]]\n" + as_toml({"name": name} | candidate.settings))
    return "\n".join(tables)
