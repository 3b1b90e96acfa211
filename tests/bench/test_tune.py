import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.bench.records import record, titan, titan_json
from tests.tiny import ROOT, TINY, flags, last_record, tiny_config
from titan.data.sources.resolve import configured_sources
from titan.plan.choices import SEARCHED
from titan.plan.hardware import ManualSpecs, describe_cluster
from titan.spec.check import check_job
from titan.spec.load import flatten, load_config, with_overrides
from titan.spec.model import model_shape
from titan.train.resume.start import find_start, first_start
from titan.tune.candidates import TunedJob, find_candidates
from titan.tune.job_file import with_absolute_paths

MACHINE = ROOT / "benchmarks/planner/calibration/machine.json"
# Stands in for `titan machine` and for a trainer on which activation checkpointing costs a third, and TP spoils the loss.
STAND_IN = f"""
import json, pathlib, shutil, sys, tomllib
options = dict(word[2:].partition("=")[::2] for word in sys.argv if word.startswith("--"))
if "machine" in sys.argv:
    sys.exit(not shutil.copy({str(MACHINE)!r}, options["out"]))
job = tomllib.loads(pathlib.Path(options["config"]).read_text())
if job["job"]["description"] == "crash":
    sys.exit("no such device")
data = json.loads({json.dumps(record(150, applied__data_fingerprint="abc"))!r})
if options.get("activation_checkpoint.mode", job["activation_checkpoint"]["mode"]) != "none":
    data["summary"]["tokens_per_s_per_device"] = 100
if "parallelism.tensor_parallel_degree" in options:
    data["summary"]["tokens_per_s_per_device"], data["windows"][1]["loss"] = 900, 7
path = pathlib.Path(options["job.dump_folder"], "runs", "1", "run.json")
path.parent.mkdir(parents=True)
path.write_text(json.dumps(data))
"""
# Its memory grows so fast with the batch that no machine holds more than two sequences.
GREEDY = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.layers = nn.ModuleList([nn.Embedding(words, 8), nn.Linear(8, words)])

    def forward(self, tokens, labels):
        torch.empty(2**58 * (len(tokens) > 2), dtype=torch.uint8, device=tokens.device)
        logits = self.layers[1](self.layers[0](tokens))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

def build(config):
    return Model(config.model.vocab_size)
"""
TUNE = ["tune", "--out=out", "--job.device=cpu", "--max-repeats=3"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    (here := tmp_path / "it's [my] work").mkdir()
    monkeypatch.chdir(here)


@pytest.fixture
def stand_in():
    """`python -m titan` finds the working directory's package first."""
    Path("titan").mkdir()
    Path("titan/__init__.py").touch()
    Path("titan/__main__.py").write_text(STAND_IN)


def changes(before, after):
    old, new = (flatten(config.model_dump()) for config in (before, after))
    return {key: value for key, value in new.items() if value != old[key]}


@pytest.mark.slow
def test_the_winner_is_the_users_job_with_only_tuned_keys_changed(stand_in, capsys):
    own = {"activation_checkpoint.mode": "full", "checkpoint.enable": True, "job.description": 'a "b"\n[job]'}
    code, found = titan_json(capsys, *TUNE, "--nproc=2", "--top=2", *flags(own))
    assert (code, found["changed"], found["gain"]["ratio"]) == (0, True, pytest.approx(1.5))
    changed = changes(load_config("debug_model", own | {"job.device": "cpu"}), load_config("out/best.toml"))
    assert changed.keys() - set(SEARCHED) == {"job.dump_folder", "training.global_batch_size"}
    assert (changed["job.dump_folder"], changed["training.global_batch_size"]) == (str(Path.cwd() / "outputs"), 8)
    assert changed["activation_checkpoint.mode"] == "none" and not Path("outputs").exists()
    assert all(one["predicted"]["tokens_per_s_per_device"] > 0 for one in found["candidates"])
    assert not load_config(next(Path("out").rglob("trial.toml"))).checkpoint.enable


