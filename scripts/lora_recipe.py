"""Runs the LoRA recipe of docs/fine-tuning.md as it is written there, and checks what it promises.

    python scripts/lora_recipe.py outputs/lora_recipe

It needs PEFT, and takes minutes on two cores. The figures go to OUT/recipe.json. Exits 1 if the validation loss did not
fall, or if the adapter in PEFT and the merged model answer differently.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

GUIDE = Path(__file__).resolve().parents[1] / "docs/fine-tuning.md"
SECTIONS = ("## Write your conversations", "## Train adapters with LoRA")
# The toy file has the first four. The rest are new to the model.
QUESTIONS = [f"What is {a} plus {b}?" for a, b in ((2, 3), (0, 0), (9, 1), (5, 2), (4, 7), (12, 5))]
QUESTIONS += ["What is the capital of France?", "Write one sentence about the sea."]


def run_section(heading: str, out: Path) -> None:
    """Runs the code blocks between a heading and the next one."""
    text = GUIDE.read_text().partition(f"\n{heading}\n")[2].partition("\n##")[0]
    blocks = re.findall(r"```(python|bash)\n(.*?)```", text, re.DOTALL)
    if not blocks:
        raise SystemExit(f"{GUIDE} has no code under {heading!r}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks:
        print(code, flush=True)
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
        subprocess.run(command, cwd=out, env=os.environ | {"PATH": path}, check=True)


@torch.no_grad()
def ask(model: Any, folder: Path) -> tuple[list[str], torch.Tensor]:
    """Returns the greedy answers, and the logits of the questions."""
    tokenizer, answers, logits = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        answers.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))
        logits.append(model(**inputs).logits[0])
    return answers, torch.cat(logits)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    out = parser.parse_args().out
    if out.exists():
        parser.error(f"{out} exists; remove it, or choose another folder")
    out.mkdir(parents=True)
    for heading in SECTIONS:
        run_section(heading, out)

    summary = json.loads(min(out.glob("outputs/lora_135m/runs/*/run.json")).read_text())["summary"]
    losses = [summary["initial_validation_loss"], summary["validation_loss"]]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "my-adapter", dtype=torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(out / "my-merged-model")
    (answers, logits), (merged_answers, merged_logits) = (
        ask(adapted, out / "my-adapter"),
        ask(merged, out / "my-merged-model"),
    )
    with adapted.disable_adapter():
        base_answers, _ = ask(adapted, out / "my-adapter")
    checkpoint = max(out.glob("outputs/lora_135m/checkpoint/step-*"))
    figures = {
        "validation_losses": losses,
        "largest_logit_difference": float((logits - merged_logits).abs().max()),
        "checkpoint_bytes": sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file()),
        "answers": [
            dict(zip(("question", "base", "peft", "merged"), row, strict=True))
            for row in zip(QUESTIONS, base_answers, answers, merged_answers, strict=True)
        ],
    }
    (out / "recipe.json").write_text(json.dumps(figures, indent=2) + "\n")
    print(json.dumps(figures, indent=2))
    return 0 if losses[-1] < losses[0] and answers == merged_answers != base_answers else 1


if __name__ == "__main__":
    sys.exit(main())
