#!/usr/bin/env bash
# Checks and measures titan on GPUs of 80 GB, with no network, and leaves the run records in FOLDER.
#   scripts/gpu_check.sh FOLDER [PART] [--rehearse]
#     core     (default) one GPU: the GPU tests, the 1B preset, and the 8B preset as one of 8 simulated ranks
#     versus   one GPU: the 1B preset beside torchtitan 0.2.2 and transformers, which the environment must hold
#     float8   one GPU: the 3B model in float8 and in bfloat16
#     qualify  all GPUs of the node: `titan qualify` with its defaults, and FOLDER as its storage
#     multi    2 to 8 GPUs: the layouts against one process, async TP, float8, a save and a resume, and on 8 the 8B job
#     experts  one GPU: MoE, a sliding window, and Qwen3-30B-A3B as one of 8 simulated ranks; with more GPUs also
#              expert parallelism, and on 8 NVIDIA's published case
#     families one GPU: GPT-OSS and DeepSeek-V3 on each attention kernel, and their presets as one of 8 simulated
#              ranks; with more GPUs also expert parallelism, TP and CP, and on 8 NVIDIA's published GPT-OSS case
#     converge one GPU: `titan converge` in three precisions; with more GPUs also under FSDP2 and TP
#     chat     one GPU: the 1B preset on synthetic conversations
#     lora     one GPU: LoRA against one process, and the preset lora_8b; with more GPUs also FSDP2, TP and expert
#              parallelism, and on 8 the preset lora_70b
#   --rehearse runs the same lines on the CPU with narrowed shapes, and lists what that leaves unchecked.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

usage="scripts/gpu_check.sh FOLDER [core|versus|float8|qualify|multi|experts|families|converge|chat|lora] [--rehearse]"
rehearse=false words=()
for word in "$@"; do
    case $word in
    --rehearse) rehearse=true ;;
    -*) refuse "unknown option $word; use $usage" ;;
    *) words+=("$word") ;;
    esac
