"""benchmarks/versus.py with the real titan, beside a stand-in peer that uses the peers' harness."""

import json
import sys
from importlib import import_module

import pytest

from tests.bench.records import titan
from tests.tiny import ROOT, flags, run_python
from titan.bench.job import BenchJob
from titan.report.load import load_report
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.spec.record import RunRecord

NARROW = {"model.dim": 32, "model.n_layers": 1, "model.ffn_dim": 64, "model.vocab_size": 64, "training.seq_len": 16}
PEER = """#!{python}
import sys, time
sys.path.insert(0, "{root}/benchmarks/peers")
del sys.argv[0]
from harness import measure, read_job
job = read_job()
settings = dict(recomputation="none", loss_chunks=job.loss_chunks, reshard_after_forward="never", compiled=["rope"])
measure(job, lambda: time.sleep(0.01), "stand-in", {parameters} + ("0_3_0" in sys.argv[0]), **settings)
"""


def versus(*words):
    return run_python(ROOT / "benchmarks/versus.py", *words)


@pytest.mark.slow
def test_a_duel_writes_what_each_side_ran_and_the_report_shows_it(tmp_path, capsys):
    parameters = flavor_shape(load_config(ROOT / "benchmarks/configs/cpu_small.toml", NARROW).model).parameters
    peer, out = tmp_path / "peer", tmp_path / "out"
    peer.write_text(PEER.format(python=sys.executable, root=ROOT, parameters=parameters))
    peer.chmod(0o755)
    chosen = ["--case=titan like*1 rank", "--case=torchtitan 0.?.0, 1 rank", f"--peer-python={peer}", f"--out={out}"]
    done = versus("cpu_small", *chosen, "--repeats=1", "--seconds=0.3", *flags(NARROW | {"compile.enable": False}))
    assert done.returncode == 1 and f"built {parameters + 1:,} parameters" in done.stdout, done.stdout + done.stderr

    records = {group.case: group.record for group in load_report([out]).groups}
    ours, theirs = records["titan like for like, 1 rank"], records["torchtitan 0.4.0, 1 rank"]
    assert ours.summary["duel"]["timed_s"] == theirs.summary["duel"]["timed_s"]
    for record in (ours, theirs):
        assert record.summary["tokens_per_s_per_device"] == pytest.approx(2 * 16 / record.summary["step_time_s"])
        assert "mfu" not in record.summary
    assert "activation_checkpoint" not in theirs.config and "loss_chunks" not in theirs.config["training"]

    assert titan(capsys, "report", out, "--baseline=torchtitan*", f"--out={tmp_path}/report.md")[0] == 0
    ran = "no activation checkpointing; loss in {} chunks; reshard never; {}; system allocator"
    beside = f"| {ran.format(4, 'not compiled')} | {ran.format(8, 'compiled rope')} |"
    assert (tmp_path / "report.md").read_text().count(beside) == 2  # speed and memory


@pytest.mark.parametrize(("extra", "error"), [(0, None), (32, "it built 1,120 trained parameters, not 1,088")])
def test_a_lora_peer_must_train_the_adapters_and_nothing_else(tmp_path, monkeypatch, extra, error):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    contestants = import_module("contestants")
    lora = {"lora.rank": 4, "lora.targets": ["down_proj"], "model.ffn_dim": 240}
    job = BenchJob(str(ROOT / "benchmarks/configs/cpu_small.toml"), NARROW | lora)
    base, adapters = flavor_shape(job.check().model).parameters, 4 * (240 + 32)
    counts = {"parameters": base + adapters, "trained_parameters": adapters + extra}
    (tmp_path / "rank0.built").write_text(json.dumps({"applied": {}, "environment": {}} | counts))
    record = RunRecord()
    assert contestants._describe_peer(record, contestants.Case("peer", job, "trl_sft.py"), tmp_path) == (not error)
    assert record.error == error