@pytest.mark.slow
def test_without_a_gain_the_settings_stay_and_a_faster_candidate_with_a_different_loss_is_rejected(stand_in, capsys):
    code, out, _ = titan(capsys, *TUNE, "--nproc=2", "--top=3", "--keep=*pipeline*", f"--calibrate={MACHINE}")
    assert code == 0 and "No gain is proven" in out and "different loss" in out and "PP 2" not in out
    assert not changes(load_config("debug_model"), load_config("out/best.toml")).keys() & set(SEARCHED)
    assert not list(Path("out").rglob("machine.json"))


def test_if_nothing_runs_nothing_is_written(stand_in, capsys):
    code, out, err = titan(capsys, *TUNE, "--config=word_lstm", "--job.description=crash")
    assert code == 1 and "no such device" in out and "nothing ran" in err and not Path("out/best.toml").exists()


def test_a_job_that_would_resume_keeps_its_batch_and_its_checkpoint(stand_in, capsys):
    shutil.copytree(ROOT / "tests/checkpoint/fixtures/format_1", "run/checkpoint")
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    saved = json.loads(Path("run/checkpoint/step-3/checkpoint.json").read_text())["global_batch_size"]
    assert titan(capsys, *TUNE, "--top=1", "--checkpoint.enable", "--job.dump_folder=run")[0] == 0
    assert load_config("out/best.toml").training.global_batch_size == saved != 4
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == before


@pytest.mark.slow
def test_a_lora_job_is_tried_from_its_checkpoint_after_its_adapter_has_gone_and_its_base_has_moved(stand_in, capsys):
    assert titan(capsys, "train", *flags(TINY | {"checkpoint.enable": True, "job.dump_folder": "base"}))[0] == 0
    job = TINY | {"checkpoint.enable": True, "checkpoint.initial_load_path": "base", "job.dump_folder": "first"}
    assert titan(capsys, "train", *flags(job), "--lora.rank=4")[0] == 0
    assert titan(capsys, "export", "first", "adapter", "--adapter")[0] == 0
    job |= {"lora.initial_load_path": "adapter", "job.dump_folder": "run"}
    assert with_absolute_paths(load_config(None, job), resumes=False).lora.initial_load_path == str(
        Path.cwd() / "adapter"
    )
    assert titan(capsys, "train", *flags(job))[0] == 0
    shutil.rmtree("adapter")
    Path("base").rename("moved")
    job |= {"checkpoint.initial_load_path": "moved", "training.steps": 8}
    assert titan(capsys, *TUNE, "--top=1", f"--calibrate={MACHINE}", *flags(job))[0] == 0
    trial = first_start(load_config(next(Path("out").rglob("trial.toml"))))
    assert (trial.config.lora.rank, trial.initial.folder.resolve()) == (4, Path("run/checkpoint/step-5").resolve())
    assert trial.base.folder.resolve() == Path("moved/checkpoint/step-5").resolve()
    assert find_start(load_config("out/best.toml"), 1).resumed.manifest.lora.rank == 4


@pytest.mark.slow
def test_a_real_job_that_runs_out_of_memory_gets_settings_that_train_from_anywhere(tmp_path, monkeypatch, capsys):
    Path("greedy_model.py").write_text(GREEDY)
    Path("text.txt").write_text("one two three four five six seven. " * 300)
    own = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    own |= {"model.name": "greedy_model:build", "training.dataset_path": "*.txt", "checkpoint.enable": True}
    own["training.local_batch_size"] = 4
    code, found = titan_json(capsys, *TUNE, "--top=1", "--keep=activation*", "--metrics.peak_tflops=1", *flags(own))
    assert code == 0 and [one["status"] for one in found["candidates"]] == ["oom", "measured"]
    assert found["gain"] is None and "no predictions" in found["notes"][0] and not Path("outputs").exists()
    assert not list(Path("out").rglob("step-*"))

    script = f'unset PYTHONPATH; titan() {{ printf "%s\\n" "$PYTHONPATH" "$@"; }}; {found["command"]}'
    folder, *words = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert folder == str(Path.cwd())
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    assert titan(capsys, *words)[0] == 0
    run = last_record(Path(folder, "outputs"))
    assert (run["summary"]["steps"], run["applied"]["layout"]["global_batch_size"]) == (5, 4)
    assert Path(folder, "outputs/checkpoint/step-5").is_dir()


