import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.bench.records import WPS, record, titan, titan_json
from tests.processes import started, survivors_of_killing, wait_until
from titan.bench.runner import slurm_of
from titan.bench.sweep import Sweep, load_sweep
from titan.spec.toml import presets_folder

pytestmark = pytest.mark.slow

TINY = """
config = "debug_model"
[overrides]
job.device = "cpu"
model = { dim = 32, n_layers = 1, n_heads = 2, n_kv_heads = 2, ffn_dim = 32, vocab_size = 64 }
training = { dataset = "synthetic", steps = 6, seq_len = 16, local_batch_size = 2 }
metrics = { enable_tensorboard = false, peak_tflops = 1 }
"""

# Stands in for the trainer, for verify and for sbatch, to give quickly each way that a launch can end.
STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, sys, time
options = dict(word[2:].partition("=")[::2] for word in sys.argv if word.startswith("--"))
fate = options.get("job.description", "ok")
with open("calls.jsonl", "a") as calls:
    print(json.dumps([fate, os.getpid(), os.environ.get("CONFIG_FILE"), sys.argv[1:]]), file=calls)
if "verify" in sys.argv:
    sys.exit("gradients differ" if fate == "wrong" else 0)
print(4242, flush=True)
if fate == "crash":
    sys.exit("no such device")
data = json.loads({json.dumps(record(100, environment__torch=None))!r}) | {{"id": str(os.getpid())}}
path = pathlib.Path(options["job.dump_folder"], "runs", "1", "run.json")
path.parent.mkdir(parents=True)
if fate == "hang" and not os.path.exists("cured"):
    path.write_text(json.dumps(data | {{"status": "running"}}))
    pathlib.Path("hanging").touch()
    time.sleep(600)
path.write_text(json.dumps(data | {{"status": "oom" if fate == "oom" else "ok"}}))
sys.exit(fate == "oom")
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """`python -m titan` finds the working directory's package first."""
    Path("titan").mkdir()
    Path("titan/__init__.py").touch()
    Path("multinode_trainer.slurm").touch()
    Path("bin").mkdir()
    files = {"titan/__main__.py": STAND_IN, "bin/sbatch": STAND_IN, "bin/scancel": '#!/bin/sh\necho "$1" > cancelled'}
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def write_sweep(*fates, top=""):
    cases = "".join(f'[[cases]]\nname = "{fate}"\n"job.description" = "{fate}"\n' for fate in fates)
    Path("sweep.toml").write_text(f"{top}\n{TINY}\n{cases}")


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


def statuses():
    records = [json.loads(path.read_text()) for path in sorted(Path("out").glob("[!.]*/*/runs/*/run.json"))]
    return [(one["case"], one["status"]) for one in records]


def test_a_sweep_runs_the_real_trainer(capsys):
    Path("sweep.toml").write_text(f'repeats = 1\n{TINY}\n[matrix]\n"activation_checkpoint.mode" = ["none", "full"]')
    code, result = titan_json(capsys, "bench", "sweep", "--out", "out", "--training.steps", "7")
    assert (code, result["problems"]) == (0, [])
    for path in Path("out").rglob("run.json"):
        run = json.loads(path.read_text())
        assert run["case"] == f"activation_checkpoint.mode={run['config']['activation_checkpoint']['mode']}"
        assert run["summary"]["tokens_seen"] == 7 * 2 * 16
        assert [run["summary"][WPS]] == [
            r["median"] for r in result["rows"] if (r["case"], r["metric"]) == (run["case"], WPS)
        ]
    assert len(statuses()) == 2
    assert [(one["winner"], len(one["not_told_apart"])) for one in result["rankings"]] == [(None, 1)]
    assert titan(capsys, "report", "out", "--out", "report.html")[0] == 0


def test_cases_alternate_and_more_repeats_add_to_the_finished_ones(stand_in, capsys):
    write_sweep("a", "b")
    assert titan(capsys, "bench", "sweep", "--out", "out", "--repeats", "1")[0] == 0
    code, _, err = titan(capsys, "bench", "sweep", "--out", "out", "--repeats", "3")
    assert code == 0 and "2 of 6 launches are already in out" in err and "[4/4]" in err
    assert "".join(call[0] for call in calls()) == "abbaab"
    assert len({call[1] for call in calls()}) == 6
    code, _, err = titan(capsys, "bench", "sweep", "--out", "out", "--training.steps", "9")
    assert code == 2 and "another training.steps" in err

    next(Path("out/a").rglob("run.json")).unlink()
    code, result = titan_json(capsys, "compare", "out", "out")
    assert code == 3 and "a has 2 of its 3 launches" in result["problems"][0]


def test_failures_are_recorded_and_the_sweep_goes_on(stand_in, capsys):
    write_sweep("crash", "hang", "oom", "sound", top="repeats = 1")
    code, out, _ = titan(capsys, "bench", "sweep", "--out", "out", "--timeout", "3")
    assert code == 1 and "no such device" in out and "timed out after 3 s" in out
    assert statuses() == [("crash", "failed"), ("hang", "failed"), ("oom", "oom"), ("sound", "ok")]
    assert titan(capsys, "bench", "sweep", "--out", "out")[0] == 1 and len(calls()) == 4
    Path("cured").touch()
    titan(capsys, "bench", "sweep", "--out", "out", "--retry-failed", "--case", "h*")
    assert statuses()[1] == ("hang", "ok") and len(calls()) == 5
    assert len(list(Path("out/.set-aside").rglob("run.json"))) == 1


