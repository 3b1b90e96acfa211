"""Describes what a trainer really runs: as the record's `applied`, and as the lines printed before the first step."""

from dataclasses import asdict

from titan.data.corpus import phase_facts
from titan.optim.no_decay import is_spared, name_kinds
from titan.runtime.dtypes import dtype_name
from titan.spec.lora import Lora
from titan.spec.pipeline import schedule_name
from titan.spec.record import RunRecord
from titan.spec.record_fields import Applied
from titan.spec.shapes import has_experts
from titan.spec.stand_in import NOTICE
from titan.train.trainer import Trainer, trained_names


def applied_settings(trainer: Trainer) -> Applied:
    """Every rank must call it."""
    config, model, corpus, workload = trainer.config, trainer.model, trainer.corpus, trainer.workload
    # Ranks at the same position in the pipeline have the same layers, so each position counts once.
    float8_layers = dict(trainer.world.gather((model.mesh.pp_rank, model.float8_layers)))
    applied: Applied = {
        "trainer": "titan",
        "device": trainer.world.device.type,
        "dtype": dtype_name(trainer.dtype),
        "weights_dtype": _weights_dtype(trainer),
        "attention_backend": workload.attention_backend,
        "matmul_backend": workload.matmul_backend,
        "compiled": model.compiled,
        "float8_layers": sum(float8_layers.values()),
        "shape": asdict(workload.shape),
        "layout": asdict(trainer.layout),
        "pipeline": None,
        "first_step": trainer.step + 1,
        "data": corpus.description,
        "data_fingerprint": corpus.fingerprint,
        "tokenizer_fingerprint": corpus.tokenizer.fingerprint if corpus.tokenizer else None,
    }
    if trainer.validation_corpus:
        applied["validation_fingerprint"] = trainer.validation_corpus.fingerprint
    if patterns := config.optimizer.no_decay:
        applied["no_decay"] = name_kinds([name for name in trained_names(model) if is_spared(name, patterns)])
    if corpus.phases:
        applied["phases"] = phase_facts(corpus)
    if workload.lora:
        applied["lora"] = workload.lora.as_json()
    if workload.code:
        applied["model_code"] = workload.code
    if has_experts(workload.shape):
        applied["routing"] = "forced_balance" if config.debug.moe_force_load_balance else "learned"
    if trainer.layout.pp > 1:
        layers = [len(stage.layers) for stage in workload.stages]
        applied["pipeline"] = {"schedule": schedule_name(config.parallelism), "layers": layers}
    return applied


def _weights_dtype(trainer: Trainer) -> str:
    """Returns the type of the trained weights. Under LoRA, a pipeline stage may have none."""
    trained = trainer.model.trained
    return dtype_name(trained[0].weight.dtype) if trained else trainer.config.training.dtype


def opening_lines(trainer: Trainer, record: RunRecord) -> list[str]:
    layout, training = trainer.layout, trainer.config.training
    lines = [_model_line(trainer, record.applied)]
    if lora := trainer.workload.lora:
        lines.append(_lora_line(trainer, lora))
    if record.applied.get("routing") == "forced_balance":
        lines.append("routing: load balance is forced, as for a benchmark; the router's choices are ignored")
    accumulation = f", accumulated over {layout.accumulation} batches" if layout.accumulation > 1 else ""
    lines.append(
        f"layout: {layout.describe()} on {record.environment['device_name']}; "
        f"{layout.global_batch_size} x {layout.seq_len} tokens per step{accumulation}"
    )
    if layout.local_batch_size < training.local_batch_size:
        lines.append(f"the local batch shrinks to {layout.local_batch_size}, to fit the ranks and the global batch")
    lines.append(f"data: {trainer.corpus.description}")
    lines += [f"data from step {step:,}: {phase.description}" for step, phase in trainer.corpus.phases]
    if training.epochs:
        lines.append(f"length: {training.steps:,} steps for training.epochs={training.epochs:g}")
    if spared := record.applied.get("no_decay"):
        lines.append(f"no weight decay for {', '.join(spared)}")
    if (target_loss := trainer.config.validation.active_target) is not None:
        interval = trainer.config.validation.interval(layout.global_batch_size)
        lines.append(f"target: a validation loss of {target_loss:g}, checked every {interval:,} steps")
    if trainer.world.simulated:
        lines.append("simulated: one rank, with no communication; its loss means nothing")
    if record.stand_in:
        lines.append(NOTICE)
    return lines


def _model_line(trainer: Trainer, applied: Applied) -> str:
    checkpoint, name = trainer.config.checkpoint, trainer.workload.name
    if source := checkpoint.initial_load_path:
        name = source if checkpoint.initial_load_weights else f"the shape of {source}"
    active = f" ({trainer.counts.active_parameters:,} active)" if "routing" in applied else ""
    details = [applied["dtype"] + (" with no float32 weights" if applied["weights_dtype"] != "float32" else "")]
    if applied["attention_backend"]:
        details.append(f"{applied['attention_backend']} attention")
    details.append(f"compiled {' and '.join(trainer.model.compiled)}" if trainer.model.compiled else "not compiled")
    if applied["float8_layers"]:
        details.append(f"{applied['float8_layers']} float8 layers")
    return f"model: {name}, {trainer.counts.parameters:,} parameters{active}; {', '.join(details)}"


def _lora_line(trainer: Trainer, lora: Lora) -> str:
    counts, shape = trainer.counts, trainer.workload.shape
    line = (
        f"LoRA: {counts.parameters - counts.frozen_parameters:,} trained parameters; rank {lora.rank}, alpha "
        f"{lora.alpha:g}, dropout {lora.dropout:g}; on {', '.join(lora.short_targets)}"
    )
    if has_experts(shape) and not any(one.matrix.experts for one in lora.adapters(shape)):
        return f"{line}; the routed experts have no adapters, unless lora.targets names them"
    return line
