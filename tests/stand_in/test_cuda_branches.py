"""A short case of each CUDA branch, on the stand-in GPU.

It shows crashes, kernels, memory and host waits, no values.
"""

import json
import os
import re
import signal
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed import TCPStore

from tests.custom.models import own
from tests.tiny import ROOT, TINY, flags
from titan.report.whole_run import as_json
from titan.results.read import load_results
from titan.results.whole_run import read_whole_run
from titan.spec.record import read_record

pytestmark = pytest.mark.slow

RUN = ROOT / "tools/stand_in_gpu/run"
LAYERS, BATCHES, STEPS = 2, 2, 5
# Steps 1 and 5 end a log window, and the clock waits for the device before step 3, the first that is timed.
SMALL = TINY | {
    "job.device": "auto",
    "model.dim": 128,
    "model.n_layers": LAYERS,
    "model.n_heads": 4,
    "model.ffn_dim": 256,
    "training.seq_len": 128,
    "training.steps": STEPS,
    "training.default_accumulation": BATCHES,
    "training.loss_chunks": 2,
    "metrics.log_freq": STEPS,
}
COMPILED = {"compile.enable": True}
PIPELINED = {"parallelism.pipeline_parallel_degree": 2}
VALIDATED = {"validation.enable": True, "validation.dataset": "synthetic", "validation.steps": 1}
JOBS = {
    # The vocabulary makes the weights outweigh cuBLAS's workspaces.
    "dense": COMPILED | VALIDATED | {"model.vocab_size": 2**16, "metrics.enable_tensorboard": True},
    "float8": COMPILED
    | {
        "parallelism.fsdp_reshard_after_forward": "never",
        "parallelism.fsdp_keep_gradients": False,
        "model.converters": "float8",
        "quantize.linear.float8.enable_fsdp_float8_all_gather": True,
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": True,
    },
    "experts": COMPILED
    | {
        "model.name": "qwen3",
        "model.flavor": "debugmodel_moe",
        "parallelism.expert_parallel_degree": 2,
        "activation_checkpoint.mode": "full",
        "optimizer.state_dtype": "bfloat16",
        "training.seq_len": 512,  # fewer rows would be sorted by a Triton kernel, as in no real job
    },
    "gpt_oss": {"model.name": "gpt_oss", "model.sliding_window": 32, "training.attention_backend": "varlen"},
    "deepseek_v3": {"model.name": "deepseek_v3", "model.n_kv_heads": 4},
    "conversations": COMPILED | {"training.dataset_format": "chat"},  # it times FlexAttention too
    "lora": {"lora.rank": 8, "lora.dropout": 0.1},
    "lora_experts": {
        "model.name": "qwen3",
        "model.flavor": "debugmodel_moe",
        "lora.rank": 8,
        "lora.targets": "all-linear,experts.gate_up_proj,experts.down_proj",
    },
    # The stand-in has no cuDNN, which PyTorch's own attention would choose.
    "own_model": own("by_hand") | {"activation_checkpoint.mode": "full"},
    # No loss is computed, so this target must not end the run.
    "tp": {"parallelism.tensor_parallel_degree": 2, "validation.target_loss": 100, "validation.at_start": True}
    | VALIDATED,
    "cp": {"parallelism.context_parallel_degree": 2},
    "pipeline": PIPELINED | VALIDATED,
    "interleaved_pipeline": PIPELINED
    | {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B", "model.n_layers": 2 * LAYERS},
    "profiled": {"profiling.enable_profiling": True, "profiling.profile_freq": STEPS},
    "float64_sums": {"training.mixed_precision_reduce": "float64"},
    "spike_policy": {"training.on_spike": "skip"},
    "phases": {"training.phases": '[{from_step = 2, mixture = ["1:synthetic", "1:synthetic"]}]'},
    "pinned_saves": {
        "model.vocab_size": 2**13,
        "checkpoint.enable": True,
        "checkpoint.interval": 2,
        "checkpoint.async_mode": "async_with_pinned_mem",
        "debug.corruption_check_freq": 4,
    },
}
MOST_WAITS_A_STEP = {"experts": LAYERS * BATCHES, "spike_policy": 1}  # the others have none
MEASURED = re.compile("per_s_|_s$|seconds|mfu|tflops|joules|goodput|loss|grad_norm|straggler")


def commands(folder):
    def case(ranks, words, **variables):
        return {"ranks": ranks, "words": [str(word) for word in words], "variables": variables}

    def job(name, settings):
        return flags(SMALL | settings | {"job.dump_folder": folder / name})

    saved = {"checkpoint.initial_load_path": folder / "pinned_saves/checkpoint/step-4"}
    saved["model.vocab_size"] = JOBS["pinned_saves"]["model.vocab_size"]
    optimizer = ["--config=debug_model", "--timing.seconds=0.01", f"--job.dump_folder={folder / 'optimizer'}"]
    return {name: case(2, ["train", *job(name, settings)]) for name, settings in JOBS.items()} | {
        "machine": case(2, ["machine", "--max-mib=1", f"--out={folder / 'machine.json'}"]),
        "validate": case(1, ["validate", *job("validate", VALIDATED | saved)]),
        "optimizer": case(1, ["micro", "optimizer", *optimizer]),
        "too_large": case(1, ["train", *job("too_large", {"model.vocab_size": 2**16})], STAND_IN_MIB=200),
    }


@pytest.fixture(scope="module")
def on_stand_in(tmp_path_factory):
    """Runs Python there, with empty compiler caches. The first call installs .venv-cuda if it is missing."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STAND_IN_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if not (torch.version.cuda or "").startswith("13."):
        environment.pop("TITAN_PYTHON", None)  # it names this torch, which the stand-in cannot run

    def run(*words, **variables):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [RUN, *map(str, words)]
        with subprocess.Popen(command, env=environment | variables, cwd=ROOT, process_group=0, **output) as process:
            try:
                said = process.communicate()[0]
                return process.returncode, said
            except BaseException:  # as at pytest's timeout
                os.killpg(process.pid, signal.SIGKILL)
                raise

    return run


@pytest.fixture(scope="module")
def ran(on_stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    (folder / "cases.json").write_text(json.dumps(commands(folder)))
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    code, output = on_stand_in("-m", "tests.stand_in.worker", folder / "cases.json", folder / "seen.json", **meeting)
    assert code == 0, output
    seen = json.loads((folder / "seen.json").read_text())
    records = {path.parents[2].name: read_record(path) for path in folder.glob("*/runs/*/run.json")}
    return SimpleNamespace(folder=folder, output=output, seen=seen, records=records)


def timed_steps(ran, name, count):
    """How much of `count` steps 3 and 4 each added, with all that the loop does between two steps."""
    return [after[count] - before[count] for before, after in pairwise(ran.seen[name]["steps"][2:])]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_to_its_end_on_two_nccl_ranks(ran, name):
    record = ran.records[name]
    assert (ran.seen[name]["code"], record.status, record.summary["steps"]) == (0, "ok", STEPS), ran.output
    assert (record.applied["device"], record.applied["dtype"]) == ("cuda", "bfloat16")
    assert record.environment["nccl"] and record.environment["world_size"] == 2
    assert record.applied["attention_backend"] == {
        "conversations": "varlen",
        "gpt_oss": "varlen",
        "own_model": None,
    }.get(name, "flash")
    assert min(timed_steps(ran, name, "launches")) > 0


@pytest.mark.parametrize(
    ("name", "degree"),
    [("dense", "dp_shard"), ("experts", "ep"), ("tp", "tp"), ("cp", "cp"), ("pipeline", "pp"), ("interleaved_pipeline", "pp")],
)  # fmt: skip
def test_the_two_ranks_split_what_the_job_asks_for(ran, name, degree):
    assert ran.records[name].applied["layout"][degree] == 2


@pytest.mark.parametrize("name", [name for name, settings in JOBS.items() if "compile.enable" in settings])
def test_triton_kernels_are_compiled_in_the_first_step_and_never_again(ran, name):
    seen = ran.seen[name]
    assert ran.records[name].applied["compiled"] == ["model", "loss"] and seen["triton_kernels"] > 0
    assert len({step["graphs"] for step in seen["steps"][1:]}) == 1 and seen["steps"][1]["graphs"] > 0


def test_every_matmul_of_a_float8_block_is_in_float8(ran):
    assert ran.records["float8"].applied["float8_layers"] == 7 * LAYERS
    assert ran.seen["float8"]["compiled_matmuls"] == ["aten._scaled_mm.default"]


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ("pinned_saves", "profiled")])
def test_the_host_waits_between_log_windows_only_where_it_has_to(ran, name):
    assert max(timed_steps(ran, name, "host_waits")) <= MOST_WAITS_A_STEP.get(name, 0)
    first, second = ran.seen[name]["steps"][:2]
    assert second["host_waits"] > first["host_waits"]  # the end of a log window waits, and is counted


@pytest.mark.parametrize("name", JOBS)
def test_events_time_every_part_of_a_step_and_the_waits_of_each_group(ran, name):
    parts = set(ran.seen[name]["parts"])
    assert {part for part in parts if "/" not in part} == {"data", "forward", "backward", "optimizer", "host"}
    groups = {part.partition("/")[2] for part in parts if "/" in part}
    own = {"tp": "tp", "cp": "cp", "experts": "ep", "pipeline": "pp", "interleaved_pipeline": "pp"}.get(name, "dp")
    assert {own, "world"} <= groups <= {own, "world", "dp"}, groups


@pytest.mark.parametrize("name", JOBS)
def test_a_step_leaves_no_memory_behind_but_its_statistics(ran, name):
    assert max(timed_steps(ran, name, "allocated")) <= 2048


def test_a_rank_holds_half_of_the_weights_and_moments(ran):
    summary = ran.records["dense"].summary
    whole = 3 * 4 * summary["parameters"]  # float32 weights and two moments
    assert whole / 2 <= ran.seen["dense"]["steps"][0]["allocated"] < 0.75 * whole
    assert summary["peak_memory_bytes"] > 4 / 3 * whole / 2  # and their gradients


@pytest.mark.thorough
def test_lora_compiles_with_dropout_on_one_gpu_and_holds_one_bfloat16_copy_of_its_base(on_stand_in, tmp_path):
    # The vocabulary makes the base outweigh all else, and the chunks keep its logits small.
    job = SMALL | JOBS["lora"] | COMPILED | {"model.vocab_size": 2**21, "training.loss_chunks": 64}
    code, output = on_stand_in("-m", "titan", "train", *flags(job), f"--job.dump_folder={tmp_path}")
    assert code == 0, output
    record = read_record(next(tmp_path.glob("runs/*")))
    assert record.applied["compiled"] == ["model", "loss"]
    assert 2 <= record.windows[-1]["active_memory_bytes"] / record.summary["parameters"] < 2.5


def test_async_checkpoints_pin_a_ranks_state_once(ran):
    saved = sorted(path.name for path in (ran.folder / "pinned_saves/checkpoint").glob("step-*"))
    assert saved == ["step-2", "step-4", "step-5"]
    pinned = [step["pinned"] for step in ran.seen["pinned_saves"]["steps"]]
    own_state = 3 * 4 * ran.records["pinned_saves"].summary["parameters"] / 2
    assert pinned[2] - pinned[1] > 0.9 * own_state  # a few small buffers were there before
    assert pinned[4] - pinned[2] < 0.1 * own_state


def test_a_trace_without_kernels_has_the_shapes_and_says_that_it_times_nothing(ran):
    trace = json.loads((ran.folder / f"profiled/profile_traces/iteration_{STEPS}/rank1_trace.json").read_text())
    assert any(event["args"]["Input Dims"][0] for event in trace["traceEvents"] if event.get("name") == "aten::mm")
    assert ran.output.count("the trace has no GPU activity") == 1 and "operators" not in ran.records["profiled"].summary


def test_a_job_that_is_too_large_for_the_card_ends_as_out_of_memory(ran):
    assert (ran.seen["too_large"]["code"], ran.records["too_large"].status) == (1, "oom")


def test_every_record_is_marked_and_keeps_its_memory_but_no_speed(ran):
    assert ran.records.keys() == {*JOBS, "validate", "optimizer", "too_large"}, ran.output
    for name, record in ran.records.items():
        assert record.stand_in and record.simulated
        assert name == "too_large" or (record.status == "ok" and record.summary["peak_memory_bytes"] > 0)
        logs = ran.folder.glob(f"{name}/runs/*/metrics.jsonl")
        rows = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        keys = {key for figures in (record.summary, *record.windows, *rows) for key in figures}
        assert not {key for key in keys if MEASURED.search(key)}, name
    assert not re.search(r"tok/s|tokens/s|MFU|TFLOP|GB/s|goodput|energy|loss +\d", ran.output)
    (curves,) = (ran.folder / "dense/tb").iterdir()
    tags = EventAccumulator(str(curves)).Reload().Tags()["scalars"]
    assert {tag.partition("/")[0] for tag in tags} == {"memory", "lr", "n_tokens_seen"}


def test_the_machine_is_probed_and_nothing_is_measured(ran):
    record = read_record(ran.folder / "machine.json")
    assert record.stand_in and (record.status, record.summary["verdict"]) == ("ok", "undecided")
    assert not record.summary["series"] and "collectives" not in record.summary
    assert [rank["serial"] for rank in record.summary["ranks"]] == ["stand-in-0", "stand-in-1"]  # from NVML
    rates = {key for rank in record.summary["ranks"] for key in rank if "per_s" in key}
    assert rates == {"rdma_gbit_per_s"}  # which sysfs states


@pytest.mark.thorough
def test_qualify_runs_every_stage_and_passes_nothing(on_stand_in, tmp_path):
    job = ["--config=debug_model", *flags(SMALL), "--nproc=1", "--burn-in=1s"]
    code, output = on_stand_in("-m", "titan", "qualify", f"--out={tmp_path}", *job, STAND_IN_MAJOR="10")
    record = read_record(tmp_path / "qualification.json")
    assert (code, record.status, record.summary["verdict"]) == (3, "ok", "undecided"), output
    assert record.stand_in and record.environment["device_name"] == "NVIDIA B200"
    assert [launch["stage"] for launch in record.summary["launches"]] == ["machine", "layout", "training", "burn_in"]
    checks = {check["name"]: check["verdict"] for check in record.summary["checks"] if check["verdict"] != "skipped"}
    assert checks == {"stand_in": "undecided", "layout": "undecided", "training": "pass"}
    assert not record.summary["series"] and not record.summary["training"]
    assert record.summary["cards"] == [{"problem": None, "intervals": []}]
    (node,) = record.summary["nodes"]
    assert (node["facts"]["nvlinks"], node["facts"]["gpu_pcie"], node["xids"]) == ("18 (1)", "PCIe 5.0 x16 (1)", [])
    assert not load_results(tmp_path).launches


@pytest.mark.parametrize("variable", ["STAND_IN_MAJOR", "STAND_IN_MIB", "STAND_IN_GPUS"])
def test_a_bad_variable_is_refused_by_name(on_stand_in, variable):
    code, output = on_stand_in("-c", "pass", **{variable: "80GB"})
    assert code == 2 and f"{variable}=80GB" in output


def test_forked_ranks_start_cuda_and_a_killed_one_is_restarted_from_its_checkpoint(on_stand_in, tmp_path):
    job = SMALL | own("by_hand") | {"model.name": "tests.restarts.faulty:build", "job.dump_folder": tmp_path}
    job |= {"checkpoint.enable": True, "checkpoint.interval": 2}
    code, output = on_stand_in("-m", "titan", "train", *flags(job), "--nproc=2", "--max-restarts=1", FAULTS="kill:1:4")
    assert code == 0, output
    first, second = (read_record(path) for path in sorted(tmp_path.glob("runs/*")))
    assert (first.failure.kind, first.failure.ranks) == ("rank_died", [1])
    assert (second.status, second.applied["device"], second.applied["first_step"]) == ("ok", "cuda", 3)
    status = as_json(read_whole_run(tmp_path))
    assert (status["state"], status["goodput"], status["kwh"]) == ("finished", None, None)
