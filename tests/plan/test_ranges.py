"""What `titan plan` says beside its figures: ranges, a launch line, and whether its calibration fits."""

import json
import shutil
import subprocess

import pytest

from scripts.planner_tables import DATA, job_of, published_errors
from tests.bench.records import titan, titan_json
from titan.cli import train
from titan.cli.arguments import parse_job
from titan.plan.calibrate import observe
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.plan.predict import predict
from titan.plan.ranges import memory_range, speed_range
from titan.plan.records import calibrated_cluster, read_measurements
from titan.spec.check import check_job
from titan.spec.toml import read_toml


def covers(prediction, measured):
    rate = measured.job.layout.tokens_per_step / measured.job.layout.world_size / measured.step_time_s
    (slow, fast), (least, most) = speed_range(prediction), memory_range(prediction)
    return slow <= rate <= fast and (not measured.peak_memory_bytes or least <= measured.peak_memory_bytes <= most)


@pytest.mark.slow
def test_the_ranges_contain_the_published_runs():
    assert all(covers(row["default"], row["observation"]) for row in published_errors())


def test_the_moe_range_contains_the_published_moe_runs():
    for row in read_toml(DATA / "published_experts.toml")["rows"]:
        slow, fast = speed_range(predict(job_of(row), describe_cluster("h100", ManualSpecs())))
        assert slow <= row["tokens_per_s"] <= fast


@pytest.mark.parametrize(
    ("words", "errors", "basis"),
    [
        (["--config=llama_8b", "--device=h100"], (1.32, 0.91), "on measured runs"),
        (["--config=qwen3_30b_a3b", "--device=h100"], (1.32, 0.71), "other trainers"),
        (["--config=llama_8b", "--device=h100", "--parallelism.tensor_parallel_degree=2"], (1.32, 0.71), "other trainers"),
        (["--config=llama_8b", "--device=b200"], (2, 0.5), "assumed"),
        (["--model.name=mixtral", "--gpus=1", "--calibrate", DATA / "calibration"], (2, 0.5), "assumed"),
    ],
)  # fmt: skip
def test_a_range_is_as_wide_as_its_evidence_and_names_it(capsys, words, errors, basis):
    words = ["plan", "--gpus=8", "--as-is", *words]
    [one] = titan_json(capsys, *words)[1]["candidates"]
    ends = one["ranges"]["tokens_per_s_per_device"]
    assert [one["tokens_per_s_per_device"] / end for end in ends] == pytest.approx(errors)
    assert basis in one["range_basis"] and one["range_basis"] in " ".join(titan(capsys, *words)[1].split())


@pytest.mark.parametrize("source", ["calibration/machine.json", "calibration"])
def test_the_ranges_contain_the_cpu_runs(source):
    cluster = calibrated_cluster(None, ManualSpecs(), [DATA / source])
    runs = observe([record for record in read_measurements(DATA / "calibration") if record.kind == "train"])
    assert runs and all(covers(one.prediction(cluster), one) for one in runs)


def test_a_calibration_that_does_not_fit_warns_and_widens_the_ranges(tmp_path, capsys):
    words = [
        "plan",
        "--gpus=2",
        "--as-is",
        "--price=1",
        "--calibrate",
        shutil.copytree(DATA / "calibration", tmp_path / "c"),
    ]
    sound = titan_json(capsys, *words)[1]
    for path in (tmp_path / "c").glob("run-tp*"):
        record = json.loads(path.read_text())
        record["summary"]["tokens_per_s_per_device"] /= 20
        path.write_text(json.dumps(record))
    spoilt = titan_json(capsys, *words)[1]
    assert not sound["warnings"] and "does not fit" in spoilt["warnings"][0]
    assert "Warning: the calibration does not fit" in titan(capsys, *words)[1]
    widths = []
    for [one] in (sound["candidates"], spoilt["candidates"]):
        assert all(low < one[key] < high for key, (low, high) in one["ranges"].items())
        (slow, fast), (soon, late) = one["ranges"]["tokens_per_s_per_device"], one["ranges"]["days"]
        assert slow * late == pytest.approx(fast * soon) == one["tokens_per_s_per_device"] * one["days"]
        widths.append(fast / slow)
    assert widths[1] > 2 * widths[0]


@pytest.mark.parametrize("gpus", [4, 16])
def test_a_shell_turns_the_launch_line_into_the_planned_job(capsys, gpus):
    note = 'it\'s $HOME; `id` "x"'
    words = ["plan", "--config=llama_1b", f"--gpus={gpus}", "--device=h100", "--top=1", f"--job.description={note}"]
    [one] = titan_json(capsys, *words)[1]["candidates"]
    assert one["command"] in titan(capsys, *words)[1].splitlines()
    script = f'NODE_RANK=1 NODE_0=head; titan() {{ printf "%s\\n" "$@"; }}; {one["command"]}'
    verb, *argv = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    args, config = parse_job(train._parser(), argv)
    assert (verb, config.job.description) == ("train", note)
    assert vars(check_job(config, args.nproc * args.nnodes)) == one["layout"]
    assert (args.node_rank, args.rdzv_endpoint) == ((1, "head:29500") if gpus > 8 else (0, None))
