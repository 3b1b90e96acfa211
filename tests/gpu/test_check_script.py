"""What scripts/gpu_check.sh refuses, and its judgement of records. Its rehearsals take too long to run here."""

import os
import subprocess
import sys

import pytest

from scripts.check_records import main
from tests.bench.records import write_runs
from tests.tiny import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a folder"),
        (["out", "all"], "unknown part all"),
        (["out", "--rehearsal"], "unknown option --rehearsal"),
        (["out", "multi"], "or add --rehearse"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, words, message):
    variables = os.environ | {"TITAN_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = ["bash", ROOT / "scripts/gpu_check.sh", *words]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("losses", "code"),
    [({2: 5.0, 4: 2.50001}, 0), ({2: 5.0, 4: 2.501}, 1), ({1: 10.0, 2: 5.0, 4: 2.5}, 1), ({2: 5.0}, 1)],
    ids=["same", "another loss", "started again", "stopped early"],
)
def test_a_resumed_run_must_repeat_the_later_losses(tmp_path, losses, code):
    straight = write_runs(tmp_path / "straight", [1])
    resumed = write_runs(tmp_path / "resumed", [1], windows=[{"step": n, "loss": loss} for n, loss in losses.items()])
    assert main(["resumed", str(straight), str(resumed), "1"]) == code


@pytest.mark.parametrize(("fused", "code", "said"), [(6, 0, "fused 6 of 8"), (0, 1, "async TP was on, but")])
def test_async_tp_must_have_fused_something(tmp_path, capsys, fused, code, said):
    on = {"config__parallelism__enable_async_tensor_parallel": True}
    write_runs(tmp_path, [1], applied__async_tp={"fused": fused, "collectives": 8}, **on)
    assert main(["async-tp", str(tmp_path)]) == code
    assert said in "".join(capsys.readouterr())
