"""Starts a case of versus.py, alone or in a duel, and writes the record of what it ran."""

import json
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from duel import TURN_S, Command, Side, SideResult, duel, reserve_port, start_ranks

from titan.bench.job import LOG_NAME, BenchJob, launch_job, new_record
from titan.metrics.environment import describe_environment
from titan.spec.check import check_job
from titan.spec.config import JobConfig
from titan.spec.hardware import find_device, utilization
from titan.spec.load import flatten
from titan.spec.lora import Lora, resolve_lora
from titan.spec.model import flavor_shape
from titan.spec.overrides import override_words
from titan.spec.record import RECORD_NAME, RunRecord, read_record
from titan.workloads.hf.config import hf_config

HERE = Path(os.path.relpath(Path(__file__).parent))
PEERS = Path(os.environ.get("TITAN_PEER_DIR", "~/.cache/titan-peer")).expanduser()
TIMEOUT_S = 1800
METRICS_NAME = "metrics.jsonl"
# The keys of titan's config that another trainer (a "peer") is given too. Its record holds no others.
SHARED_KEYS = {
    "training": {"dataset_format", "local_batch_size", "global_batch_size", "seq_len", "steps"},
    "optimizer": {"name", "lr"},
    "parallelism": {"tensor_parallel_degree", "expert_parallel_degree"},
    "metrics": {"warmup_steps"},
}


@dataclass(frozen=True)
class Case:
    name: str
    job: BenchJob
    worker: str | None = None  # a file of peers/; None is titan
    options: dict[str, Any] = field(default_factory=dict)

    def with_overrides(self, overrides: dict[str, Any]) -> "Case":
        return replace(self, job=replace(self.job, overrides={**self.job.overrides, **overrides}))


def launch_alone(case: Case, folder: Path, peer_python: str) -> tuple[Path, RunRecord]:
    """Runs one whole launch, which the trainer times itself."""
    if case.worker is None:
        path, record = launch_job(case.job, folder, TIMEOUT_S)
        return path, _with_settings(record)
    commands, deadline = _commands(case, folder, peer_python), time.monotonic() + TIMEOUT_S
    path, record = new_record(case.job, folder)
    with (folder / LOG_NAME).open("wb") as log, start_ranks(commands, log) as ranks:
        while None in (codes := ranks.exit_codes) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)
    if set(codes) != {0}:
        record.finish("failed", f"the ranks' exit codes were {codes}")
    elif _describe_peer(record, case, folder):
        results = [json.loads((folder / f"rank{rank}.result").read_text()) for rank in range(case.job.nproc)]
        step_time_s, peak = (max(one[key] for one in results) for key in ("step_time_s", "peak_memory_bytes"))
        _finish(record, case, step_time_s, peak, check_job(case.job.check(), case.job.nproc).tokens_per_step)
    return path, record


def launch_duel(
    cases: Sequence[Case], folders: Sequence[Path], peer_python: str, seconds: float, warmup_steps: int
) -> list[tuple[Path, RunRecord]]:
    """Runs one round of a duel, with fresh processes."""
    endless = {
        "training.steps": 1_000_000,
        "metrics.warmup_steps": warmup_steps,
        "metrics.log_freq": 1,
        "metrics.disable_color_printing": True,
        "comm.train_timeout_seconds": 2 * TIMEOUT_S,  # its watchdog also counts the time that it is paused
    }
    entries = [(case.with_overrides(endless), folder) for case, folder in zip(cases, folders, strict=True)]
    blanks = [new_record(case.job, folder) for case, folder in entries]
    sides = [
        Side(_commands(case, folder, peer_python), folder / LOG_NAME, case.job.nproc if case.worker else 1)
        for case, folder in entries
    ]
    outcomes = duel(sides, seconds, warmup_steps, TIMEOUT_S)
    return [
        _duel_record(*entry, *blank, len(sides), one)
        for entry, blank, one in zip(entries, blanks, outcomes, strict=True)
    ]


def _duel_record(
    case: Case, folder: Path, path: Path, record: RunRecord, sides: int, outcome: SideResult
) -> tuple[Path, RunRecord]:
    # titan wrote its record before the first step. Its own times include the duel's pauses, so they are dropped.
    counts: Mapping[str, Any] = {}
    if written := list(folder.glob(f"runs/*/{RECORD_NAME}")):
        path, record = written[0], _with_settings(read_record(written[0]))
        counts, record.summary, record.windows = record.summary, {}, []
    if outcome.failure:
        record.finish("failed", record.error or outcome.failure)
    elif _describe_peer(record, case, folder) if case.worker else _built_the_model(record, case.job.check(), counts):
        tokens = _tokens_per_step(case, folder, outcome)
        _finish(record, case, outcome.timed_s / outcome.timed_steps, max(outcome.peak_bytes), tokens)
        ends = [round(end, 4) for end in outcome.step_ends_s]
        record.summary["duel"] = {"sides": sides, "turn_s": TURN_S, "timed_s": outcome.timed_s, "step_ends_s": ends}
    path.with_name(METRICS_NAME).unlink(missing_ok=True)
    return path, record


def _tokens_per_step(case: Case, folder: Path, outcome: SideResult) -> float:
    """Returns the tokens of a step. For SFT, padding does not count, and each trainer has logged its own number."""
    config = case.job.check()
    if config.training.dataset_format != "chat":
        return check_job(config, case.job.nproc).tokens_per_step
    [log] = folder.rglob(METRICS_NAME)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    seen = {0: 0} | {row["step"]: row["tokens_seen"] for row in rows if "tokens_seen" in row}
    return outcome.timed_share([seen[step] for step in range(len(seen))]) / outcome.timed_steps


