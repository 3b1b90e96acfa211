"""`titan export`: writes a checkpoint as a folder that `transformers` loads."""

import argparse
import json
import logging
import shutil
import uuid
from pathlib import Path

from titan.checkpoint.store import find_checkpoint
from titan.spec.errors import InputError, TitanError
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.export import write_model

log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="titan export", description="Write a checkpoint as a Hugging Face model.", allow_abbrev=False
    )
    parser.add_argument("checkpoint", type=Path, help="a step-N folder, or a dump folder for its newest checkpoint")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: the run's checkpoint.export_dtype"
    )
    parser.add_argument("--tokenizer", metavar="PATH", help="a file, folder or hub name (default: the run's)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args(argv)

    out = args.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{args.out} exists and is not an empty folder; remove it or choose another")
    checkpoint = find_checkpoint(args.checkpoint.expanduser())
    if checkpoint is None:
        raise InputError(
            f"{args.checkpoint} holds no checkpoint; give the job.dump_folder of a run with checkpoint.enable=true"
        )
    saved = checkpoint.manifest
    if not isinstance(saved.shape, DecoderShape):
        raise InputError(
            f"{checkpoint.folder} holds a {saved.shape.name}, and transformers has no such model; only Llama is "
            "exported. PyTorch's own tools read the checkpoint as it is (docs/checkpoints.md)"
        )
    dtype = args.dtype or saved.config["checkpoint"]["export_dtype"]
    # An empty folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    scratch = (out if out.exists() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        scratch.mkdir(parents=True)
        write_model(checkpoint, saved.shape, scratch, dtype, args.tokenizer)
        if scratch.parent == out:
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)
        else:
            scratch.rename(out)
    except OSError as error:
        raise TitanError(
            f"could not write {args.out}: {error.strerror or error}; choose a folder that you can write to, with room"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    if args.json:
        result = {"checkpoint": str(checkpoint.folder), "step": saved.step, "out": str(out), "dtype": dtype}
        print(json.dumps(result | {"parameters": saved.shape.parameters}, indent=2))
    else:
        print(f"wrote {args.out}: {saved.shape.parameters:,} parameters in {dtype}, from {checkpoint.folder}")
    return 0
