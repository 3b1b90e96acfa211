import json
import shlex
import shutil

import pytest

from scripts.planner_tables import DATA
from tests.tiny import ROOT, flags, run_python
from titan.bench.sweep import load_sweep
from titan.cli.main import main
from titan.spec.hardware import DEVICES
from titan.spec.load import load_config
from titan.spec.overrides import parse_overrides
from titan.spec.toml import presets_folder

EIGHT = ["--config=llama_8b", "--gpus=8", "--device=h100"]


@pytest.fixture
def plan(capsys):
    def as_json(*words):
        code = main(["plan", *map(str, words), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert code == (0 if found["candidates"][0]["fits"] else 1)
        return found

    return as_json


def test_405b_on_16384_gpus_needs_no_torch_and_passes_titan_config():
    code = "import sys; from titan.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = run_python("-c", code, "plan", "--config=llama_405b", "--gpus=16384", "--device=h100", "--json", "--top=2")
    assert done.returncode == 0, done.stderr
    candidates = json.loads(done.stdout)["candidates"]
    assert len(candidates) == 2 and all(one["fits"] and 0.2 < one["mfu"] < 0.7 for one in candidates)
    for one in candidates:
        assert main(["config", "--config=llama_405b", "--world-size=16384", *flags(one["overrides"])]) == 0


def test_the_printed_overrides_give_the_printed_plan_and_keep_the_users_own(plan, capsys):
    own = ["--training.tensor_parallel_degree=2", "--job.description=it's $HOME", "--training.seq_len=4096"]
    candidates = plan(*EIGHT, *own)["candidates"]
    assert {one["layout"]["tp"] for one in candidates} == {2}
    assert main(["plan", *EIGHT, *own]) == 0
    lines = capsys.readouterr().out.partition("Overrides\n")[2].splitlines()
    for line, one in zip(lines, candidates, strict=False):
        words = shlex.split(line)[1:]
        assert load_config("llama_8b", parse_overrides(words)).job.description == "it's $HOME"
        [again] = plan(*EIGHT, "--as-is", *words)["candidates"]
        assert again | {"overrides": None} == one | {"overrides": None}


def test_days_and_cost_follow_from_the_speed(plan):
    [one] = plan(*EIGHT, "--as-is", "--tokens=1.5T", "--price=2")["candidates"]
    assert one["days"] * 86400 * 8 * one["tokens_per_s_per_device"] == pytest.approx(1.5e12)
    assert one["cost"] == pytest.approx(one["days"] * 24 * 8 * 2)
    assert one["mfu"] == pytest.approx(one["tokens_per_s_per_device"] * 57_912_852_480 / 989e12)
    [steps] = plan(*EIGHT, "--as-is", "--price=2")["candidates"]
    assert steps["days"] * 86400 == pytest.approx(1000 * one["step_time_s"])


def test_when_nothing_fits_it_names_the_least_number_that_would(plan, capsys, tmp_path):
    words = ["--config=llama_8b", "--device=a100-40gb"]
    found = plan(*words, "--gpus=2")
    assert not found["candidates"][0]["fits"] and plan(*words, f"--gpus={found['least_gpus']}")["candidates"][0]["fits"]
    assert main(["plan", *words, "--gpus=2", f"--sweep={tmp_path / 'none.toml'}"]) == 1
    assert f"The least that would: --gpus {found['least_gpus']}." in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_layout_that_does_not_fit_exits_1(capsys):
    assert main(["plan", "--config=llama_70b", "--gpus=8", "--device=h100", "--as-is"]) == 1
    assert "It does not fit" in capsys.readouterr().out


def test_an_unknown_device_lists_the_known_ones_and_takes_figures_by_hand(plan, capsys):
    assert main(["plan", "--gpus=8", "--device=z9"]) == 2
    message = capsys.readouterr().err
    names = message.partition("use one of ")[2].partition(";")[0].split(", ")
    assert [plan("--gpus=1", "--as-is", f"--device={name}")["device"] for name in names] == [d.name for d in DEVICES]
    hand = ["--peak-tflops=989", "--memory-gib=79.6", "--memory-gb-per-s=3350", "--link-gb-per-s=450"]
    assert all(word.partition("=")[0] in message for word in hand[:3])
    by_hand, known = plan(*EIGHT, "--device=z9", *hand)["candidates"], plan(*EIGHT)["candidates"]
    evidence = {"ranges": None, "range_basis": None}  # no run has checked the planner on a z9
    assert [one | evidence for one in by_hand] == [one | evidence for one in known]


def test_a_sweep_holds_the_candidates_and_finds_its_config(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(presets_folder() / "llama_8b.toml", 'my "job".toml')
    words = ['--config=my "job".toml', "--gpus=16", "--device=h100", "--top=3", "--sweep=sweeps/best.toml"]
    candidates = plan(*words, "--job.description=naïve \\ \x7f\n")["candidates"]
    sweep, cases = load_sweep("sweeps/best.toml", {}, {})
    assert (sweep.launcher, sweep.nodes, sweep.nproc) == ("slurm", 2, 8)
    measuring = {"job.device": "cuda", "training.steps": 20, "checkpoint.enable": False}
    for case, one in zip(cases, candidates, strict=True):
        expected = load_config("llama_8b", one["overrides"] | measuring)
        assert case.job.check() == expected
    assert main(["plan", *words]) == 2  # it is not overwritten


def test_a_sweep_stays_short_and_may_take_the_name_of_its_preset(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan(
        *EIGHT,
        "--top=1",
        "--training.steps=100000",
        "--checkpoint.enable",
        "--checkpoint.interval=9",
        "--sweep=llama_8b.toml",
    )
    assert "interval" not in (tmp_path / "llama_8b.toml").read_text()
    config = load_sweep("llama_8b.toml", {}, {})[1][0].job.check()
    assert (config.model.flavor, config.training.steps, config.checkpoint.enable) == ("8B", 20, False)


@pytest.mark.parametrize(
    "own",
    [
        ["--checkpoint.enable"],
        ["--model.document_masking"],
        ["--parallelism.enable_async_tensor_parallel", "--parallelism.tensor_parallel_degree=2"],
    ],
)
def test_the_trainer_accepts_the_suggested_dry_run(capsys, own):
    assert main(["plan", *EIGHT, "--as-is", *own]) == 0
    nproc, *words = capsys.readouterr().out.partition("train it with ")[2].split()
    assert main(["config", "--config=llama_8b", nproc.replace("nproc", "world-size"), *own, *words]) == 0


def test_a_job_that_would_resume_keeps_the_batch_of_its_checkpoint(plan, tmp_path):
    shutil.copytree(ROOT / "tests/checkpoint/fixtures/format_1", tmp_path / "checkpoint")
    saved = json.loads((tmp_path / "checkpoint/step-3/checkpoint.json").read_text())["global_batch_size"]
    words = ["--gpus=4", "--device=h100", f"--job.dump_folder={tmp_path}"]
    assert plan(*words)["candidates"][0]["layout"]["global_batch_size"] == 16 != saved
    for one in plan(*words, "--checkpoint.enable")["candidates"]:
        assert one["layout"]["global_batch_size"] == one["overrides"]["training.global_batch_size"] == saved


def test_records_calibrate_the_planner_from_any_file_or_folder(plan, tmp_path):
    machine_only = plan("--gpus=2", "--calibrate", DATA / "calibration/machine.json")
    calibrated = plan("--gpus=2", "--calibrate", DATA / "calibration")
    assert machine_only["device"] == "cpu" and machine_only["constants"] != calibrated["constants"]
    for path in (DATA / "calibration").iterdir():
        (tmp_path / path.name).write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert plan("--gpus=2", "--calibrate", tmp_path) == calibrated


def calibration_record(pattern):
    return json.loads(next((DATA / "calibration").glob(pattern)).read_text())


def write_records(folder, records):
    for name, record in records.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(record))
    return ["--gpus=2", "--as-is", f"--calibrate={folder}"]


@pytest.mark.parametrize("name", ["node-1.json", "Machine.json", "below/machine.json", "run-machine.json"])
@pytest.mark.parametrize("with_run", [False, True])
def test_a_machine_record_is_found_under_any_name(plan, tmp_path, name, with_run):
    machine, runs = calibration_record("machine.json"), {"run.json": calibration_record("run-tp*")} if with_run else {}
    others = {"machines.json": ["a", "list", "of", "hosts"], ".set-aside/machine.json": {}}
    expected = plan(*write_records(tmp_path / "usual", runs | {"machine.json": machine}))
    assert plan(*write_records(tmp_path / "other", runs | others | {name: machine})) == expected


@pytest.mark.parametrize("value", ["text", -1, float("inf")])
@pytest.mark.parametrize(
    "place",
    [
        ("machine.json", "applied", "dtype"),
        ("machine.json", "environment", "threads"),
        ("machine.json", "summary", "ranks", 0, "memory_capacity_bytes"),
        ("machine.json", "summary", "collectives", 0, "seconds"),
        ("run.json", "environment", "threads"),
        ("run.json", "summary", "peak_memory_bytes"),
    ],
)
def test_a_damaged_calibration_record_is_refused_with_one_message(tmp_path, capsys, place, value):
    node = records = {"machine.json": calibration_record("machine.json"), "run.json": calibration_record("run-tp*")}
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    assert main(["plan", *write_records(tmp_path, records)]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_runs_on_a_gpu_without_bfloat16_calibrate_in_the_type_that_they_used(plan, tmp_path, capsys):
    records = {"machine.json": calibration_record("machine.json"), "run.json": calibration_record("run-tp*")}
    for record in records.values():
        record["applied"]["device"], record["environment"]["device_name"] = "cuda", "Tesla V100-SXM2-32GB"
    float32 = "--training.mixed_precision_param=float32"
    assert "1 measured case" in plan(*write_records(tmp_path, records), float32)["sources"][-1]
    records["run.json"]["applied"]["dtype"] = "bfloat16"
    assert main(["plan", *write_records(tmp_path, records), float32]) == 2
    assert f"the run {records['run.json']['id']} cannot calibrate" in capsys.readouterr().err


def test_a_name_that_only_resembles_a_known_device_is_pointed_out(capsys):
    for name, warned in (("a100-sxm4-80g", True), ("A100_40GB", False)):
        assert main(["plan", "--gpus=1", "--as-is", f"--device={name}"]) == 0
        assert ("is taken as the table's A100, with 80 GiB" in capsys.readouterr().err) == warned


def test_a_name_with_another_memory_size_than_the_tables_is_refused(capsys):
    words = ["plan", "--gpus=1", "--as-is", "--device=a100-40g"]
    assert main(words) == 2 and "names 40 GB" in capsys.readouterr().err
    assert main([*words, "--memory-gib=40"]) == main([*words, "--device=NVIDIA GH200 480GB"]) == 0


def test_an_unsupported_schedule_is_refused_only_if_the_plan_uses_it(plan, tmp_path):
    (tmp_path / "job.toml").write_text('[parallelism]\npipeline_parallel_schedule = "InterleavedZeroBubble"')
    words = [*EIGHT, f"--config={tmp_path / 'job.toml'}", "--activation_checkpoint.mode=none"]
    assert plan(*words, "--as-is") and plan(*words, "--parallelism.pipeline_parallel_degree=2")
    assert main(["plan", *words, "--as-is", "--parallelism.pipeline_parallel_degree=2"]) == 2


def test_a_machine_record_of_several_nodes_sets_the_network(plan, tmp_path):
    record = json.loads((DATA / "calibration/machine.json").read_text())
    record["applied"] = {"device": "cuda", "dtype": "bfloat16"}
    record["environment"] |= {"device_name": "NVIDIA H100 80GB HBM3", "nodes": 2, "world_size": 8}
    record["summary"]["ranks"] = [{"matmul_flops_per_s": 0.8 * 989e12, "memory_bytes_per_s": 3.35e12}] * 8
    for row in record["summary"]["collectives"]:
        row |= {"bus_bytes_per_s": 4 * 0.8 * 12.5e9, "seconds": 1e-5 * (2 if row["collective"] == "all_reduce" else 1)}
    (tmp_path / "machine.json").write_text(json.dumps(record))
    job = ["--config=llama_8b", "--gpus=32", "--as-is", "--parallelism.fsdp_reshard_after_forward=default"]
    [measured] = plan(*job, "--calibrate", tmp_path)["candidates"]
    [by_hand] = plan(*job, "--device=h100", "--gpus-per-node=4", "--network-gbit-per-s=100")["candidates"]
    assert measured["seconds"] == pytest.approx(by_hand["seconds"]) and measured["limit"] == "data_parallel"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device=a100", "--model.converters=float8"], "no known float8 rate"),
        (["--training.mixed_precision_param=float32"], "is for bfloat16"),
        (["--training.enable_cpu_offload"], "no model of training.enable_cpu_offload"),
        (["--parallelism.tensor_parallel_degree=3"], "no layout of 8 ranks is legal"),
        (["--training.attention_backend=flex"], 'error: training.attention_backend="flex" is for'),
        (["--as-is", "--training.global_batch_size=3"], "cannot be shared among 8 data-parallel ranks"),
        (["--as-is", "--top=2"], "no --top"),
        (["--config=word_lstm"], "knows only the arithmetic of titan's decoders"),
        (["--device=cpu"], "titan machine"),
        (["--job.device=cpu"], "would not run on the H100"),
        (["--device="], "name the hardware"),
        (["--parallelism.pipeline_parallel_schedule=InterleavedZeroBubble"], "no model of the InterleavedZeroBubble"),
        (["--device=z9", "--peak-tflops=1", "--memory-gib=80", "--memory-gb-per-s=1"], "--link-gb-per-s"),
        (["--calibrate=no/such/folder"], "does not exist"),
        ([f"--calibrate={DATA / 'calibration'}"], "is from cpu, and the plan is for H100"),
    ],
)
def test_bad_input_gets_one_message(capsys, words, message):
    assert main(["plan", *EIGHT, *words]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
