"""The layouts that must give one plain process's answer, by the number of ranks that they take."""

import pickle
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from filelock import FileLock

from tests.ranks import on_device_of
from tests.tiny import tiny_config
from titan.runtime.build_cache import build_once, fingerprint_of
from titan.train.build import build_trainer
from titan.verify.trace import trace_plainly, trace_trainer

# Real text, so that gradients are far from uniform; and a limit that they exceed, so that clipping acts.
BASE = {"training.dataset": "builtin", "training.global_batch_size": 24, "training.max_norm": 0.1}
PARTS = {
    "plain": {},
    "fsdp": {},
    "ddp": {"parallelism.data_parallel_replicate_degree": 2},
    "tp": {"parallelism.tensor_parallel_degree": 2},
    "tp4": {"parallelism.tensor_parallel_degree": 4, "model.n_heads": 8, "model.n_kv_heads": 4},
    "cp": {"parallelism.context_parallel_degree": 2},
    "cp4": {"parallelism.context_parallel_degree": 4},
    "pp": {"parallelism.pipeline_parallel_degree": 2, "model.n_layers": 4},
    "pp4": {"parallelism.pipeline_parallel_degree": 4, "model.n_layers": 4},
    **{
        name: {"parallelism.pipeline_parallel_schedule": schedule}
        for name, schedule in (
            ("gpipe", "GPipe"),
            ("interleaved", "Interleaved1F1B"),
            ("zerobubble", "InterleavedZeroBubble"),
        )
    },
    "accumulation": {},
    "never": {"parallelism.fsdp_reshard_after_forward": "never"},
    "reduced": {"parallelism.fsdp_keep_gradients": False},
    "always": {"parallelism.fsdp_reshard_after_forward": "always"},
    "full": {"activation_checkpoint.mode": "full"},
    "layer": {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "2"},
    "op": {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"},
    "skip": {"activation_checkpoint.skip_last_layers": 1},
    "pointwise": {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "pointwise"},
    "budget": {"activation_checkpoint.mode": "memory_budget", "activation_checkpoint.memory_budget": 0.3},
    "chunked": {"training.loss_chunks": 3},
    # With so few tokens at once that their logits wait for the backward pass.
    "fewtokens": {"training.loss_chunks": 3, "training.seq_len": 4},
    "tied": {"model.tie_embeddings": True},
    "uneven": {"model.vocab_size": 257, "model.ffn_dim": 125},
    "wholehead": {"parallelism.disable_loss_parallel": True},
    "documents": {"model.document_masking": True},
    "muon": {"optimizer.name": "Muon"},
    "levers": {"parallelism.fsdp_separate_reduce_scatter_group": True, "parallelism.fsdp_reduce_scatter_buffers": 2},
    "wide": {"model.ffn_dim": 512},  # too wide for the gate's weights to be joined
    "bfloat16": {"training.mixed_precision_param": "bfloat16"},
    "narrow": {"training.mixed_precision_reduce": "bfloat16"},
    "float8": {"model.converters": "float8", "quantize.linear.float8.emulate": True},
    "float8gather": {
        "model.converters": "float8",
        "quantize.linear.float8.emulate": True,
        "quantize.linear.float8.enable_fsdp_float8_all_gather": True,
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": True,
    },
    "blas": {"training.matmul_backend": "blas"},
    "foreach": {"optimizer.implementation": "foreach"},
    "inductor": {"compile.enable": True},
    "traced": {"compile.enable": True, "compile.backend": "aot_eager"},
    # With an auxiliary loss so strong that it is most of the router's gradient.
    "moe": {"model.n_experts": 4, "model.n_active_experts": 2, "model.moe_aux_loss_weight": 1.0, "model.ffn_dim": 32},
    "ep": {"parallelism.expert_parallel_degree": 2},
    "ep4": {"parallelism.expert_parallel_degree": 4},
    "many": {"model.n_experts": 12, "model.n_active_experts": 3},  # a rank's experts fill chunks of several
    "forced": {"debug.moe_force_load_balance": True, "model.n_experts": 6},
    "qwen2": {"model.name": "qwen2"},
    "qwen3": {"model.name": "qwen3", "model.head_dim": 24},
    "window": {"model.sliding_window": 11},
    "gptoss": {
        "model.name": "gpt_oss",
        "model.head_dim": 8,
        "model.sliding_window": 11,
        "model.n_experts": 4,
        "model.ffn_dim": 32,
        "model.moe_aux_loss_weight": 1.0,
    },
    "deepseek": {
        "model.name": "deepseek_v3",
        "model.n_kv_heads": 4,
        "model.head_dim": 24,
        "model.rope_head_dim": 8,
        "model.v_head_dim": 16,
        "model.q_lora_rank": 48,
        "model.kv_lora_rank": 24,
        "model.n_experts": 8,
        "model.n_active_experts": 3,
        "model.ffn_dim": 32,
        "model.dense_ffn_dim": 96,
        "model.moe_aux_loss_weight": 1.0,
        "model.moe_bias_update_rate": 0.01,
    },
    "lora": {"lora.rank": 3, "lora.alpha": 5, "model.moe_bias_update_rate": None},
    "dropout": {"lora.dropout": 0.2},
    "routed": {"lora.targets": "all-linear,experts.gate_up_proj,experts.down_proj"},
    # With these two, a pipeline's first or last stage has no adapter.
    "onlyshared": {"lora.targets": "shared_experts.down_proj", "model.n_layers": 4, "model.n_dense_layers": 2},
    "onlydense": {"lora.targets": "mlp.up_proj"},
    "lite": {
        "model.q_lora_rank": 0,
        "model.n_expert_groups": 1,
        "model.n_active_groups": 1,
        "model.n_shared_experts": 2,
    },
}
CASES = {
    1: ["plain", "accumulation", "full", "layer", "op", "pointwise", "chunked+foreach+blas", "tied+chunked", "budget+inductor",
        "moe+accumulation+full+skip"],
    2: [
        "ddp", "ddp+accumulation", "fsdp", "fsdp+accumulation", "fsdp+accumulation+never",
        "fsdp+accumulation+never+reduced+fewtokens", "tp+tied+fewtokens", "pp+zerobubble+fewtokens", "fsdp+always+tied",
        "tp", "tp+chunked+uneven", "tp+tied+chunked", "tp+op", "tp+op+blas", "tp+wholehead", "tp+wholehead+tied+chunked", "tp+traced+pointwise",
        "cp", "cp+documents", "pp", "pp+gpipe", "pp+interleaved", "pp+zerobubble", "pp+accumulation+chunked",
        "pp+tied+documents", "pp+traced+op", "cp+traced+op",
        "pp+zerobubble+tied+chunked+accumulation", "tp+wide", "fsdp+always+chunked+accumulation", "fsdp+levers+accumulation",
        "tp+qwen2", "cp+window+documents", "moe+fsdp+accumulation", "moe+ddp", "moe+ep", "moe+ep+accumulation+op+qwen3+documents",
        "moe+tp+qwen3", "moe+tp+ep+full", "moe+cp+ep+window", "moe+pp+gpipe+accumulation+tied+chunked", "moe+pp+zerobubble",
        "moe+ep+many+inductor+full+skip+qwen3", "moe+ep+many+pointwise",
        "gptoss+tp+ep+traced+op+documents", "deepseek+lite+cp+ep+muon+full+documents",
    ],
    3: ["fsdp", "fsdp+uneven+tied+accumulation", "fsdp+muon+uneven", "moe+fsdp+muon"],
    4: [
        "ddp+fsdp", "ddp+fsdp+accumulation", "fsdp+tp", "fsdp+tp+uneven+tied+chunked+accumulation", "ddp+tp", "tp4+uneven",
        "fsdp+tp+muon+uneven", "cp4", "fsdp+cp", "ddp+cp", "tp+cp", "pp4+tied", "fsdp+pp", "ddp+pp+accumulation",
        "fsdp+pp+interleaved+accumulation+tied", "fsdp+pp+zerobubble", "tp+pp", "cp+pp",
        "fsdp+tp+inductor+op+chunked", "ddp+fsdp+muon", "tp+pp+muon", "tp+pp+zerobubble", "fsdp+pp+accumulation",
        "fsdp+pp+interleaved+always+accumulation",
        "moe+fsdp+ep+accumulation", "moe+fsdp+pp+ep+zerobubble+many", "moe+fsdp+tp+ep4+muon", "moe+ddp+fsdp+ep", "moe+ddp+tp", "moe+tp+cp+ep+forced",
        "moe+fsdp+pp+ep+interleaved+accumulation", "moe+fsdp+tp+ep+traced+pointwise", "moe+ddp+tp+ep+accumulation",
    ],
    8: ["fsdp+tp+pp+interleaved+tied", "fsdp+tp+cp+chunked", "fsdp+cp+pp+full", "tp+cp+pp+accumulation", "ddp+fsdp+tp",
        "moe+fsdp+tp+pp+ep+layer"],
}  # fmt: skip
# Cases that differ only in these settings have the same plain run.
ONLY_OF_LAYOUTS = {
    "parallelism": True,
    "activation_checkpoint": True,
    "compile": True,
    "training": {"local_batch_size", "loss_chunks"},
}


def case_config(case, world_size, *overrides):
    """Without "accumulation" in the case, a rank takes its whole share of the batch at once."""
    parts = [BASE, *(PARTS[part] for part in case.split("+"))]
    degrees = tiny_config(*parts).parallelism
    dp = (
        world_size
        // degrees.tensor_parallel_degree
        // degrees.context_parallel_degree
        // degrees.pipeline_parallel_degree
    )
    share = BASE["training.global_batch_size"] // dp
    local = share // 2 if "accumulation" in case else share
    microbatches = next(n for n in (4, 2, 3) if local % n == 0) if degrees.pipeline_parallel_degree > 1 else local
    sizes = {"training.local_batch_size": local, "parallelism.pipeline_parallel_microbatch_size": local // microbatches}
    return tiny_config(*overrides, *parts, sizes)


def trace_cases(world, cases):
    """{case: (the layout's trace, one plain float32 process's)}. The ranks share out the plain runs."""
    return trace_sharing_work(world, cases, None)


def trace_sharing_work(world, cases, folder):
    """As `trace_cases`, but with a `folder`, no plain run and no compilation is done twice."""
    traces, own = {}, {}
    for number, case in enumerate(cases):
        torch._dynamo.reset()
        takes_turns = folder and "inductor" in case and world.device.type == "cpu"
        try:
            with _compiling_in_turn(folder) if takes_turns else nullcontext():
                trainer = build_trainer(case_config(case, world.size, on_device_of(world)), world)
                trace = trace_trainer(trainer)
        except Exception as error:
            error.add_note(f"in the case {case}")
            raise
        if number % world.size == world.rank:
            own[case] = trace, trainer
    for case, (trace, trainer) in own.items():
        traces[case] = trace, _plain_trace(trainer, trace.choices, folder)
    return traces


def _compiling_in_turn(folder):
    """A rank that waits finds its peer's graph in inductor's cache. At the same time, each would generate the code."""
    from torch._inductor import compile_fx

    compile_graph = compile_fx._compile_fx_inner

    def in_turn(*args, **kwargs):
        with FileLock(folder / "compiling.lock"):
            return compile_graph(*args, **kwargs)

    return mock.patch.object(compile_fx, "_compile_fx_inner", in_turn)


def _plain_trace(trainer, choices, folder):
    config, shape, device = trainer.config, trainer.workload.shape, trainer.world.device
    batch = trainer.layout.global_batch_size
    run = partial(trace_plainly, config, shape, trainer.corpus, batch, device, torch.float32, choices=choices)
    if folder is None or choices:  # a plain run follows its own layout's choice of experts
        return run()
    key = fingerprint_of(config.model_dump(mode="json", exclude=ONLY_OF_LAYOUTS), repr(shape), batch, device.type)
    kept = build_once(folder / key, lambda into: (into / "trace").write_bytes(pickle.dumps(run())))
    return pickle.loads((kept / "trace").read_bytes())


def assert_same_training(trace, plain, max_norm=BASE["training.max_norm"]):
    """Returns the largest errors of the loss and of a gradient."""
    assert trace.weights.keys() == plain.weights.keys()
    for name, weight in plain.weights.items():
        assert torch.equal(trace.weights[name], weight), f"initial {name}"
    torch.testing.assert_close(trace.biases, plain.biases, rtol=0, atol=0)
    worst = 0.0
    for kind in ("gradients", "clipped"):
        for name, expected in getattr(plain, kind).items():
            error = float((getattr(trace, kind)[name] - expected).norm() / expected.norm())
            assert error < 1e-4, f"{kind} of {name}: {error:.2e}"
            worst = max(worst, error)
    assert plain.grad_norms[0] > 2 * max_norm, "clipping did not act"
    assert len(trace.losses) == 5
    torch.testing.assert_close(trace.grad_norms, plain.grad_norms, rtol=1e-4, atol=0)
    torch.testing.assert_close(trace.losses, plain.losses, rtol=0, atol=1e-5)
    return max(abs(a - b) for a, b in zip(trace.losses, plain.losses, strict=True)), worst
