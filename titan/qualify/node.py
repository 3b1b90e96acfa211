"""What `titan qualify` does on each node: it checks the input, joins the other nodes, and leads or follows.

It needs torch to look at the devices and to reach the store. The modules that it calls do not.
"""

import os
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from titan.metrics.environment import describe_environment
from titan.preflight.job import preflight
from titan.qualify.agent import NodeAgent
from titan.qualify.answers import answering
from titan.qualify.coordinator import claim_folder, coordinate
from titan.qualify.jobs import comparable_settings, config_of, whole_job
from titan.qualify.judge.baseline import load_baseline
from titan.qualify.judge.floors import floors_for
from titan.qualify.judge.limits import Criteria
from titan.qualify.stages import TITLES, QualifyPlan
from titan.qualify.storage.plan import StoragePlan, check_folder, checkpoint_bytes
from titan.qualify.summary import refuse_unused_limits
from titan.qualify.thresholds import load_thresholds
from titan.results.cluster_records import STORAGE_MEASURES, Samples, levels
from titan.results.verdict import EXIT_CODES, UNDECIDED
from titan.runtime.cores import usable_cores
from titan.runtime.disks import check_writable
from titan.runtime.handshake import software
from titan.runtime.rendezvous import TELLING_S, connect_nodes, next_endpoint, split_endpoint
from titan.runtime.torchrun import Nodes
from titan.runtime.world import check_gpu_count, count_local_ranks, device_type
from titan.spec.config import JobConfig
from titan.spec.errors import InputError, TitanError
from titan.spec.lora import resolve_lora
from titan.spec.record import RunRecord
from titan.spec.shapes import DecoderShape
from titan.spec.stand_in import is_stand_in
from titan.train.resume.start import first_start

_BURN_IN_S = {"cpu": 15, "cuda": 180}


@dataclass(frozen=True)
class QualifyOptions:
    """What the command line asks for."""

    config: str | None
    overrides: Mapping[str, Any]
    only: Sequence[str] | None
    burn_in_s: float | None
    thresholds_file: str | None
    baseline: Path | None
    storage: Path | None
    command: list[str]

    @property
    def stages(self) -> Sequence[str]:
        return self.only or [name for name in TITLES if name != "storage" or self.storage]


@dataclass(frozen=True)
class PreparedNode:
    record: RunRecord  # as it starts
    facts: dict[str, Any]  # what must be equal on all nodes
    timeout_s: float  # for the nodes to join
    plan: QualifyPlan | None  # only node 0 has one
    storage: StoragePlan | None  # with this node's own --storage


class Node:
    """This node's part in a qualification. `nodes` is None if it is the only node."""

    def __init__(self, nodes: Nodes | None, out: Path, hosted_by_torchrun: bool = False) -> None:
        if nodes:
            split_endpoint(nodes.endpoint)  # refuses a malformed one
        self._nodes, self._out, self._hosted_by_torchrun = nodes, out, hosted_by_torchrun
        self._number, self._count = (nodes.rank, nodes.count) if nodes else (0, 1)

    def prepare(self, options: QualifyOptions, config: JobConfig, nproc: int | str) -> PreparedNode:
        """Raises `InputError` for anything that would otherwise fail only after minutes of work."""
        check_writable(self._out, "--out")
        record, facts = describe_node(config, nproc, self._count)
        record.command = options.command
        timeout_s = config.comm.init_timeout_seconds
        storage = _plan_storage(options, record)
        plan = _make_plan(options, record, self._out, timeout_s, storage) if self._number == 0 else None
        return PreparedNode(record, facts, timeout_s, plan, storage)

    def qualify(self, prepared: PreparedNode, show: Callable[[RunRecord], None]) -> int:
        """Runs the qualification and returns its exit code. Node 0 calls `show` before it lets the others exit."""
        gpus = prepared.facts["ranks"] if prepared.record.applied["device"] == "cuda" else 0
        folder = prepared.storage.folder if prepared.storage else None
        with self._join(prepared.facts, prepared.timeout_s) as agent, answering(agent, gpus, folder):
            if prepared.plan is None:
                return agent.follow()
            exit_code = EXIT_CODES[UNDECIDED]
            try:
                with claim_folder(self._out):
                    coordinate(agent, prepared.plan, prepared.record)
                show(prepared.record)
                exit_code = EXIT_CODES[prepared.record.summary["verdict"]]
            finally:
                agent.dismiss(exit_code)
            return exit_code

    def report_refusal(self, error: InputError) -> None:
        """Tells the other nodes why this one cannot take part. They would otherwise wait until their timeout."""
        with suppress(TitanError), self._join({"problem": str(error)}, TELLING_S) as agent:
            if self._number:
                agent.follow()
            else:
                agent.wait_for_nodes(TELLING_S)
                agent.dismiss(error.exit_code, reason=str(error))

    @contextmanager
    def _join(self, facts: Mapping[str, Any], timeout_s: float) -> Iterator[NodeAgent]:
        endpoint = self._nodes.endpoint if self._nodes else ""
        with connect_nodes(self._nodes, timeout_s, self._hosted_by_torchrun) as store:
            agent = NodeAgent(store, self._number, self._count, self._out.absolute(), lambda: next_endpoint(endpoint))
            agent.register({"host": socket.gethostname(), "process": uuid.uuid4().hex, **facts})
            yield agent


