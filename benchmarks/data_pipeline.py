"""Measures the data path: the memory and speed of `titan prepare`, the loader's rate, and the time to resume.

    python benchmarks/data_pipeline.py --tokenizer path/to/llama3/tokenizer.model

The text is the builtin data repeated as JSON Lines. Exits 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measured import run_measured

from titan.data.encoding.parallel import MAX_THREADS
from titan.data.records.builtin import builtin_documents
from titan.data.tokenizers.load import load_tokenizer
from titan.runtime.cores import usable_cores
from titan.spec.files import write_atomically
from titan.spec.load import load_config

RECORD_CHARACTERS = 4000
SEQ_LEN = 2048
BATCH_SIZE = 8


def records() -> list[str]:
    text = "".join(builtin_documents("train"))
    return [text[start : start + RECORD_CHARACTERS] for start in range(0, len(text), RECORD_CHARACTERS)]


def write_text(path: Path, megabytes: int) -> None:
    lines = [f"{json.dumps({'text': text})}\n".encode() for text in records()]
    with path.open("wb") as file:
        for line in itertools.cycle(lines):
            file.write(line)
            if file.tell() >= megabytes * 10**6:
                return


def measure_prepare(folder: Path, megabytes: int, tokenizer: str) -> tuple[dict[str, float], Path]:
    """Times the whole command in a fresh process, including its start-up, hashing and writing."""
    text = folder / f"{megabytes}.jsonl"
    write_text(text, megabytes)
    command = [sys.executable, "-m", "titan", "prepare", str(text), "--tokenizer", tokenizer, "--json"]
    report, seconds, peak = run_measured(command)
    text.unlink()
    [result] = json.loads(report)["prepared"]
    figures = {
        "megabytes": megabytes,
        "seconds": seconds,
        "tokens_per_s": (result["tokens"] - 2 * result["documents"]) / seconds,
        "peak_memory_bytes": peak,
    }
    return figures, Path(result["path"])


def measure_bare(source: str, megabytes: int) -> float:
    """Returns the tokens per second of the tokenizer alone on all cores, without reading or writing."""
    tokenizer, texts = load_tokenizer(source), records()
    batches = [texts[start : start + 64] for start in range(0, len(texts), 64)]
    work = itertools.islice(itertools.cycle(batches), megabytes * 10**6 // (64 * RECORD_CHARACTERS) + 1)
    start = time.perf_counter()
    with ThreadPoolExecutor(min(len(usable_cores()), MAX_THREADS)) as pool:
        tokens = sum(pool.map(lambda batch: sum(map(len, tokenizer.encode_batch(batch))), work))
    return tokens / (time.perf_counter() - start)


def measure_loader(prepared: Path) -> dict[str, float]:
    """Returns the loader's tokens per second, and the time to resume early and late in the data."""
    from titan.data.loader import TrainLoader
    from titan.data.open_split import open_corpus

    corpus = open_corpus(load_config(None, {"training.dataset_path": str(prepared)}), 1 << 20, "train")

    def seconds_for(batches: int, first_row: int) -> float:
        start = time.perf_counter()
        loader = TrainLoader(corpus, seq_len=SEQ_LEN, global_batch_size=8 * BATCH_SIZE, dp_rank=0, dp_size=8, seed=0)
        loader.load_state_dict(loader.state_dict() | {"rows": first_row})
        for _ in range(batches):
            next(loader)
        seconds = time.perf_counter() - start
        loader.close()
        return seconds

    rows = corpus.n_tokens // SEQ_LEN
    rates = [2000 * BATCH_SIZE * SEQ_LEN / seconds_for(2000, 0) for _ in range(5)]
    early, late = zip(*((seconds_for(1, n), seconds_for(1, 100 * rows - 1000 + n)) for n in range(31)), strict=True)
    return {
        "tokens_per_s": statistics.median(rates),
        "resume_early_s": statistics.median(early),
        "resume_late_s": statistics.median(late),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="builtin", help="as model.tokenizer_path; tiktoken is the fastest")
    parser.add_argument("--megabytes", type=int, default=1000, help="the large input; the small one is a tenth")
    parser.add_argument("--out", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    tenth = max(args.megabytes // 10, 1)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TITAN_CACHE"] = scratch
        tokenizer = load_tokenizer(args.tokenizer)
        small, _ = measure_prepare(Path(scratch), tenth, args.tokenizer)
        # Before and after, so that a machine that drifts does not favour either side.
        bare = [measure_bare(args.tokenizer, tenth)]
        large, prepared = measure_prepare(Path(scratch), args.megabytes, args.tokenizer)
        bare.append(measure_bare(args.tokenizer, tenth))
        loader = measure_loader(prepared)

    memory = large["peak_memory_bytes"] / small["peak_memory_bytes"]
    speed = large["tokens_per_s"] / statistics.mean(bare)
    resume = loader["resume_late_s"] / loader["resume_early_s"]
    checks = {
        f"memory, {args.megabytes} MB over {tenth} MB: {memory:.2f} (at most 1.5)": memory <= 1.5,
        f"prepare over the bare tokenizer: {speed:.2f} (at least 0.8)": speed >= 0.8,
        f"loader: {loader['tokens_per_s'] / 1e6:.1f} M tokens/s a rank (at least 2)": loader["tokens_per_s"] >= 2e6,
        f"resume, epoch 100 over epoch 1: {resume:.2f} (at most 1.5, for noise)": resume <= 1.5,
    }
    for line, met in checks.items():
        print(f"{'ok    ' if met else 'MISSED'} {line}")
    if args.out:
        figures = {
            "machine": {"cores": len(usable_cores()), "cpu": platform.machine(), "python": platform.python_version()},
            "tokenizer": {"kind": type(tokenizer).__name__, "vocab_size": tokenizer.vocab_size},
            "prepare": [small, large],
            "bare_tokens_per_s": bare,
            "loader": loader,
            "checks": checks,
        }
        write_atomically(args.out, json.dumps(figures, indent=2) + "\n")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
