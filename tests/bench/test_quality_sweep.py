"""A sweep gives each repeat its seed and ranks by quality, and `compare --run` does the like."""

import json
import signal
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.bench.records import WPS, titan, titan_json
from tests.bench.trained import DIVERGES, LOSS, MISS, TIMES_OUT, TOKENS, write_losses, write_targets
from titan.bench.job import BenchJob, Slurm, launch_job
from titan.bench.launcher import ProcessExit
from titan.results.trained_runs import ending_of
from titan.spec.failure import stopped_by
from titan.spec.record import read_record

TINY = """
config = "debug_model"
[overrides]
job.device = "cpu"
model = { dim = 32, n_layers = 1, n_heads = 2, n_kv_heads = 2, ffn_dim = 32, vocab_size = 256 }
training = { dataset = "synthetic_language", steps = 12, seq_len = 16, local_batch_size = 4 }
metrics = { enable_tensorboard = false, peak_tflops = 1 }
validation = { enable = true, dataset = "synthetic_language", sequences = 8, freq = 2 }
"""
CASES = '[[cases]]\nname = "AdamW"\n[[cases]]\nname = "Muon"\noptimizer.name = "Muon"\n'
TARGET = ("--validation.target_loss", "3.0")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launched(monkeypatch):
    """Replaces training with records in which Muon learns more, and seed 13 diverges. Lists what was launched."""
    calls = []

    def write_records(job, folder, timeout_s, slurm=None):
        config = job.check()
        name, seed = config.optimizer.name, config.debug.seed
        calls.append((name, seed))
        changes = {"config__optimizer__name": name, "environment__torch": None}
        if config.validation.target_loss:
            step = (60 if name == "Muon" else 100) + 2 * seed
            write_targets(folder, [{13: DIVERGES, 14: TIMES_OUT, 15: "rank_died"}.get(seed, step)], [seed], **changes)
        else:
            write_losses(folder, [(2 if name == "Muon" else 3) + seed / 100], [seed], **changes)
        (path,) = folder.glob("runs/*/run.json")
        return path, read_record(path)

    for module in ("runner", "measure"):
        monkeypatch.setattr(f"titan.bench.{module}.launch_job", write_records)
    return calls


def bench(top, *options):
    Path("sweep.toml").write_text(f"{top}\n{TINY}\n{CASES}")
    return "bench", "sweep.toml", "--out", "out", *options


@pytest.mark.slow
def test_a_real_sweep_reports_the_tokens_and_seconds_of_its_records(capsys):
    Path("sweep.toml").write_text(f'seeds = [5]\nrank_by = "{TOKENS}"\n{TINY}\n[matrix]\n"optimizer.lr" = [0.0, 0.03]')
    code, found = titan_json(capsys, "bench", "sweep.toml", "--out", "out", "--validation.target_loss", "5.4")
    runs = {run.case: run for run in map(read_record, Path("out").rglob("run.json"))}
    rows = {(row["case"], row["metric"]): row for row in found["rows"]}
    learns, frozen = "optimizer.lr=0.03", "optimizer.lr=0.0"
    assert (code, [run.config["debug"]["seed"] for run in runs.values()]) == (0, [5, 5])
    for metric in (TOKENS, "time_to_target_s"):
        assert rows[learns, metric]["median"] == runs[learns].summary[metric] > 0
        assert (rows[frozen, metric]["median"], rows[frozen, metric]["misses"]) == (None, 1)
    assert [(one["winner"], one["cases"]) for one in found["rankings"]] == [(None, [learns, frozen])]


def test_the_sweep_names_its_winner_and_the_report_remembers_the_metric(launched, capsys):
    code, out, _ = titan(capsys, *bench(f'seeds = [4, 2, 9]\nrank_by = "{TOKENS}"', *TARGET))
    assert code == 0 and 'The winner of 2 cases is "Muon"' in out
    quality = out.partition("Quality")[2]
    assert quality.index("Muon") < quality.index("AdamW")
    assert sorted(launched) == [(name, seed) for name in ("AdamW", "Muon") for seed in (2, 4, 9)]
    stored = json.loads(Path("out/sweep.json").read_text())
    assert (stored["rank_by"], stored["cases"]["Muon"]["seeds"]) == (TOKENS, [4, 2, 9])
    (ranking,) = titan_json(capsys, "report", "out")[1]["rankings"]
    assert (ranking["metric"], ranking["winner"]) == (TOKENS, "Muon")


def test_a_sweep_without_rank_by_prints_the_loss_and_can_be_ranked_afterwards(launched, capsys):
    out = " ".join(titan(capsys, *bench("seeds = [0, 1, 2]"))[1].split())
    assert "2.0100" in out and "3.0100" in out and f"--rank-by {LOSS}" in out
    code, found = titan_json(capsys, *bench("seeds = [0, 1, 2]", "--rank-by", LOSS))
    assert (code, found["rankings"][0]["winner"], len(launched)) == (0, "Muon", 6)


def test_seeds_can_be_added_but_not_exchanged(launched, capsys):
    assert titan(capsys, *bench("seeds = [0, 1]", "--repeats", "1"))[0] == 0
    assert titan(capsys, *bench("seeds = [0, 1, 7]"))[0] == 0
    assert [seed for name, seed in launched if name == "Muon"] == [0, 1, 7]
    code, _, err = titan(capsys, *bench("seeds = [0, 1, 8]"))
    assert code == 2 and "with the seed 7, not 8" in err and len(launched) == 6