def describe_node(config: JobConfig, asked_nproc: int | str, nodes: int) -> tuple[RunRecord, dict[str, Any]]:
    """Returns the qualification's record as it starts, and the facts that must be equal on all nodes."""
    device = device_type(config.job.device)
    nproc = count_local_ranks(asked_nproc, device)
    if device == "cuda":
        check_gpu_count(nproc)
    # All launches get the same number of threads, or the ranks of a small job would get more.
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, int(chosen) if chosen.isdecimal() else len(usable_cores()) // nproc)
    try:
        environment = describe_environment(torch.device(device))
    except RuntimeError as error:
        raise InputError(f"CUDA does not start: {error}", remedy="check the driver and the GPUs") from None
    environment |= {"world_size": nproc * nodes, "nodes": nodes, "threads": threads}
    record = RunRecord(
        kind="qualification", stand_in=is_stand_in(device), environment=environment, applied={"device": device}
    )
    return record, {**software(), "device": environment["device_name"], "ranks": nproc}


def _plan_storage(options: QualifyOptions, record: RunRecord) -> StoragePlan | None:
    """Sizes the files for --storage, and checks that this node can write them."""
    if options.storage is None:
        return None
    if "storage" not in options.stages:
        raise InputError("--storage is the folder of a stage that --only leaves out; drop one of them")
    nodes, gpu = record.environment["nodes"], record.applied["device"] == "cuda"
    job = whole_job(options.config, options.overrides, record.environment["world_size"] // nodes, nodes, gpu)
    start = first_start(config_of(job), thorough=False)
    shape, lora = start.shape, resolve_lora(start.config.lora, start.shape)
    size = checkpoint_bytes(
        start.config, lora.parameters(shape) if lora and isinstance(shape, DecoderShape) else shape.parameters
    )
    plan = StoragePlan(str(options.storage.absolute()), size, job.nproc, nodes)
    check_folder(plan)
    return plan


def _make_plan(
    options: QualifyOptions, record: RunRecord, out: Path, timeout_s: float, storage: StoragePlan | None
) -> QualifyPlan:
    """Checks the job, the thresholds and the baseline, and notes them in `record`."""
    if options.burn_in_s and "burn_in" not in options.stages:
        raise InputError("--burn-in sets the length of a stage that --only leaves out; drop one of them")
    if "storage" in options.stages and storage is None:
        raise InputError("--only names the storage stage, which needs a folder; give it in --storage")
    environment, device = record.environment, record.applied["device"]
    gpu, device_name, nodes = device == "cuda", environment["device_name"], environment["nodes"]
    job = whole_job(options.config, options.overrides, environment["world_size"] // nodes, nodes, gpu)
    if {"layout", "training"}.intersection(options.stages):
        job.check()
        preflight(first_start(config_of(job), thorough=False), "measure", job.nproc, job.nproc * nodes, out=out)
    thresholds = load_thresholds(options.thresholds_file, device_name, gpu)
    if not options.only and storage is None and STORAGE_MEASURES.keys() & thresholds.given:
        raise InputError("--marks has a threshold for the storage; give its folder in --storage")
    work = comparable_settings(job) if "training" in options.stages else None
    record.applied |= {
        "stages": list(options.stages),
        "job": job.config,
        "work": work,
        "marks_file": options.thresholds_file,
        "marks": thresholds.model_dump(exclude_none=True),
        "baseline": None,
        "storage": asdict(storage) if storage else None,
    }
    series: list[Samples] = []
    if options.baseline:
        known, series = load_baseline(options.baseline, device_name, None if gpu else environment["threads"], work)
        record.applied["baseline"] = {"path": str(options.baseline), "id": known.id, "started_at": known.started_at}
        if known.environment.get("nodes") != nodes:  # a node's share of shared storage depends on their number
            series = [one for one in series if one.measure not in STORAGE_MEASURES]
        if not series:
            raise InputError(
                f"--baseline {options.baseline} timed only the storage, and from another number of nodes",
                remedy=f"give one of {nodes} node(s), or --marks",
            )
    with_thresholds = [*thresholds.given, *(["links_between_nodes"] if thresholds.network_gbit_per_s else [])]
    refuse_unused_limits(options.stages, with_thresholds, [one.measure for one in series])
    criteria = Criteria(thresholds, levels(series), floors_for(device_name, gpu, thresholds))
    burn_in_s = options.burn_in_s or _BURN_IN_S[device]
    return QualifyPlan(job, criteria, device, environment["threads"], options.stages, burn_in_s, timeout_s, storage)
