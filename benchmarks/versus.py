"""Runs titan beside other trainers on the same shape, precision, optimizer and batch.

    python benchmarks/versus.py cpu_small --out outputs/versus
    titan report outputs/versus --baseline 'torchtitan*' --out versus.html

In a CPU suite, a round is one duel for each layout: its trainers stay alive and take turns ten times a second. In the
GPU suite, a round is one whole launch of each trainer. Each case has a folder of run records in OUT, so `titan compare`
takes any two. Running again adds rounds. --section.key value overrides a setting of the job in every case.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from contestants import HERE, PEERS, Case, launch_alone, launch_duel
from conversations import TEMPLATE, write_conversations

from titan.bench.interleave import in_turn
from titan.bench.job import BenchJob, describe_outcome
from titan.bench.runner import slug
from titan.cli.arguments import at_least, parse_with_overrides, seconds
from titan.kernels import onednn
from titan.runtime.signals import exit_on_termination
from titan.spec.errors import ConfigError, TitanError
from titan.spec.model import flavor_shape
from titan.spec.overrides import override_words
from titan.spec.record import RunRecord

LIKE_FOR_LIKE = {"activation_checkpoint.mode": "none", "job.cpu_allocator": "system"}
# TRL multiplies through PyTorch's BLAS, so titan does too, also on a processor where oneDNN is faster.
LORA = {"lora.rank": 16, "lora.alpha": 32.0, "training.matmul_backend": "blas"}
SECONDS, WARMUP_STEPS = 15.0, 2
CONVERSATIONS_NAME, CONVERSATIONS = "conversations.jsonl", 2000


def cpu_duels(config: str) -> list[list[Case]]:
    # Each of two ranks has half the activations and logits, so it needs no checkpointing and half the loss chunks.
    halved = {
        "activation_checkpoint.mode": "none",
        "training.loss_chunks": BenchJob(config, {}).check().training.loss_chunks // 2,
    }
    duels = []
    for layout, nproc, overrides in (
        ("1 rank", 1, {}),
        ("FSDP2", 2, halved | {"training.local_batch_size": 1}),
        ("TP", 2, halved | {"parallelism.tensor_parallel_degree": 2}),
    ):
        job = BenchJob(config, overrides, nproc)
        cases = [
            Case(f"titan, {layout}", job),
            Case(f"titan like for like, {layout}", job).with_overrides(LIKE_FOR_LIKE),
        ]
        if onednn.beats_blas():  # shows how much of the lead is that library's
            cases.append(Case(f"titan on MKL, {layout}", job).with_overrides({"training.matmul_backend": "blas"}))
        for release in ("0.4.0", "0.3.0"):
            worker = f"torchtitan_{release.replace('.', '_')}.py"
            cases.append(Case(f"torchtitan {release}, {layout}", job, worker, {"loss_chunks": 8}))
            cases.append(Case(f"torchtitan {release} plain loss, {layout}", job, worker, {"loss_chunks": 0}))
        if layout != "TP":
            cases.append(Case(f"transformers, {layout}", job, "transformers_model.py"))
        duels.append(cases)
    return duels


def expert_duels(config: str) -> list[list[Case]]:
    duels = []
    chunks = BenchJob(config, {}).check().training.loss_chunks
    halved = {"training.local_batch_size": 1, "training.loss_chunks": chunks // 2}
    for layout, nproc, overrides in (("1 rank", 1, {}), ("2 ranks", 2, halved)):
        sharded = BenchJob(config, overrides, nproc)
        job = replace(sharded, overrides=overrides | {"parallelism.expert_parallel_degree": nproc})
        shape = flavor_shape(job.check().model)
        networks = shape.n_active_experts + shape.n_shared_experts
        dense = {"model.n_experts": 0, "model.ffn_dim": shape.ffn_dim * networks}
        peer = partial(Case, job=job, worker="torchtitan_0_4_0.py")
        # Its expert parallelism gives every rank the same tokens, so it runs under FSDP2, and alone without.
        transformers = partial(Case, job=sharded, worker="transformers_model.py")
        duels.append(
            [
                Case(f"titan, {layout}", job),
                Case(f"titan dense, {layout}", sharded).with_overrides(dense),
                peer(f"torchtitan 0.4.0, {layout}", options={"loss_chunks": 8}),
                peer(f"torchtitan 0.4.0 plain loss, {layout}"),
                peer(f"torchtitan 0.4.0 bfloat16 experts, {layout}", options={"bfloat16_experts": True}),
                transformers(f"transformers, {layout}", options={"fsdp": nproc > 1}),
                transformers(f"transformers eager, {layout}", options={"fsdp": nproc > 1, "compile_layers": False}),
            ]
        )
    return duels


def chat_cases(out: Path, overrides: dict[str, Any]) -> list[Case]:
    data = {"training.dataset_path": str(out / CONVERSATIONS_NAME), "training.chat_template": str(TEMPLATE)}
    job = BenchJob(str(HERE / "configs/cpu_chat.toml"), data | overrides)

    def trl(name: str, packing: bool, compiled: str | None, loss: str) -> Case:
        return Case(f"TRL {name}", job, "trl_sft.py", {"packing": packing, "compile": compiled, "loss": loss})

    return [
        Case("titan", job),
        # Unpacked, it runs one conversation at a time, so with neither padding nor a mask.
        trl("unpacked", False, None, "chunked"),
        trl("unpacked compiled plain loss", False, "layers", "plain"),
        trl("unpacked compiled trained logits", False, "layers", "trained logits"),
        trl("packed compiled", True, "model", "chunked"),
        trl("packed compiled plain loss", True, "model", "plain"),
    ]


def gpu_cases() -> list[Case]:
    # A step is 16 micro-batches and takes seconds, so one is enough to time.
    short = {"training.steps": 2, "metrics.warmup_steps": 1, "metrics.enable_tensorboard": False}
    job = BenchJob("llama_1b", short | {"job.device": "cuda", "training.dataset": "synthetic"})
    return [
        Case("titan", job),
        Case("torchtitan 0.2.2", job, "torchtitan_0_2_2.py"),
        Case("transformers", job, "transformers_model.py"),
    ]


GPU_SUITE = "gpu_1b"
SUITES = {
    "cpu_small": lambda _: cpu_duels(str(HERE / "configs/cpu_small.toml")),
    "cpu_deep": lambda _: cpu_duels(str(HERE / "configs/cpu_deep.toml")),
    "cpu_experts": lambda _: expert_duels(str(HERE / "configs/cpu_experts.toml")),
    "cpu_gpt_oss": lambda _: expert_duels(str(HERE / "configs/cpu_gpt_oss.toml")),
    "cpu_deepseek_v3": lambda _: expert_duels(str(HERE / "configs/cpu_deepseek_v3.toml")),
    "cpu_chat": lambda out: [chat_cases(out, {})],
    "cpu_lora": lambda out: [chat_cases(out, LORA)],
    GPU_SUITE: lambda _: [gpu_cases()],
}
# A side of these suites takes up to 5 GiB, so their other cases run only when they are named.
USUAL_CASES = {
    "cpu_chat": ["titan", "TRL unpacked compiled trained logits"],
    "cpu_lora": ["titan", "TRL unpacked", "TRL unpacked compiled trained logits"],
}


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[list[Case]]]:
    """Returns the arguments, and the chosen cases of each layout."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--repeats", type=at_least(1), default=7, help="rounds (default: 7)")
    parser.add_argument("--case", action="append", metavar="PATTERN", help="only these cases; may be repeated")
    parser.add_argument(
        "--seconds", type=seconds, help=f"of its own time, for each side of a duel (default: {SECONDS:g})"
    )
    parser.add_argument("--warmup", type=at_least(1), help=f"steps before a duel's turns (default: {WARMUP_STEPS})")
    parser.add_argument("--peer-python", help="an interpreter that has the peers (default: set one up from PyPI)")
    args, overrides = parse_with_overrides(parser, argv)
    if args.suite == GPU_SUITE and (args.seconds or args.warmup):
        parser.error(f"--seconds and --warmup are for duels, and {GPU_SUITE} times whole launches; remove them")
    layouts, patterns = SUITES[args.suite](args.out), args.case or USUAL_CASES.get(args.suite, ["*"])
    names = [case.name for cases in layouts for case in cases]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no case matches {pattern!r}; there are: {'; '.join(names)}")
    chosen = [
        [case.with_overrides(overrides) for case in cases if any(fnmatch(case.name, one) for one in patterns)]
        for cases in layouts
    ]
    for case in (case for cases in chosen for case in cases):
        if (device := case.job.check().job.device) != "cpu" and args.suite != GPU_SUITE:
            raise ConfigError(
                f'job.device="{device}": a paused process does not pause a GPU; use the suite {GPU_SUITE}'
            )
    args.repeated = override_words(overrides)
    args.repeated += [f"--{key}={value:g}" for key in ("seconds", "warmup") if (value := getattr(args, key))]
    return args, [cases for cases in chosen if cases]


