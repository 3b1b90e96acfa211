"""`titan export`: writes a checkpoint as a folder that `transformers` or PEFT loads."""

from titan.cli.arguments import new_parser, print_json
from titan.workloads.hf.export import export


def run(argv: list[str]) -> int:
    parser = new_parser("export", "Write a checkpoint as a Hugging Face model.")
    parser.add_argument("checkpoint", help="a step-N folder, or a dump folder for its newest checkpoint; may be a URL")
    parser.add_argument("out", help="a new or empty folder; may be a URL")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: the run's checkpoint.export_dtype"
    )
    parser.add_argument("--tokenizer", metavar="PATH", help="a file, folder or hub name (default: the run's)")
    parser.add_argument(
        "--stacked-experts",
        action="store_true",
        help="stack a MoE layer's experts into two tensors, as transformers 5 does (default: three per expert)",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's PEFT adapter (default: the merged model)"
    )
    parser.add_argument("--base", metavar="PATH", help="where a LoRA run's base model is now, if it has moved")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args(argv)

    done = export(args.checkpoint, args.out, args.dtype, args.tokenizer, args.stacked_experts, args.adapter, args.base)
    if args.json:
        print_json(done)
    else:
        kind = "an adapter of " if args.adapter else ""
        print(
            f"wrote {args.out}: {kind}{done['parameters']:,} parameters in {done['dtype']}, from {done['checkpoint']}"
        )
    return 0
