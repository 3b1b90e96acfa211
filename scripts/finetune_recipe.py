"""Fine-tunes SmolLM2-135M on generated conversations, exports it, and scores it with lm-eval beside the base model.

    python scripts/finetune_recipe.py outputs/recipe

It needs transformers, and takes minutes on two cores. The figures go to OUT/recipe.json. Exits 1 if the held-out loss
did not fall, or if an answer to an unseen question is not in the taught form or does not stop.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers

from examples.who_has import FORM, Exchange, exchanges
from titan.cli.arguments import at_least, parse_with_overrides
from titan.runtime.build_cache import cache_folder
from titan.spec.errors import InputError, TitanError
from titan.spec.files import write_atomically
from titan.spec.load import load_config
from titan.spec.overrides import override_words
from titan.spec.record import RECORD_NAME, read_record

ROOT = Path(__file__).resolve().parents[1]
PRESET, TASK, LM_EVAL = "finetune_135m", "who_has", "lm-eval[hf]==0.4.13"
QUESTIONS, LONGEST_ANSWER = 32, 32
# Short rows and small steps, so that a few minutes hold enough of them.
SETTINGS: dict[str, Any] = {"training.seq_len": 256, "training.local_batch_size": 2, "training.global_batch_size": 2}
SETTINGS |= {"training.chat_template": "chatml"}  # whose end marker the base model has yet to learn
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def run(*words: object, capture: bool = False, folder: Path | None = None, variables: Mapping[str, str] = {}) -> str:
    command = [str(word) for word in words]
    line = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *command])
    print(f"$ (cd {shlex.quote(str(folder))} && {line})" if folder else f"$ {line}", flush=True)
    output = subprocess.PIPE if capture else None
    return subprocess.run(command, stdout=output, text=True, cwd=folder, env=os.environ | variables, check=True).stdout


def titan(*words: object, capture: bool = False) -> str:
    return run(sys.executable, "-m", "titan", *words, capture=capture)


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(f"{json.dumps(record)}\n" for record in records))


def write_data(out: Path, conversations: int) -> list[Exchange]:
    """Writes the conversations, every third with two exchanges. Returns the questions that none of them asks."""
    source = exchanges(seed=0)
    unseen = list(islice(source, QUESTIONS))
    write_lines(out / "questions.jsonl", (one._asdict() for one in unseen))
    talks = ([turn for one in islice(source, 1 + (n % 3 == 0)) for turn in one.messages] for n in range(conversations))
    write_lines(out / "conversations.jsonl", ({"messages": messages} for messages in talks))
    return unseen


def ask(export: Path, unseen: Sequence[Exchange]) -> list[dict[str, Any]]:
    """Generates answers with the export's own chat template and generation config.

    It adds only a limit on the length.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype="float32")
    answers = []
    for one in unseen:
        prompt = tokenizer.apply_chat_template(one.messages[:1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=LONGEST_ANSWER)[0, prompt["input_ids"].shape[1] :]
        stopped = len(ids) < LONGEST_ANSWER
        text = tokenizer.decode(ids[:-1] if stopped else ids)
        marks = {"stopped": stopped, "in_form": bool(FORM.fullmatch(text)), "right": text == one.answer}
        answers.append({"question": one.question, "answer": text} | marks)
    return answers


def install_lm_eval() -> Path:
    """Installs lm-eval into its own environment, with the versions of torch and transformers that titan
    is tested on.
    """
    home = cache_folder() / "lm-eval"
    if not (home / "bin/pip").exists():
        run(sys.executable, "-m", "venv", home)
    run(home / "bin/python", "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", LM_EVAL)
    return home / "bin/lm-eval"


def score(lm_eval: Path, out: Path, name: str, model: str) -> float:
    """Returns the share of exact answers. The base model has no chat template, so both models get the export's
    tokenizer.
    """
    words = ["--model=hf", f"--model_args=pretrained={model},tokenizer=export,dtype=float32", "--apply_chat_template"]
    words += [f"--include_path={ROOT / 'examples/tasks'}", f"--tasks={TASK}", "--device=cpu", "--batch_size=16"]
    run(lm_eval, "run", *words, f"--output_path=lm-eval/{name}", "--log_samples", folder=out, variables=OFFLINE)
    [results] = (out / "lm-eval" / name).rglob("results_*.json")
    return json.loads(results.read_text())["results"][TASK]["exact_match,none"]


def follow_recipe(out: Path, conversations: int, overrides: dict[str, Any], lm_eval: Path) -> dict[str, Any]:
    unseen, dump, export = write_data(out, conversations), out / "job", out / "export"
    settings = {"training.dataset_path": str(out / "conversations.jsonl"), "job.dump_folder": str(dump)}
    settings |= SETTINGS | overrides
    base = load_config(PRESET, settings).checkpoint.initial_load_path
    job = [f"--config={PRESET}", *override_words(settings)]

    before = json.loads(titan("validate", *job, "--json", capture=True))  # no checkpoint yet, so the base model
    began = time.monotonic()
    titan("train", *job)
    training_s = time.monotonic() - began
    after = json.loads(titan("validate", *job, "--json", capture=True))
    titan("export", dump, export)

    [summary] = (one.summary for one in map(read_record, dump.glob(f"runs/*/{RECORD_NAME}")) if one.kind == "train")
    return {
        "model": base,
        "conversations": conversations,
        "training": {"seconds": training_s} | {key: summary[key] for key in ("steps", "tokens_seen", "padding")},
        "held_out": {
            name: {key: value for key, value in figures.items() if key.startswith("validation_")}
            for name, figures in (("base", before), ("export", after))
        },
        "answers": ask(export, unseen),
        "lm_eval_exact_match": {
            name: score(lm_eval, out, name, model) for name, model in (("base", base), ("export", "export"))
        },
    }


def judge(figures: dict[str, Any]) -> bool:
    answers, scores = figures["answers"], figures["lm_eval_exact_match"]
    before, after = (figures["held_out"][name]["validation_loss"] for name in ("base", "export"))
    stopped, in_form, right = (sum(one[key] for one in answers) for key in ("stopped", "in_form", "right"))
    checks = {
        f"held-out loss: {before:.4f} before, {after:.4f} after": after < before,
        f"{in_form} of {len(answers)} answers are in the taught form, and {right} are right": in_form == len(answers),
        f"{stopped} of {len(answers)} answers stop": stopped == len(answers),
    }
    print(f"\n{answers[0]['question']} -> {answers[0]['answer']}")
    print(f"lm-eval's exact match: {scores['base']:.3f} before, {scores['export']:.3f} after")
    for line, met in checks.items():
        print(f"{'ok    ' if met else 'FAILED'} {line}")
    return all(checks.values())


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--conversations", type=at_least(20), default=240, help="(default: 240)")
    parser.add_argument("--lm-eval", type=Path, metavar="PROGRAM", help=f"(default: install {LM_EVAL} from PyPI)")
    args, overrides = parse_with_overrides(parser, argv)
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        raise InputError(f"{args.out} is in use, and training would resume from it; give a new or empty folder")
    if args.lm_eval and not args.lm_eval.is_file():
        raise InputError(f"--lm-eval {args.lm_eval} is not a file; give the path of that program, or leave it out")
    lm_eval = (args.lm_eval or install_lm_eval()).absolute()
    figures = follow_recipe(args.out, args.conversations, overrides, lm_eval)
    write_atomically(args.out / "recipe.json", json.dumps(figures, indent=2) + "\n")
    return 0 if judge(figures) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except TitanError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: the last command ended with exit code {error.returncode}")
