"""Runs MLPerf's task for real on two CPU ranks, narrowed, and gives its log to the official compliance checker.

The sequence length, the validation sequences, the optimizer and the schedule's length are the task's. The model, the
data, the batch and the interval between validations are smaller. A second run has a wrong setting, and must be refused.
Exits 1 unless the checker and `titan mlperf` say what they should about both.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from titan.mlperf.task import DATA_FILES, RULESET, USAGE
from titan.spec.overrides import override_words

VOCABULARY, SUCCESSORS = 64, 4
NARROW_MODEL = {
    "job.device": "cpu",
    "compile.enable": False,
    "model.dim": 16,
    "model.n_layers": 1,
    "model.n_heads": 1,
    "model.n_kv_heads": 1,
    "model.ffn_dim": 32,
    "model.vocab_size": VOCABULARY,
}
SHORT_RUN = {
    "training.global_batch_size": 2,
    "optimizer.lr": 0.02,
    "lr_scheduler.warmup_steps": 4,
    "validation.freq_sequences": 48,
}
WRONG_SETTING = {"optimizer.eps": 1e-8}


def write_data(folder: Path, tokens: int) -> dict[str, Path]:
    """Writes training and validation files in Megatron's format, and returns the settings that name them.

    Each token has one of four successors. So the loss starts at ln 64 = 4.16, and can fall to ln 4 = 1.39.
    """
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    successors = np.array([random.choice(VOCABULARY, SUCCESSORS, replace=False) for _ in range(VOCABULARY)])
    for name in DATA_FILES.values():
        documents = np.empty((tokens // 512 + 1, 512), "<i4")
        documents[:, 0] = random.integers(VOCABULARY, size=len(documents))
        for place in range(1, 512):
            documents[:, place] = successors[documents[:, place - 1], random.integers(SUCCESSORS, size=len(documents))]
        _write_megatron(folder / name, documents)
    return {key: folder / name for key, name in DATA_FILES.items()}


def _write_megatron(prefix: Path, documents: np.ndarray) -> None:
    count, length = documents.shape
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)  # version 1, and the code of int32
    lengths, offsets = np.full(count, length, "<i4"), np.arange(count, dtype="<i8") * 4 * length
    index = header + lengths.tobytes() + offsets.tobytes() + np.arange(count + 1, dtype="<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(index)
    documents.tofile(f"{prefix}.bin")


def _python(*words: object, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", *map(str, words)], text=True, check=False, **options)


def trial(folder: Path, settings: dict[str, Any], refused_keys: set[str]) -> bool:
    """Trains into `folder`. Returns whether the checker refuses the log for exactly `refused_keys`."""
    words = override_words(NARROW_MODEL | SHORT_RUN | settings | {"job.dump_folder": folder})
    if _python("titan", "train", "--config=mlperf_llama_8b", "--nproc=2", *words).returncode:
        return False
    (log,) = folder.glob("runs/*/mlperf.log")
    options = f"--usage={USAGE}", f"--ruleset={RULESET}", f"--log_output={folder / 'compliance_checker.log'}"
    checker_code = _python("mlperf_logging.compliance_checker", *options, log).returncode

    events = {event["key"]: event for event in (json.loads(line.partition(" ")[2]) for line in log.open())}
    logged_s = (events["run_stop"]["time_ms"] - events["run_start"]["time_ms"]) / 1000
    summary = json.loads(log.with_name("run.json").read_text())["summary"]
    (run,) = json.loads(_python("titan", "mlperf", folder, "--json", stdout=subprocess.PIPE).stdout)["runs"]
    found = {violation["name"] for violation in run["violations"]}
    print(
        f"{folder.name}: the checker exits with {checker_code}. The log has {logged_s:.3f} s and a loss of "
        f"{events['eval_accuracy']['value']:.4f}, and the record {summary['time_to_target_s']:.3f} s and "
        f"{summary['validation_loss']:.4f}. `titan mlperf` objects to {', '.join(sorted(found))}.",
        flush=True,
    )
    return (
        checker_code == int(bool(refused_keys))
        and abs(logged_s - summary["time_to_target_s"]) <= 0.001
        and events["eval_accuracy"]["value"] == summary["validation_loss"]
        and found == {"model", "validation.freq_sequences", *refused_keys}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keeps the data, records and logs in a new folder within this one")
    args = parser.parse_args()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(tempfile.mkdtemp(prefix="mlperf-", dir=args.out or scratch))
        data = write_data(out / "data", 1024 * 8192)
        passed = trial(out / "right", data, set()) & trial(out / "wrong", data | WRONG_SETTING, {"opt_adamw_epsilon"})
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
