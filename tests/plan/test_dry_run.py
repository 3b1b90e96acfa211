import pytest

from tests.plan.cases import job_of, settings
from tests.tiny import TINY, flags, last_record
from titan.cli.main import main
from titan.plan.memory import rank_memory

PIPELINE = TINY | settings(pp=2, tp=2)


def train(folder, overrides, ranks=16):
    return main(["train", f"--nproc={ranks}", f"--job.dump_folder={folder}", *flags(overrides)])


def test_fake_tensors_stand_for_a_gpu_and_are_never_a_measurement(tmp_path, capsys):
    job = PIPELINE | {"job.device": "cuda", "training.dataset": "c4"}
    assert train(tmp_path, job | {"comm.mode": "fake_tensors", "comm.simulated_rank": 8}) == 0
    record = last_record(tmp_path)
    assert (record["status"], record["simulated"], record["summary"]["peak_memory_rank"]) == ("ok", True, 8)
    assert (record["applied"]["dtype"], record["applied"]["stands_for"]) == ("bfloat16", "cuda")
    predicted = rank_memory(job_of("debug_model", 16, job), 1).tensors
    assert record["summary"]["peak_memory_bytes"] == pytest.approx(predicted, rel=0.05)

    capsys.readouterr()
    assert main(["plan", "--gpus=8", "--device=h100", f"--calibrate={tmp_path}"]) == 2
    assert "is simulated, so it is not a measurement" in capsys.readouterr().err
    assert main(["report", str(tmp_path), f"--out={tmp_path / 'report.md'}"]) == 2
    assert "is simulated" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_fake_backend_times_the_last_stage_of_a_pipeline(tmp_path, device):
    simulated = {"job.device": device, "comm.mode": "fake_backend", "comm.simulated_rank": 15, "training.steps": 3}
    assert train(tmp_path, PIPELINE | simulated) == 0
    record = last_record(tmp_path)
    assert record["simulated"] and record["summary"]["step_time_s"] > 0 and record["summary"]["peak_memory_rank"] == 15


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"comm.simulated_rank": 1}, "is for a dry run"),
        ({"comm.mode": "fake_tensors", "comm.simulated_rank": 16}, "not among the job's 16 ranks"),
        ({"comm.mode": "fake_tensors", "checkpoint.enable": True}, "cannot save"),
        ({"comm.mode": "fake_tensors", "training.enable_cpu_offload": True}, "cannot simulate"),
    ],
)
def test_what_a_dry_run_cannot_do_is_refused(tmp_path, capsys, overrides, message):
    assert train(tmp_path, TINY | overrides) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()