done
[[ ${#words[@]} == [12] ]] || refuse "give a folder for the records, and at most one part: $usage"
folder=${words[0]} part=${words[1]:-core}
[[ $part =~ ^(core|versus|float8|qualify|multi|experts|families|converge|chat|lora)$ ]] ||
    refuse "unknown part $part; use core, versus, float8, qualify, multi, experts, families, converge, chat or lora"
use_environment dev

# The settings that differ in a rehearsal. `on_device` comes last among a job's overrides, so that it wins.
if $rehearse; then
    export CUDA_VISIBLE_DEVICES=""
    gpus=8 ranks=2 repeats=1 steps=4 test_workers=2
    on_device=(--job.device cpu --model.dim 64 --model.n_layers 2 --model.n_heads 4 --model.n_kv_heads 2
        --model.ffn_dim 128 --model.vocab_size 512 --training.seq_len 32 --quantize.linear.float8.emulate true)
    bfloat16=(--training.mixed_precision_param bfloat16) backend=(--compile.backend aot_eager)
    async_tp=false save_mode=async peers=() layouts=(-k "2-fsdp or 2-cp or 2-pp+gpipe or bfloat16-tp")
    window=(--model.sliding_window 8) experts=(--model.n_experts 16)
    nvidia_batch=(--training.global_batch_size 8 --training.local_batch_size 1)
else
    gpus=$("$python" -c 'import torch; print(torch.cuda.device_count() * torch.cuda.is_available())')
    ((gpus > 0)) || refuse "torch finds no GPU; run this on a GPU node with a CUDA build of torch, or add --rehearse"
    [[ $part != multi ]] || ((gpus > 1)) || refuse "multi needs several GPUs, and torch finds one; run core here"
    ranks=$((gpus >= 8 ? 8 : gpus >= 4 ? 4 : 2)) repeats=3 steps=12 test_workers=12
    on_device=(--job.device cuda) bfloat16=() backend=()
    async_tp=true save_mode=async_with_pinned_mem peers=(--peer-python "$python") layouts=() window=() experts=() nvidia_batch=()
fi
mkdir -p "$folder"
out=$(realpath --relative-to="$titan_root" "$folder")
cd "$titan_root"

failed=() unchecked=()
check() {
    echo "== $1 (at $SECONDS s)"
    "${@:2}" || failed+=("$1")
}
not_checked() {
    unchecked+=("$1")
    echo "NOT CHECKED: $1"
}
not_on_cpu() { if $rehearse; then not_checked "$1"; fi; }
run_tests() { "$python" -m pytest -q --tb=short -m "$1" "${@:2}" $(grep -rl "mark\.$1" tests --include='test_*.py'); }
train() {
    "$python" -m titan train --job.dump_folder "$out/$1" --metrics.enable_tensorboard false --metrics.log_freq 1 \
        "${bfloat16[@]}" "${@:2}" "${on_device[@]}"
}

# Verifies a small model against one plain process, then trains a few steps at full size.
verify_and_train() {
    local job=(--training.local_batch_size 2 --training.global_batch_size -1 --training.default_accumulation 1
        "${backend[@]}" "${@:2}")
    check "$1 against one process" "$python" -m titan verify "${job[@]}" "${bfloat16[@]}" "${on_device[@]}"
    check "$1" train "$1" "${job[@]}" --training.steps "$steps"
}
verify_and_train_1b() { verify_and_train "$1" --config llama_1b --nproc "$ranks" "${@:2}"; }

# In float32, so that another rank count gives the same losses; and two layers, so that the checkpoints stay small.
save_and_resume() {
    checkpoints=$(mktemp -d "$(realpath "$out")/.checkpoints-XXXXXX")
    trap 'rm -rf "$checkpoints"' EXIT
    local count job=(--config llama_1b --training.mixed_precision_param float32 --compile.enable false
        --model.n_layers 2 --training.seq_len 1024 --training.local_batch_size 1 --training.global_batch_size "$ranks"
        --training.steps 6 --lr_scheduler.warmup_steps 6 --checkpoint.enable true --checkpoint.folder "$checkpoints"
        --checkpoint.interval 3 --checkpoint.async_mode "$save_mode")
    check save train saved "${job[@]}" --nproc "$ranks"
    for count in "$ranks" $((ranks / 2)); do
        check "resume on $count" train "resumed_on_$count" "${job[@]}" --nproc "$count" --checkpoint.load_step 3
        check "losses on $count" "$python" scripts/check_records.py resumed "$out/saved" "$out/resumed_on_$count" 3
    done
}

not_on_cpu "CUDA's kernels, and every figure of speed or memory: the shapes are small and run on the CPU"
case $part in
core)
    not_on_cpu "the tests' assertions about pinned memory, offloading, memory snapshots and waits for the GPU"
    # The tests spend their time compiling, so they gain from running side by side.
    workers=$("$python" -c "import importlib.util as u; print('-n $test_workers' if u.find_spec('xdist') else '')")
    OMP_NUM_THREADS=1 check tests run_tests gpu --thorough $workers
    check llama_1b train llama_1b --config llama_1b --training.seq_len 4096 --training.global_batch_size 64 \
        --training.steps 6 --profiling.enable_profiling --profiling.profile_freq 6
    check llama_8b train llama_8b --config llama_8b --training.seq_len 8192 --training.global_batch_size 128 \
        --training.steps 4 --nproc 8 --comm.mode fake_backend
    ;;
versus)
    not_on_cpu "bfloat16, and the peers in this environment: they run in float32, from benchmarks/peers/setup.sh"
    check versus "$python" benchmarks/versus.py gpu_1b --out "$out/versus" --repeats "$repeats" "${peers[@]}" \
        "${on_device[@]}"
    check ratios "$python" -m titan report "$out/versus" --baseline 'torchtitan*'
    ;;
float8)
    not_on_cpu "float8 matmuls, which are emulated, and inductor, for which aot_eager stands in"
    check float8 "$python" -m titan bench float8_3b --out "$out/float8" --repeats "$repeats" "${bfloat16[@]}" \
        "${backend[@]}" "${on_device[@]}"
    ;;
qualify)
    not_on_cpu "NCCL, copies between host and device, and the cards' telemetry, Xid errors and NVLink counters"
    job=(--nproc auto "${backend[@]}" "${on_device[@]}")
    if $rehearse; then job+=(--config llama_1b --training.global_batch_size 8); fi
    check qualify "$python" -m titan qualify --out "$out/qualify" --storage "$out" "${job[@]}"
    ;;
