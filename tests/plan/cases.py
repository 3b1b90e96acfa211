"""Jobs whose memory is tracked, here and in scripts/check_planner.py."""

import torch

from titan.plan.job import describe_job
from titan.plan.memory import rank_memory
from titan.runtime.world import join_world
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.train.build import build_trainer
from titan.verify.dry_run import step_on_fake_tensors, track_step
from titan.verify.tracker import TensorTracker

KEYS = {
    "dim": "model.dim",
    "layers": "model.n_layers",
    "heads": "model.n_heads",
    "kv": "model.n_kv_heads",
    "ffn": "model.ffn_dim",
    "vocabulary": "model.vocab_size",
    "tied": "model.tie_embeddings",
    "name": "model.name",
    "flavor": "model.flavor",
    "head": "model.head_dim",
    "window": "model.sliding_window",
    "experts": "model.n_experts",
    "active": "model.n_active_experts",
    "q_rank": "model.q_lora_rank",
    "backend": "training.attention_backend",
    "balanced": "debug.moe_force_load_balance",
    "ep": "parallelism.expert_parallel_degree",
    "seq": "training.seq_len",
    "local": "training.local_batch_size",
    "batch": "training.global_batch_size",
    "accumulation": "training.default_accumulation",
    "chunks": "training.loss_chunks",
    "dtype": "training.mixed_precision_param",
    "weights": "training.dtype",
    "reduce": "training.mixed_precision_reduce",
    "tp": "parallelism.tensor_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
    "replicas": "parallelism.data_parallel_replicate_degree",
    "schedule": "parallelism.pipeline_parallel_schedule",
    "reshard": "parallelism.fsdp_reshard_after_forward",
    "whole_vocabulary": "parallelism.disable_loss_parallel",
    "mode": "activation_checkpoint.mode",
    "option": "activation_checkpoint.selective_ac_option",
    "skip": "activation_checkpoint.skip_last_layers",
    "sums": "parallelism.fsdp_keep_gradients",
    "optimizer": "optimizer.name",
    "implementation": "optimizer.implementation",
    "moments": "optimizer.state_dtype",
    "compile": "compile.enable",
    "rank": "lora.rank",
    "targets": "lora.targets",
    "dropout": "lora.dropout",
}


def settings(**short):
    return {KEYS[key]: value for key, value in short.items()} | (
        {KEYS["mode"]: "selective"} if "option" in short else {}
    )


def small_settings(case):
    base = settings(dim=64, layers=3, heads=4, kv=2, ffn=192, vocabulary=512, seq=64, local=2, chunks=2, mode="none")
    return {"job.device": "cpu", "training.dataset": "synthetic"} | base | case


def moe(**short):
    usual = {"name": "qwen3", "flavor": "debugmodel_moe", "head": 32, "ffn": 48, "layers": 2, "balanced": True}
    return settings(**usual | short)


def gpt_oss(**short):
    return settings(**{"name": "gpt_oss", "head": 32, "ffn": 48, "layers": 2, "window": 32, "balanced": True} | short)


def deepseek(**short):
    """Its first layer is dense."""
    usual = {"name": "deepseek_v3", "kv": 4, "ffn": 48, "layers": 3, "balanced": True}
    return settings(**usual | short) | {"model.dense_ffn_dim": 192}


