"""One process of TRL's SFTTrainer. As titan does, it writes the real tokens so far to metrics.jsonl after each step."""

import json
import math
import os
from pathlib import Path
from typing import Any

import transformers
import trl
from harness import read_job, say_built, say_step
from torch import Tensor
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE
from trl_trainer import build_trainer, conversations_in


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


def main() -> None:
    job = read_job()
    if (ranks := os.environ["WORLD_SIZE"]) != "1":
        raise SystemExit(f"TRL's worker runs one rank, not {ranks}")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # with these, it would wrap even one rank in DDP
        del os.environ[name]
    trainer = build_trainer(job)
    trainer.add_callback(TokenCounter(trainer, Path(job.folder, "metrics.jsonl")))
    args = trainer.args
    say_built(
        job,
        f"TRL {trl.__version__} on transformers {transformers.__version__}",
        sum(p.numel() for p in trainer.model.parameters()),
        recomputation="full" if args.gradient_checkpointing else "none",
        loss_chunks=0 if job.plain_loss else math.ceil(job.shape.vocab_size / _CHUNKED_LOGPROB_CHUNK_SIZE),
        reshard_after_forward="never",
        compiled=["model", "loss"] if args.torch_compile else [],
        batching={
            "packing": args.packing,
            "batch_size": args.per_device_train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
        },
    )
    trainer.train()


if __name__ == "__main__":
    main()
