"""This build learns as the one that made the reference points did."""

import json

import pytest

from tests.processes import run_forked
from titan.spec.record import read_record


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_one_command_trains_and_judges(tmp_path, ranks):
    words = ["converge", "--json", f"--nproc={ranks}", f"--job.dump_folder={tmp_path}", "--metrics.peak_tflops=1"]
    done = run_forked("-m", "titan", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    [run] = result["runs"]
    assert (result["verdict"], len(run["checks"])) == ("pass", 4) and "validation loss" in done.stderr
    recorded = read_record(run["record"]).summary["tokens_to_target"]
    assert recorded - 320 * 64 < run["checks"][-1]["value"] <= recorded