@pytest.mark.parametrize(
    "own",
    [
        {"training.dataset_path": "data/a.txt"},
        {"training.dataset_path": "data/*.txt"},
        {"training.mixture": ["3 : data/a.txt", "1:data/[b].txt", "1:builtin", "2:c4", "1:owner/name:subset"]},
        {"training.dataset": "owner/name", "validation.enable": True, "validation.dataset_path": "data"},
    ],
)
def test_the_data_is_the_same_from_another_folder(own, tmp_path, monkeypatch):
    def data(config):
        sources = [pair for split in ("train", "validation") for pair in configured_sources(config, split)]
        return [(weight, [file.resolve() for file in one.files] or one.name) for weight, one in sources]

    Path("data").mkdir()
    for name in "ab":
        Path(f"data/{name}.txt").write_text(name)
    config = load_config(None, own | {"model.tokenizer_path": "data/t.json", "model.hf_assets_path": "owner/name"})
    expected, moved, here = data(config), with_absolute_paths(config, resumes=False), Path.cwd()
    monkeypatch.chdir(tmp_path)
    assert data(moved) == expected
    assert (moved.model.tokenizer_path, moved.model.hf_assets_path) == (str(here / "data/t.json"), "owner/name")


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None)
@example(2, 1, {}, {"parallelism.data_parallel_shard_degree"})
@given(
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 3, 6]),
    st.sampled_from([{}, {"training.attention_backend": "math"}, {"activation_checkpoint.mode": "full"}]),
    st.sets(st.sampled_from(SEARCHED), max_size=3),
)
def test_every_candidate_is_legal_distinct_and_keeps_the_batch_and_the_kept_keys(ranks, local, own, fixed):
    config = tiny_config({"training.local_batch_size": local, "training.global_batch_size": 6 * ranks}, own)
    job = TunedJob(config, model_shape(config.model), ranks, "cuda", fixed)
    found = find_candidates(job, 2, describe_cluster("h100", ManualSpecs(peak_tflops=60)), Path(), 1)
    assert bool(found.unplanned) == ("training.attention_backend" in own)
    assert len({json.dumps(one.settings, sort_keys=True) for one in found.challengers}) == len(found.challengers)
    for one in found.challengers:
        assert one.settings and one.settings.keys() <= set(SEARCHED) - fixed
        assert check_job(with_overrides(config, one.settings), ranks) == one.layout
        assert one.layout.global_batch_size == 6 * ranks


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out=taken"], "best.toml exists"),
        (["--out=taken/best.toml"], "not a folder"),
        (["--keep=training.steps"], "matches nothing that is tuned"),
        (["--comm.mode=fake_backend"], "nothing to measure"),
        (["--parallelism.tensor_parallel_degree=2"], "needs a multiple of 2 ranks"),
        (["--training.dataset_path=nowhere.txt"], "matches no file"),
        (["--model.name=no_such_module:build"], "there is no module"),
        (["--calibrate=nowhere"], "does not exist"),
        (["--top=0"], "at least 1"),
    ],
)
def test_bad_input_is_refused_before_any_work(capsys, words, message):
    Path("taken").mkdir()
    Path("taken/best.toml").write_text("mine")
    code, out, err = titan(capsys, *TUNE, *words)
    assert (code, out) == (2, "") and message in err
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/best.toml"]
    assert Path("taken/best.toml").read_text() == "mine"