multi)
    not_on_cpu "NCCL, and most layouts: a few run on gloo here, and ./run_tests.sh runs all"
    ((gpus >= 8)) || not_checked "NCCL in the layouts of more than $gpus ranks, which run on gloo"
    check layouts run_tests multi_gpu "${layouts[@]}"

    not_on_cpu "async TP, which needs GPUs: the steps async_tp and float8_tp run plain TP"
    not_on_cpu "inductor before the 8B job, for which aot_eager stands in"
    tp=(--parallelism.tensor_parallel_degree 2)
    verify_and_train_1b async_tp "${tp[@]}" --parallelism.enable_async_tensor_parallel "$async_tp"
    check "fused collectives" "$python" scripts/check_records.py async-tp "$out/async_tp"

    not_on_cpu "float8 matmuls, which are emulated"
    verify_and_train_1b float8_fsdp --model.converters float8 --quantize.linear.float8.enable_fsdp_float8_all_gather
    verify_and_train_1b float8_tp --model.converters float8 "${tp[@]}" \
        --parallelism.enable_async_tensor_parallel "$async_tp"
    check "fused collectives in float8" "$python" scripts/check_records.py async-tp "$out/float8_tp"
    verify_and_train_1b float8_rowwise --model.converters float8 --quantize.linear.float8.recipe_name rowwise

    not_on_cpu "saving through pinned memory"
    save_and_resume

    if ((gpus >= 8)); then
        check llama_8b "$python" -m torch.distributed.run --nproc_per_node=8 train.py --config llama_8b.toml \
            --job.dump_folder "$out/llama_8b_on_8" --training.steps "$steps" "${bfloat16[@]}" "${on_device[@]}"
    else
        not_checked "the 8B job, which needs 8 GPUs; this node has $gpus"
    fi
    ;;
experts)
    not_on_cpu "CUDA's grouped matmuls, FlexAttention, and inductor, for which aot_eager stands in"
    # Four layers of the real width. Rounding sends some tokens elsewhere, so only forced routing has narrow limits.
    short=(--config qwen3_30b_a3b --model.n_layers 4 "${experts[@]}")
    check "forced balance against one process" "$python" -m titan verify "${short[@]}" --debug.moe_force_load_balance \
        --parallelism.expert_parallel_degree 1 "${backend[@]}" "${bfloat16[@]}" "${on_device[@]}"
    verify_and_train experts "${short[@]}" --parallelism.expert_parallel_degree 1
    verify_and_train window --config qwen3_8b --model.name mistral --model.flavor 7B-v0.1 --model.n_layers 4 \
        --training.seq_len 16384 "${window[@]}"
    check qwen3_30b_a3b train qwen3_30b_a3b --config qwen3_30b_a3b --debug.moe_force_load_balance \
        --training.global_batch_size 128 --training.steps 4 --nproc 8 --comm.mode fake_backend "${experts[@]}" \
        "${backend[@]}"

    if ((gpus > 1)); then
        not_on_cpu "NCCL's all-to-all, for which gloo's stands in"
        verify_and_train expert_parallel "${short[@]}" --nproc "$ranks" --parallelism.expert_parallel_degree "$ranks"
    else
        not_checked "expert parallelism, which needs several GPUs"
    fi
    if ((gpus >= 8)); then
        check nvidia "$python" -m titan bench nvidia_qwen3_30b --case "bfloat16 weights" --out "$out/nvidia" \
            --repeats 1 "${experts[@]}" "${nvidia_batch[@]}" "${backend[@]}" "${on_device[@]}"
    else
        not_checked "NVIDIA's published case, which needs 8 GPUs; this node has $gpus"
    fi
    ;;