@pytest.mark.parametrize(("rank_by", "exit_code"), [(["--rank-by", TOKENS], 0), ([], 1)])
def test_a_miss_is_a_result_and_is_not_retried(launched, capsys, rank_by, exit_code):
    words = bench("seeds = [0, 13, 14]", *TARGET, *rank_by)
    code, found = titan_json(capsys, *words)
    assert (code, {row["misses"] for row in found["rows"] if row["metric"] == TOKENS}) == (exit_code, {2})
    err = titan(capsys, *words, "--retry-failed")[2]
    assert len(launched) == 6 and "4 of the failed launches diverged or timed out" in err


def test_a_crash_is_retried(launched, capsys):
    words = bench("seeds = [0, 15]", *TARGET, "--rank-by", TOKENS)
    assert titan(capsys, *words)[0] == 1
    titan(capsys, *words, "--retry-failed")
    assert sorted(launched[4:]) == [("AdamW", 15), ("Muon", 15)]


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGUSR1, "timed out"), (signal.SIGTERM, "unusable")])
def test_the_signal_before_the_limit_of_slurm_is_a_timeout(tmp_path, monkeypatch, number, ending):
    def submit(_command, _dump, _job, log):
        write_targets(tmp_path, [MISS], status="interrupted", failure=asdict(stopped_by(number)))
        log.touch()
        return ProcessExit(128 + number, log)

    monkeypatch.setattr("titan.bench.job._submit", submit)
    assert ending_of(launch_job(BenchJob("debug_model"), tmp_path, 60, Slurm())[1]) == ending


@pytest.mark.parametrize(
    ("top", "options", "message"),
    [
        ("seeds = 3", [], "name each seed"),
        ("seeds = []", [], "seeds is empty"),
        ("seeds = [1, 2, 1]", [], "seeds has 1 twice"),
        ("seeds = [-1]", [], "seeds"),
        ("seeds = [1, 2]\nrepeats = 3", [], "remove repeats"),
        ("seeds = [1, 2]", ["--repeats", "3"], "add some to seeds"),
        ("seeds = [1, 2]", ["--debug.seed", "3"], "sets debug.seed"),
        ('rank_by = "loss"', [], f"use one of ['{WPS}', '{LOSS}'"),
        ("", ["--rank-by", TOKENS], "set validation.target_loss"),
        ("", ["--rank-by", LOSS, *TARGET], "says nothing"),
        ("", ["--rank-by", LOSS, "--validation.enable", "false"], "set validation.enable"),
    ],
)
def test_a_sweep_that_cannot_be_ranked_is_refused_before_it_runs(launched, capsys, top, options, message):
    code, _, err = titan(capsys, *bench(top, *options))
    assert (code, launched) == (2, []) and message in err


@pytest.mark.parametrize("options", [[], ["--metric", TOKENS]])
def test_a_live_comparison_of_recipes_gives_each_round_the_next_seed(launched, capsys, options):
    sides = ("debug_model", "debug_model", "--run", "configs", "--set-b", "optimizer.name=Muon", "--debug.seed", "3")
    code, found = titan_json(capsys, "compare", *sides, "--validation.enable", "true", *TARGET, *options)
    assert (code, found["metrics"][TOKENS]["verdict"], found["metrics"][TOKENS]["paired"]) == (0, "better", True)
    assert sorted(launched) == [(name, seed) for name in ("AdamW", "Muon") for seed in (3, 4, 5)]


def test_a_live_comparison_of_speed_keeps_its_seed(launched, capsys):
    sides = ("debug_model", "debug_model", "--run", "configs", "--validation.enable", "true", "--debug.seed", "3")
    assert titan(capsys, "compare", *sides)[0] == 0
    assert set(launched) == {("AdamW", 3)}


@pytest.mark.parametrize(
    ("top", "rest", "warning"),
    [
        ("", 'optimizer.muon_lr = 0.01\n[[cases]]\nname = "A"\n[[cases]]\nname = "B"', "warning: optimizer.muon_lr has"),
        ("", '[[cases]]\nname = "A"\n[[cases]]\nname = "Muon"\noptimizer.muon_lr = 0.01', "case 'Muon': optimizer.muon_lr"),
        ("", f"optimizer.muon_lr = 0.01\n{CASES}", None),
        (f'rank_by = "{LOSS}"', CASES, "needs several seeds"),
    ],
)  # fmt: skip
def test_a_dry_run_warns_of_settings_that_cannot_do_what_they_are_meant_to(capsys, top, rest, warning):
    Path("sweep.toml").write_text(f"{top}\n{TINY}\n{rest}")
    code, _, err = titan(capsys, "bench", "sweep.toml", "--dry-run")
    assert (code, err.count("warning:")) == (0, 1 if warning else 0)
    assert warning is None or warning in err


def test_a_comparison_names_the_side_that_has_no_target(capsys):
    a, b = write_losses(Path("a"), [3.0, 3.1]), write_targets(Path("b"), [60, 80])
    code, out, _ = titan(capsys, "compare", a, b, "--metric", TOKENS)
    assert code == 3 and "no target in A" in out
