"""One rank of torchtitan 0.3.0's own Trainer on a CPU, with compiled layers and loss."""

from typing import Any

import torch
import torchtitan_cpu as cpu
from harness import measure, random_batches, read_job


def build_trainer(job: Any) -> Any:
    cpu.load("0.3.0", job)
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.distributed.activation_checkpoint import FullAC
    from torchtitan.models import llama3
    from torchtitan.models.common import ComplexRoPE, ScaledDotProductAttention
    from torchtitan.trainer import Trainer

    shape, layout = job.shape, job.layout
    # Its Llama offers only flex and varlen attention, which have no backward pass on a CPU.
    llama3.get_attention_config = lambda _backend: ScaledDotProductAttention.Config()
    spec = llama3.model_registry("debugmodel")
    rope = ComplexRoPE.Config(dim=shape.dim // shape.n_heads, max_seq_len=layout.seq_len, theta=500000, scaling="llama")
    cpu.resize(spec.model, llama3, shape, rope)

    config = Trainer.Config(model_spec=spec, loss=cpu.loss_config(job), optimizer=default_adamw(lr=job.lr))
    config.dump_folder = config.hf_assets_path = job.folder
    config.tokenizer = config.dataloader = cpu.UNUSED
    for key in ("local_batch_size", "global_batch_size", "seq_len"):
        setattr(config.training, key, getattr(layout, key))
    config.training.steps, config.training.mixed_precision_param = job.steps, job.dtype
    config.training.disable_cuda_graphs, config.debug.enable_structured_logging = True, False
    config.parallelism.tensor_parallel_degree, config.parallelism.fsdp_reshard_after_forward = layout.tp, "never"
    config.parallelism.spmd_backend = "partial_dtensor"  # its default needs a later FSDP than torch 2.13's
    config.activation_checkpoint, config.compile.enable = FullAC.Config() if job.recompute else None, True
    config.metrics.log_freq = job.steps + 1  # only the first step logs
    config.comm.init_timeout_seconds = job.timeout_s  # a duel may pause it within a collective
    return config.build()


def main() -> None:
    job = read_job()
    trainer = build_trainer(job)
    positions = torch.arange(job.layout.seq_len).repeat(job.layout.local_batch_size, 1)
    batches = trainer.batch_generator(
        ({"input": tokens, "positions": positions}, labels) for tokens, labels in random_batches(job)
    )

    def step() -> None:
        trainer.step += 1
        trainer.gc_handler.run(trainer.step)
        trainer.train_step(batches)

    config = trainer.config
    measure(
        job,
        step,
        "torchtitan 0.3.0",
        sum(p.numel() for p in trainer.model_parts[0].parameters()),
        recomputation="full" if config.activation_checkpoint else "none",
        loss_chunks=cpu.loss_chunks(config),
        reshard_after_forward=config.parallelism.fsdp_reshard_after_forward,
        compiled=config.compile.components,
    )


if __name__ == "__main__":
    main()
