"""Checks a TRL case of versus.py: a step's loss and gradients must be those of its conversations, each run alone.

    ~/.cache/titan-peer/venv/bin/python benchmarks/peers/trl_check.py OUT/CASE/01/job.txt

Exits 1 if they differ, as they do when attention leaks from one conversation into the next.
"""

import json
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from trl_trainer import build_trainer, conversations_in

TOLERANCE = 1e-4


def assistant_masks(path: str, tokenizer: Any) -> dict[tuple[int, ...], list[int]]:
    """Returns each conversation's loss mask, by its token ids. The masks come from transformers, and not from TRL."""
    messages = [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]
    found = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    return {tuple(ids): mask for ids, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)}


def take_gradients(model: torch.nn.Module) -> Tensor:
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return gradients


def main() -> int:
    job = json.loads(Path(sys.argv[1]).read_text(), object_hook=lambda table: SimpleNamespace(**table))
    trainer = build_trainer(job)
    model, masks = trainer.model.train(), assistant_masks(job.conversations, trainer.processing_class)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # it starts at zero, which would leave A without a gradient
            torch.nn.init.normal_(parameter, std=0.02)
    batches: list[dict[str, Any]] = []
    for batch in islice(trainer.get_train_dataloader(), 100):
        batches.append(batch)
        whole = [ids for one in batches for ids, _ in conversations_in(one)]
        # A row that holds a single conversation would prove nothing about packing.
        if len(whole) > len(batches) or (len(whole) > 1 and not job.packing):
            break
    targets = [torch.tensor(masks[tuple(ids.tolist())][1:]).bool() for ids in whole]
    trained = sum(int(one.sum()) for one in targets)

    alone = 0.0
    for ids, counts in zip(whole, targets, strict=True):
        with torch.compiler.set_stance("force_eager"):
            logits = model(ids[None]).logits[0, :-1]
        loss = F.cross_entropy(logits[counts], ids[1:][counts], reduction="sum") / trained
        loss.backward()
        alone += loss.item()
    expected = take_gradients(model)

    together, runner = 0.0, trainer.accelerator.prepare_model(model)  # compiled, if the case is
    for batch in batches:
        loss = trainer.compute_loss(runner, batch, num_items_in_batch=torch.tensor(trained))
        loss.backward()
        together += loss.item()
    error = float((take_gradients(model) - expected).norm() / expected.norm())

    print(f"{len(whole)} conversations in {len(batches)} batches: loss {together:.6f}, and alone {alone:.6f}")
    print(f"relative error of the gradients: {error:.1e} (at most {TOLERANCE:.0e})")
    return 0 if error <= TOLERANCE and abs(together / alone - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