families)
    not_on_cpu "CUDA's attention kernels and grouped matmuls, and inductor, for which aot_eager stands in"
    not_on_cpu "bfloat16, in which the limit for a gradient of only four sinks is a matter of chance"
    bfloat16=() common=("${on_device[@]}")
    for preset in gpt_oss_20b deepseek_v3_16b; do
        case $preset in
        gpt_oss_20b) kernels=(flex varlen) narrowed=(--model.sliding_window 8 --model.n_experts 16) ;;
        deepseek_v3_16b) kernels=(flash efficient cudnn) narrowed=(--model.n_kv_heads 4 --model.n_experts 16
            --model.head_dim 24 --model.rope_head_dim 8 --model.v_head_dim 16 --model.kv_lora_rank 32
            --model.dense_ffn_dim 128) ;;
        esac
        if $rehearse; then kernels=(flash) on_device=("${common[@]}" "${narrowed[@]}"); fi
        # Four layers of the real width. Only forced routing has narrow limits, so the kernels are verified with it.
        short=(--config "$preset" --model.n_layers 4 --activation_checkpoint.skip_last_layers 1)
        for kernel in "${kernels[@]}"; do
            verify_and_train "${preset}_$kernel" "${short[@]}" --training.attention_backend "$kernel" \
                --debug.moe_force_load_balance --parallelism.expert_parallel_degree 1
        done
        check "$preset" train "$preset" --config "$preset" --debug.moe_force_load_balance --nproc 8 \
            --comm.mode fake_backend --training.global_batch_size 64 --training.steps 4 "${backend[@]}"
        ((gpus > 1)) || continue
        spread=("${short[@]}" --nproc "$ranks" --parallelism.expert_parallel_degree "$ranks")
        verify_and_train "${preset}_ep_tp" "${spread[@]}" --parallelism.tensor_parallel_degree 2
        verify_and_train "${preset}_ep_cp" "${spread[@]}" --parallelism.context_parallel_degree 2
        if [[ $preset == gpt_oss_20b ]] && ((gpus >= 8)); then
            check nvidia "$python" -m titan bench nvidia_gpt_oss_20b --case "as published" --out "$out/nvidia_gpt_oss" \
                --repeats 1 "${nvidia_batch[@]}" "${backend[@]}" "${on_device[@]}"
        fi
    done
    not_on_cpu "NCCL's all-to-all, for which gloo's stands in"
    ((gpus > 1)) || not_checked "expert parallelism, TP and CP, which need several GPUs"
    ((gpus >= 8)) || not_checked "NVIDIA's published case, which needs 8 GPUs; this node has $gpus"
    ;;
converge)
    not_on_cpu "bfloat16, a GPU's default; float8 matmuls, which are emulated; and inductor, for which aot_eager stands in"
    converge() { check "$1" "$python" -m titan converge --job.dump_folder "$out/converge_$1" "${@:2}"; }
    emulate=(--quantize.linear.float8.emulate "$rehearse")
    converge float32 --training.mixed_precision_param float32
    converge compiled --compile.enable "${backend[@]}"
    converge float8 --model.converters float8 "${emulate[@]}"
    if ((gpus > 1)); then
        converge fsdp --nproc 2
        converge tp --nproc 2 --parallelism.tensor_parallel_degree 2
    else
        not_checked "FSDP2 and TP, which need several GPUs"
    fi
    ;;
chat)
    not_on_cpu "FlexAttention, and inductor, for which aot_eager stands in"
    verify_and_train conversations --config llama_1b --training.dataset synthetic --training.dataset_format chat
    ;;
lora)
    not_on_cpu "CUDA's grouped matmuls, and inductor, for which aot_eager stands in"
    # The presets run on random weights and synthetic conversations, since their own would have to be downloaded.
    offline=(--training.dataset synthetic --training.epochs "" --checkpoint.enable false
        --checkpoint.initial_load_path "" --validation.enable false --validation.holdout 0)
    dense=(--config llama_1b --lora.rank 16 --lora.dropout 0.05)
    moe=(--config qwen3_30b_a3b --model.n_layers 4 "${experts[@]}" --debug.moe_force_load_balance --lora.rank 16
        --lora.targets all-linear,experts.gate_up_proj,experts.down_proj)
    verify_and_train lora "${dense[@]}"
    verify_and_train lora_experts "${moe[@]}" --parallelism.expert_parallel_degree 1
    check lora_8b train lora_8b --config lora_8b "${offline[@]}" --training.steps "$steps" "${backend[@]}"
    if ((gpus > 1)); then
        not_on_cpu "NCCL, for which gloo stands in"
        verify_and_train lora_fsdp "${dense[@]}" --nproc "$ranks"
        verify_and_train lora_tp "${dense[@]}" --nproc "$ranks" --parallelism.tensor_parallel_degree 2
        verify_and_train lora_ep "${moe[@]}" --nproc "$ranks" --parallelism.expert_parallel_degree "$ranks"
    else
        not_checked "FSDP2, TP and expert parallelism, which need several GPUs"
    fi
    if ((gpus >= 8)); then
        check lora_70b train lora_70b --config lora_70b "${offline[@]}" --training.steps 4 --nproc 8 "${backend[@]}"
    else
        not_checked "the preset lora_70b, which needs 8 GPUs; this node has $gpus"
    fi
    ;;
esac
[[ ${#unchecked[@]} == 0 ]] || printf 'NOT CHECKED: %s\n' "${unchecked[@]}"
[[ ${#failed[@]} == 0 ]] || { printf "failed after $SECONDS s: %s\n" "${failed[@]}" >&2; exit 1; }
echo "$($rehearse && echo "the rehearsal of $part" || echo "$part") passed in $SECONDS s; the records are in $folder"