def _commands(case: Case, folder: Path, peer_python: str) -> list[Command]:
    """Returns each rank's command. It gets torchrun's variables, but no torchrun agent, which would take a core."""
    nproc = case.job.nproc
    folder.mkdir(parents=True)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_new_port()), "WORLD_SIZE": str(nproc)}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // nproc)))
    if case.worker is None:
        words = [sys.executable, "-u", "-m", "titan", "train", f"--config={case.job.config}"]
        words += [*override_words(case.job.overrides), f"--job.dump_folder={folder}"]
    else:
        worker = HERE / "peers" / case.worker
        # Older releases lie beside the environment, which holds the newest.
        if (release := PEERS / "pkgs" / worker.stem.partition("_")[2].replace("_", ".")).is_dir():
            shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(release), os.environ.get("PYTHONPATH")]))
        config = case.job.check()
        if config.job.device == "cuda" and not {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & {*os.environ}:
            shared["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # as titan and torchtitan's launcher have it
        work = {"steps": config.training.steps, "warmup_steps": config.metrics.warmup_steps, "lr": config.optimizer.lr}
        work |= {"accumulation": check_job(config, nproc).accumulation, "folder": str(folder)}
        work |= {"loss_chunks": 0, "recompute": False, "timeout_s": 2 * TIMEOUT_S}
        work |= {"compile_layers": True, "fsdp": True, "bfloat16_experts": False}
        work["lora"] = asdict(lora) if (lora := _lora(config)) else None
        work["hf_config"] = json.dumps(hf_config(flavor_shape(config.model), config.training.seq_len))
        if config.training.dataset_format == "chat":
            work |= {"conversations": config.training.dataset_path, "chat_template": config.training.chat_template}
            work |= {"tokenizer": config.model.tokenizer_path}
        (folder / "job.txt").write_text(json.dumps(_work(case) | work | case.options))
        words = [peer_python, str(worker), str(folder / "job.txt")]
    return [Command(words, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(nproc)]


_reserved: deque[socket.socket] = deque(maxlen=64)  # more than the sides of any duel


def _new_port() -> int:
    _reserved.append(reserve_port())
    return _reserved[-1].getsockname()[1]


def _work(case: Case) -> dict[str, Any]:
    config = case.job.check()
    return {
        "device": config.job.device,
        "dtype": "bfloat16" if config.job.device == "cuda" else "float32",
        "shape": asdict(flavor_shape(config.model)),
        "layout": asdict(check_job(config, case.job.nproc)),
    }


def _lora(config: JobConfig) -> Lora | None:
    return resolve_lora(config.lora, flavor_shape(config.model))


def _parameter_counts(config: JobConfig) -> dict[str, int]:
    shape, lora = flavor_shape(config.model), _lora(config)
    if lora is None:
        return {"parameters": shape.parameters}
    adapters = lora.parameters(shape)
    return {"parameters": shape.parameters + adapters, "trained_parameters": adapters}


def _with_settings(record: RunRecord) -> RunRecord:
    """Adds titan's settings to its record, under the names that the peers' workers use."""
    if config := flatten(record.config):
        mode = config["activation_checkpoint.mode"]
        option = config["activation_checkpoint.selective_ac_option"]
        record.applied |= {
            "recomputation": f"selective ({option})" if mode == "selective" else mode,
            "loss_chunks": config["training.loss_chunks"],
            "reshard_after_forward": config["parallelism.fsdp_reshard_after_forward"],
        }
    return record


def _describe_peer(record: RunRecord, case: Case, folder: Path) -> bool:
    """Adds to the record what the peer reports that it built. If that is a different model, the record fails."""
    config, built = case.job.check(), json.loads((folder / "rank0.built").read_text())
    record.config = config.model_dump(mode="json", include=SHARED_KEYS)
    record.applied = _work(case) | built["applied"]
    record.environment = describe_environment(torch.device(config.job.device))
    record.environment |= {"world_size": case.job.nproc} | built["environment"]
    return _built_the_model(record, config, built)


def _built_the_model(record: RunRecord, config: JobConfig, counts: Mapping[str, Any]) -> bool:
    """Whether a trainer's parameter counts are the job's. If they are not, the record fails."""
    for key, expected in _parameter_counts(config).items():
        if (count := counts.get(key) or 0) != expected:
            record.finish("failed", f"it built {count:,} {key.replace('_', ' ')}, not {expected:,}")
            return False
    return True


def _finish(record: RunRecord, case: Case, step_time_s: float, peak_memory_bytes: int, tokens_per_step: float) -> None:
    config = case.job.check()
    shape, layout = flavor_shape(config.model), check_job(config, case.job.nproc)
    rate = tokens_per_step / layout.world_size / step_time_s
    record.summary = {
        **_parameter_counts(config),
        "step_time_s": step_time_s,
        "tokens_per_s_per_device": rate,
        "peak_memory_bytes": peak_memory_bytes,
    }
    if known := find_device(record.environment["device_name"]):
        peak = known.bf16_tflops * 1e12
        record.summary |= {"peak_flops": peak, "peak_source": "table"}
        for key, causal in (("mfu", False), ("mfu_causal", True)):
            record.summary[key] = utilization(shape.flops_per_token(layout.seq_len, causal), rate, peak)
    record.finish("ok")
