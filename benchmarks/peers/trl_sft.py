"""One process of TRL's SFTTrainer. As titan does, it writes the real tokens so far to metrics.jsonl after each step."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import peft
import transformers
import trl
from harness import read_job, say_built, say_step
from torch import Tensor
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE
from trl_trainer import build_trainer, conversations_in

COMPILED = {"model": ["model", "loss"], "layers": ["model"], None: []}


class TokenCounter(transformers.TrainerCallback):
    def __init__(self, trainer: trl.SFTTrainer, path: Path) -> None:
        self._path, self._tokens = path, 0
        train_on = trainer.training_step

        def counted(model: Any, batch: dict[str, Any], *more: Any) -> Tensor:
            self._tokens += sum(len(ids) for ids, _ in conversations_in(batch))
            return train_on(model, batch, *more)

        trainer.training_step = counted

    def on_step_end(self, args: Any, state: transformers.TrainerState, control: Any, **others: Any) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"step": state.global_step, "tokens_seen": self._tokens}), file=file)
        say_step(state.global_step)


def describe_adapters(model: peft.PeftModel) -> dict[str, Any]:
    """Returns what PEFT built, under the names of titan's record."""
    config = model.active_peft_config
    targets = list(dict.fromkeys(re.sub(r".*layers\.\d+\.", "", name) for name in model.targeted_module_names))
    return {
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "lora": {"rank": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout, "targets": targets},
    }


def main() -> None:
    job = read_job()
    if (ranks := os.environ["WORLD_SIZE"]) != "1":
        raise SystemExit(f"TRL's worker runs one rank, not {ranks}")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # with these, it would wrap even one rank in DDP
        del os.environ[name]
    trainer = build_trainer(job)
    trainer.add_callback(TokenCounter(trainer, Path(job.folder, "metrics.jsonl")))
    args, model = trainer.args, trainer.model
    name = f"TRL {trl.__version__}" + (f" with PEFT {peft.__version__}" if job.lora else "")
    say_built(
        job,
        f"{name} on transformers {transformers.__version__}",
        sum(p.numel() for p in model.parameters()),
        recomputation="full" if args.gradient_checkpointing else "none",
        loss_chunks=math.ceil(job.shape.vocab_size / _CHUNKED_LOGPROB_CHUNK_SIZE) if job.loss == "chunked" else 0,
        reshard_after_forward="never",
        compiled=COMPILED[job.compile],
        batching={
            "packing": args.packing,
            "batch_size": args.per_device_train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
        },
        **(describe_adapters(model) if job.lora else {}),
    )
    trainer.train()


if __name__ == "__main__":
    main()