def play(args: argparse.Namespace, cases: list[Case]) -> Iterator[tuple[Case, Path, Path, RunRecord]]:
    """Runs one round of one layout. Yields each case with its folder, its record's path and its record."""
    python = args.peer_python or str(PEERS / "venv/bin/python")
    homes = [args.out / slug(case.name) for case in cases]
    folders = [home / f"{len(list(home.glob('*'))) + 1:02}" for home in homes]
    if args.suite == GPU_SUITE:
        launches = (launch_alone(case, folder, python) for case, folder in zip(cases, folders, strict=True))
    else:
        launches = launch_duel(cases, folders, python, args.seconds or SECONDS, args.warmup or WARMUP_STEPS)
    for case, folder, (path, record) in zip(cases, folders, launches, strict=True):
        if case.worker or args.suite != GPU_SUITE:
            record.command = ["python", "benchmarks/versus.py", args.suite, "--case", case.name, *args.repeated]
            record.command += ["--out", "outputs/versus"]
        yield case, folder, path, record


def main(argv: list[str]) -> int:
    args, layouts = parse(argv)
    if not args.peer_python and any(case.worker for cases in layouts for case in cases):
        subprocess.run(["bash", HERE / "peers/setup.sh"], check=True)
    config, generated = layouts[0][0].job.check(), args.out / CONVERSATIONS_NAME
    if config.training.dataset_path == str(generated):
        write_conversations(generated, CONVERSATIONS, config.model.tokenizer_path, config.training.seq_len)
    failed, began = False, time.monotonic()
    for repeat in range(args.repeats):
        print(f"round {repeat + 1} of {args.repeats}, at {time.monotonic() - began:.0f} s", flush=True)
        for cases in layouts:
            for case, folder, path, record in play(args, list(in_turn(cases, repeat))):
                record.model_copy(update={"case": case.name}).write(path)
                memory = f", {peak / 2**20:,.0f} MiB" if (peak := record.summary.get("peak_memory_bytes")) else ""
                print(f"{case.name}: {describe_outcome(record, folder)}{memory}", flush=True)
                failed |= record.status != "ok"
    return int(failed)


if __name__ == "__main__":
    try:
        with exit_on_termination():
            sys.exit(main(sys.argv[1:]))
    except TitanError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
