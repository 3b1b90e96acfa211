"""Measure matmul rate, memory bandwidth and the collectives' bus bandwidth, and name any slow rank."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import at_least, new_parser, print_json
from titan.cli.ranks import said_once
from titan.runtime import torchrun
from titan.runtime.agreement import Disagreement
from titan.runtime.launch import launch
from titan.spec.disks import check_writable
from titan.spec.errors import InputError
from titan.spec.record import RunRecord, read_record


def run(argv: Sequence[str]) -> int:
    parser = new_parser("machine", __doc__)
    parser.epilog = "For several nodes, start it under torchrun: torchrun --nnodes N ... -m titan machine"
    parser.add_argument("--nproc", type=at_least(1), help="ranks (every GPU, or 2 on a CPU)")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--max-mib", type=at_least(1), help="the largest message (1024 on GPUs, 32 on a CPU)")
    parser.add_argument("--out", type=Path, help="also write the record to this JSON file")
    parser.add_argument("--json", action="store_true", help="print the record")
    args = parser.parse_args(argv)
    if args.out and args.out.is_dir():
        raise InputError(f"--out {args.out} is a folder; name a file, such as {args.out / 'machine.json'}")
    if args.out and torchrun.place().rank == 0:
        check_writable(args.out.parent, "--out")
    is_worker = torchrun.is_worker(args.nproc)

    import torch

    from titan.micro.machine import work
    from titan.report.document import to_text, write_output
    from titan.report.machine import as_blocks
    from titan.runtime.world import check_gpu_count, device_type

    device = device_type(args.device)
    record: RunRecord | None
    if is_worker:
        with said_once(Disagreement):
            record = work(device, args.max_mib)
        if not record:
            return 0
    else:
        nproc = args.nproc or (torch.cuda.device_count() if device == "cuda" else 2)
        if device == "cuda":
            check_gpu_count(nproc)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "machine.json")
            if code := launch("titan.micro.machine", [str(path), device, str(args.max_mib or 0)], nproc):
                return code
            record = read_record(path)
    record.command = ["titan", "machine", *argv]
    if args.json:
        print_json(record.model_dump(mode="json"))
    else:
        print(to_text(as_blocks(record)), end="")
    if args.out:
        write_output(args.out, record.model_dump_json(indent=2) + "\n")
    return 0