def test_a_case_that_fails_verification_is_not_timed(stand_in, capsys):
    write_sweep("right", "wrong", top="repeats = 2\nverify = true")
    code, out, _ = titan(capsys, "bench", "sweep", "--out", "out")
    assert code == 1 and "gradients differ" in out
    assert [f"{call[3][0]} {call[0]}" for call in calls()] == [
        "verify right",
        "train right",
        "verify wrong",
        "train right",
    ]
    assert statuses() == [("right", "ok")] * 2 + [("wrong", "failed")] * 2


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_an_interrupted_sweep_stops_its_launch_and_continues(stand_in, capsys, launcher):
    write_sweep("first", "hang", top=f'repeats = 1\nlauncher = "{launcher}"')
    program = "import sys; from titan.cli.main import main; sys.exit(main())"
    with subprocess.Popen([sys.executable, "-P", "-c", program, "bench", "sweep", "--out", "out"]) as sweep:
        try:
            while not Path("hanging").exists():
                assert sweep.poll() is None
                time.sleep(0.05)
            code, _, err = titan(capsys, "bench", "sweep", "--out", "out")
        finally:
            sweep.terminate()
    assert code == 2 and "another sweep is writing" in err
    assert sweep.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(calls()[-1][1], 0)
    assert launcher == "local" or Path("cancelled").read_text() == "4242\n"
    Path("cured").touch()
    assert titan(capsys, "bench", "sweep", "--out", "out")[0] == 0
    assert [call[0] for call in calls()] == ["first", "hang", "hang"]


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_a_killed_sweep_kills_its_launch(stand_in, launcher):
    write_sweep("hang", top=f'repeats = 1\nlauncher = "{launcher}"')
    program = "from titan.cli.main import main; main()"
    with started(sys.executable, "-P", "-c", program, "bench", "sweep", "--out", "out") as sweep:
        wait_until(Path("hanging").exists, sweep)
        assert survivors_of_killing(sweep) == []
    assert launcher == "local" or Path("cancelled").read_text() == "4242\n"


def test_a_killed_bisection_kills_its_shell_command():
    command = "sleep 600 & touch hanging; wait"
    program = f"from titan.bench.launcher import *; run_process({command!r}, Path('log'), None)"
    with started(sys.executable, "-c", program) as parent:
        wait_until(Path("hanging").exists, parent)
        assert survivors_of_killing(parent) == []


def test_slurm_needs_no_checkout(stand_in):
    sweep = Sweep.model_construct(launcher="slurm")
    assert slurm_of(sweep).script == "multinode_trainer.slurm"
    Path("multinode_trainer.slurm").unlink()
    assert "#SBATCH" in Path(slurm_of(sweep).script).read_text()


def test_slurm_gets_the_nodes_the_limit_and_the_config(stand_in, capsys):
    top = 'repeats = 1\nlauncher = "slurm"\nnodes = 4\nnproc = 8\ntimeout_seconds = 90\nslurm_options = ["--qos=a b"]'
    write_sweep("two words; $HOME", top=top)
    assert titan(capsys, "bench", "sweep", "--out", "out")[0] == 0
    ((description, _, config, words),) = calls()
    assert (description, config) == ("two words; $HOME", "debug_model")
    ahead = set(words[: words.index("multinode_trainer.slurm")])
    assert {"--wait", "--nodes=4", "--gpus-per-node=8", "--time=7", "--qos=a b"} <= ahead


def test_the_matrix_gives_every_combination_and_cases_add_single_ones():
    Path("sweeps").mkdir()
    Path("sweeps/mine.toml").write_text("training.steps = 7")
    matrix = '[matrix]\nnproc = [1, 2]\ncompile.enable = [false, true]\n[[cases]]\noverrides = { "debug.seed" = 3 }'
    Path("sweeps/s.toml").write_text(f'config = "mine"\n{matrix}')
    _, cases = load_sweep("sweeps/s", {}, {})
    found = [(one.job.nproc, one.job.check().compile.enable, one.job.check().debug.seed) for one in cases]
    assert found == [(1, False, 0), (1, True, 0), (2, False, 0), (2, True, 0), (1, False, 3)]
    assert cases[1].name == "nproc=1, compile.enable=true" and cases[0].job.check().training.steps == 7


@pytest.mark.parametrize("path", sorted((presets_folder() / "sweeps").glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_sweep_is_valid(path, capsys):
    code, result = titan_json(capsys, "bench", path.stem, "--dry-run")
    assert code == 0 and len(result["commands"]) * len(result.get("seeds") or [0]) > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("repeat = 2", "did you mean repeats"),
        ("repeats = 0", "repeats"),
        ("repeats = 1000000", "less than or equal to 10000"),
        ("[matrix]\n" + "".join(f"model.{key} = {list(range(1, 101))}\n" for key in ("dim", "ffn_dim", "n_layers")), "1,000,000 cases are past the limit of 10,000"),
        ("nodes = 2", 'launcher = "slurm"'),
        ('[matrix]\n"training.steps" = 5', "needs a list"),
        ('[matrix]\n"training.steps" = []', "needs a list"),
        ('[matrix]\n"training.steps" = [50, 50]', "twice"),
        ('[matrix]\n"training.step" = [5]', "did you mean training.steps"),
        ('[matrix]\n"parallelism.tensor_parallel_degree" = [1, 2]', "case 'parallelism.tensor_parallel_degree=2'"),
        ('[overrides]\n"job.dump_folder" = "x"', "--out"),
        ('[overrides]\n"comm.mode" = "fake_backend"', "nothing to measure"),
        ('[[cases]]\nnproc = "many"', "nproc"),
    ],
)  # fmt: skip
def test_a_bad_sweep_is_refused_before_any_launch(capsys, text, message):
    Path("sweep.toml").write_text(f'config = "debug_model"\n{text}')
    code, _, err = titan(capsys, "bench", "sweep.toml", "--out", "out")
    assert code == 2 and message in err and not Path("out").exists()