WITH_EXPERTS = ("all-linear", "experts.gate_up_proj", "experts.down_proj")
SMALL = {
    1: {
        "plain loss": settings(chunks=0, vocabulary=2000),
        "long": settings(seq=512, local=1),
        "accumulating, full recomputation": settings(batch=6, mode="full", seq=128),
        "bfloat16, accumulating": settings(dtype="bfloat16", batch=4, seq=32),
        "tied, pointwise recomputation": settings(tied=True, option="pointwise", vocabulary=1500),
        "foreach, few tokens": settings(implementation="foreach", seq=8),
        "Muon": settings(optimizer="Muon", seq=16),
        "bfloat16 moments": settings(moments="bfloat16", seq=8, vocabulary=2000),
        "bfloat16 weights, accumulating": settings(weights="bfloat16", batch=4, seq=32),
        "bfloat16 weights, float32 moments": settings(weights="bfloat16", moments="float32", seq=8, vocabulary=2000),
        "Qwen2": settings(name="qwen2"),
        "Qwen3, wide heads": settings(name="qwen3", head=48),
        "window": settings(name="mistral", window=64, seq=256),
        "window, full recomputation": settings(name="mistral", window=128, seq=300, local=1, mode="full"),
        "experts, learned routing": moe(balanced=False),
        "experts, bfloat16, per-op, accumulating": moe(dtype="bfloat16", option="op", batch=4, active=4),
        "experts, Muon": moe(optimizer="Muon", seq=8),
        "GPT-OSS": gpt_oss(),
        "DeepSeek-V3, bfloat16, per-op": deepseek(dtype="bfloat16", option="op", batch=4),
        "LoRA, bfloat16, accumulating": settings(rank=8, dtype="bfloat16", batch=4, seq=32),
        "LoRA on queries and values, plain loss": settings(rank=8, targets=("q_proj", "v_proj"), chunks=0, seq=256),
        "LoRA, dropout": settings(rank=8, dropout=0.1, seq=128),
        "LoRA, DeepSeek-V3": deepseek(rank=8),
    },
    2: {
        "FSDP2": settings(),
        "FSDP2, few tokens": settings(seq=8, dim=128, vocabulary=3000),
        "FSDP2, kept weights, accumulating": settings(reshard="never", batch=12, layers=2),
        "FSDP2, bfloat16, per-op": settings(dtype="bfloat16", reduce="bfloat16", option="op", batch=8, seq=32),
        "FSDP2, kept weights, bfloat16 reductions": settings(reshard="never", reduce="bfloat16", batch=12, seq=16),
        "FSDP2, bfloat16 weights": settings(weights="bfloat16", seq=8, dim=128, batch=8),
        "FSDP2, bfloat16 weights, kept": settings(weights="bfloat16", seq=8, reshard="never", batch=12),
        "FSDP2, kept weights alone": settings(reshard="never", sums=False, batch=12, seq=32),
        "FSDP2, all but two layers recomputed": settings(mode="full", skip=2, layers=7),
        "FSDP2, Muon": settings(optimizer="Muon", seq=8),
        "TP, joined weights": settings(tp=2, seq=128),
        "DDP, every second layer": settings(replicas=2, option="2", layers=7),
        "TP": settings(tp=2, vocabulary=1001),
        "TP, whole vocabulary, per-op": settings(tp=2, whole_vocabulary=True, option="op", chunks=0),
        "CP, repeated KV heads": settings(cp=2, kv=1, seq=256, local=1),
        "PP, 1F1B": settings(pp=2, local=4, layers=4),
        "PP, GPipe, tied": settings(pp=2, local=3, schedule="GPipe", tied=True),
        "PP, interleaved": settings(pp=2, local=4, layers=4, schedule="Interleaved1F1B"),
        "experts, FSDP2, few tokens": moe(seq=8, ffn=192, layers=3),
        "EP, accumulating": moe(ep=2, batch=8, ffn=192, seq=16),
        "EP, bfloat16, full recomputation": moe(ep=2, dtype="bfloat16", mode="full", active=4),
        "EP, bfloat16, kept casts": moe(ep=2, dtype="bfloat16", reshard="never", batch=8, ffn=192, mode="full", skip=1),
        "EP x TP, pointwise": moe(ep=2, tp=2, option="pointwise"),
        "GPT-OSS, EP x TP, per-op": gpt_oss(ep=2, tp=2, option="op", seq=128),
        "DeepSeek-V3, EP x TP, direct queries": deepseek(ep=2, tp=2, q_rank=0, seq=128),
        "DeepSeek-V3, PP, full recomputation": deepseek(pp=2, layers=4, local=4, mode="full"),
        "LoRA, FSDP2, tied, accumulating": settings(rank=8, batch=8, seq=16, tied=True),
        "LoRA, TP, full recomputation": settings(rank=8, tp=2, seq=128, mode="full"),
        "LoRA, PP": settings(rank=8, pp=2, local=4, layers=4),
        "LoRA, frozen experts, FSDP2": moe(rank=8, seq=8, ffn=192),
        "LoRA on the experts, EP, bfloat16": moe(rank=8, targets=WITH_EXPERTS, ep=2, dtype="bfloat16", active=4),
    },
    4: {
        "HSDP, accumulating": settings(replicas=2, batch=16, layers=2),
        "FSDP2 x TP, full recomputation": settings(tp=2, mode="full", seq=256),
        "TP x CP, pointwise": settings(tp=2, cp=2, option="pointwise", seq=128, layers=2),
        "PP x FSDP2, two rounds": settings(pp=2, batch=8, layers=2),
        "PP x FSDP2, GPipe, three rounds": settings(pp=2, batch=12, layers=2, schedule="GPipe"),
        "PP x TP, interleaved, recomputed": settings(
            pp=2, tp=2, local=6, layers=4, schedule="Interleaved1F1B", mode="full"
        ),
        "EP x FSDP2, per-op": moe(ep=2, option="op", name="mixtral", flavor="debugmodel", ffn=192),
        "PP x EP": moe(pp=2, ep=2, ffn=192),
    },
}
LARGE = {
    "8B preset": ("llama_8b", 8, {}),
    "8B, eager, plain loss, per-op": ("llama_8b", 64, settings(compile=False, chunks=0, option="op")),
    "70B preset": ("llama_70b", 64, {}),
    "70B, FSDP2 x TP 8, full": ("llama_70b", 64, settings(tp=8, local=8, batch=64, mode="full", chunks=8)),
    "Qwen3 8B preset": ("qwen3_8b", 8, {}),
    "Qwen2.5 7B, per-op": ("qwen3_8b", 8, settings(name="qwen2", flavor="7B", option="op")),
    "Mistral 7B, window": ("qwen3_8b", 8, settings(name="mistral", flavor="7B-v0.1")),
    "Qwen3-30B-A3B preset": ("qwen3_30b_a3b", 8, settings(balanced=True)),
    "Qwen3-30B-A3B, bfloat16 weights, no recomputation": (
        "qwen3_30b_a3b",
        8,
        settings(balanced=True, weights="bfloat16", local=1, mode="none"),
    ),
    "Qwen3-30B-A3B, bfloat16 weights, no EP": ("qwen3_30b_a3b", 8, settings(weights="bfloat16", local=16, ep=1)),
    "Qwen3-30B-A3B, eager, TP 2, per-op": ("qwen3_30b_a3b", 32, settings(compile=False, tp=2, local=2, option="op")),
    "Mixtral 8x7B preset": ("mixtral_8x7b", 16, {}),
}


def tracked_peaks(world, cases):
    peaks = []
    for case in cases:
        trainer = build_trainer(load_config(None, case), world)
        peaks.append(track_step(trainer, TensorTracker()))
    return peaks


def job_of(preset, ranks, case):
    config = load_config(preset, case)
    return describe_job(config, flavor_shape(config.model), ranks, gpu=config.job.device != "cpu")


def predicted_peak(preset, ranks, case):
    job = job_of(preset, ranks, case)
    return max(rank_memory(job, rank).tensors for rank in range(job.layout.pp))


def fake_peak(preset, ranks, case, rank=0):
    job = job_of(preset, ranks, case)
    world = join_world("cpu", 60, ranks, rank)
    try:
        return step_on_fake_tensors(job.config, world, job.shape)[1]
    finally:
        world.close()
        torch._dynamo.reset()
