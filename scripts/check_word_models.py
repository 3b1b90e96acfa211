"""Trains the word presets on one text file, and checks that they beat a unigram model on another in flat memory.

    python scripts/check_word_models.py wikitext-2/valid.txt wikitext-2/test.txt --out outputs/words

The unigram model is counted here from the files, without titan's tokenizer. Memory is the trainer's resident
size, read from outside ten times a second. docs/performance.md holds the figures.
"""

import argparse
import math
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from titan.spec.families import WORD_SHAPES
from titan.spec.record import read_record

WINDOW, STEPS = 50, 1100  # the first window is start-up, and the last one holds the validation
MOST_GROWTH = 0.02
MIB = 2**20


def words(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig").strip().split("\n")
    return [word for line in lines for word in (*line.split(), "<eos>")]


def unigram_perplexity(training: list[str], held_out: list[str], vocab_size: int) -> float:
    """Returns the perplexity over the models' own vocabulary. <unk> counts at least once, so no probability is zero."""
    counts = Counter(training)
    ranked = sorted(counts.keys() - {"<unk>", "<eos>"}, key=lambda word: (-counts[word], word))
    known = {word: counts[word] for word in ("<eos>", *ranked[: vocab_size - 2])}
    unknown = max(1, len(training) - sum(known.values()))
    total = unknown + sum(known.values())
    return math.exp(-sum(math.log(known.get(word, unknown) / total) for word in held_out[1:]) / (len(held_out) - 1))


def train(preset: str, training: Path, held_out: Path, folder: Path) -> dict[int, int]:
    """Trains a preset, and returns the largest resident size seen in each log window, by the window's number."""
    settings = {
        "job.dump_folder": folder,
        "job.device": "cpu",
        "training.dataset_path": training,
        "training.steps": STEPS,
        "validation.dataset_path": held_out,
        "validation.freq": STEPS,
        "metrics.log_freq": WINDOW,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    resident: dict[int, int] = defaultdict(int)
    with subprocess.Popen([sys.executable, "-m", "titan", "train", f"--config={preset}", *flags]) as trainer:
        while trainer.poll() is None:
            rows = sum(path.read_text().count("\n") for path in folder.glob("runs/*/metrics.jsonl"))
            with suppress(psutil.NoSuchProcess):
                resident[rows] = max(resident[rows], psutil.Process(trainer.pid).memory_info().rss)
            time.sleep(0.1)
    if trainer.returncode:
        sys.exit(trainer.returncode)
    return resident


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("training", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--preset", choices=list(WORD_SHAPES), help="default: both")
    args = parser.parse_args()
    presets, passed = [args.preset] if args.preset else list(WORD_SHAPES), True
    if used := [name for name in presets if (args.out / name).exists()]:
        parser.error(f"{args.out / used[0]} exists; remove it or choose another --out")
    for preset in presets:
        resident = train(preset, args.training, args.held_out, args.out / preset)
        record = read_record(next((args.out / preset).glob("runs/*/run.json")))
        vocab_size, perplexity = record.applied["shape"]["vocab_size"], record.summary["validation_perplexity"]
        unigram = unigram_perplexity(words(args.training), words(args.held_out), vocab_size)
        sizes = [resident[window] / MIB for window in range(2, STEPS // WINDOW)]
        print(f"{preset}: perplexity {perplexity:.1f} against a unigram model's {unigram:.1f}, {vocab_size:,} words")
        print(f"  MiB in each {WINDOW} of steps {WINDOW + 1} to {STEPS - WINDOW}:", *(f"{size:.0f}" for size in sizes))
        passed &= perplexity < unigram and max(sizes) <= sizes[0] * (1 + MOST_GROWTH)
    print("passed" if passed else f"FAILED: no better than the unigram model, or memory grew by over {MOST_GROWTH:.0%}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
