"""One rank of torchtitan 0.2.2's own Trainer, unpatched on a GPU. It is the last release that runs on torch 2.11."""

from dataclasses import replace

from harness import measure, random_batches, read_job


def main() -> None:
    job = read_job()
    if job.device == "cpu":  # a rehearsal of the GPU suite
        import torchtitan_cpu

        torchtitan_cpu.load("0.2.2", job, trainer_module="train")
    import torchtitan
    from torchtitan.config import JobConfig
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    shape, layout = job.shape, job.layout
    # The peer derives the feed-forward width and rounds it up to `multiple_of`; a tiny multiplier makes it just that.
    same = {key: getattr(shape, key) for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")}
    flavor = llama3.TransformerModelArgs(**same, multiple_of=shape.ffn_dim, ffn_dim_multiplier=0.01)
    spec = replace(
        llama3.get_train_spec(), model_args={"job": flavor}, build_dataloader_fn=None, build_tokenizer_fn=None
    )
    register_train_spec("job", spec)

    config = JobConfig()
    config.job.dump_folder, config.model.name, config.model.flavor = job.folder, "job", "job"
    config.model.hf_assets_path = job.folder
    for key in ("local_batch_size", "global_batch_size", "seq_len"):
        setattr(config.training, key, getattr(layout, key))
    config.training.steps, config.training.mixed_precision_param, config.optimizer.lr = job.steps, job.dtype, job.lr
    config.parallelism.tensor_parallel_degree, config.parallelism.fsdp_reshard_after_forward = layout.tp, "never"
    config.activation_checkpoint.mode, config.compile.enable = "full" if job.recompute else "none", True
    trainer = Trainer(config)

    model = trainer.model_parts[0]
    if shape.tie_embeddings:  # its Llama has no such option; the weight left over gets no gradient, so no update
        model.tok_embeddings.weight.data = model.tok_embeddings.weight.new_empty(0)
        model.tok_embeddings.weight = model.output.weight
    batches = trainer.batch_generator(({"input": tokens}, labels) for tokens, labels in random_batches(job))

    def step() -> None:
        trainer.step += 1
        trainer.gc_handler.run(trainer.step)
        trainer.train_step(batches)

    trainer.metrics_processor.should_log = lambda _step: False  # logging would reset the peak memory
    measure(
        job,
        step,
        f"torchtitan {torchtitan.__version__}",
        sum(p.numel() for p in model.parameters()),
        recomputation=config.activation_checkpoint.mode,
        loss_chunks=0,
        reshard_after_forward=config.parallelism.fsdp_reshard_after_forward,
        compiled=config.compile.components,
    )


if __name__ == "__main__":
    main()
