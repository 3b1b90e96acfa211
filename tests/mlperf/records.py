"""Made-up records of the full-size task, which no machine here can train. titan derives their logs as for a real run."""

import json
from dataclasses import asdict
from itertools import count

from titan.mlperf.log_file import write_log
from titan.spec.check import check_job
from titan.spec.load import load_config
from titan.spec.model import model_shape
from titan.spec.record import RunRecord

INTERVAL = 12288
NORMS = ["layers.*.attention_norm.weight", "layers.*.ffn_norm.weight", "norm.weight"]
_STARTS = count()  # each run has a clock of its own


def write_run(root, seed, validations=15, seconds=6000.0, reaches=True, overrides=(), ranks=8, applied=(), **fields):
    """Writes a run that ends at its last validation, after `seconds`. Returns its launch's folder."""
    config = load_config("mlperf_llama_8b", {"debug.seed": seed, **dict(overrides)})
    layout = check_job(config, ranks)
    interval = config.validation.interval(layout.global_batch_size)
    record = RunRecord(
        command=["titan", "train", "--config", "mlperf_llama_8b"],
        config=config.model_dump(mode="json"),
        environment={"world_size": ranks, "device_name": "H100"},
        started_at="2027-01-01T00:00:00+00:00",
        **fields,
    )
    record.applied = {
        "shape": asdict(model_shape(config.model)),
        "layout": asdict(layout),
        "dtype": "bfloat16",
        "float8_layers": 0,
        "first_step": 1,
        "no_decay": NORMS if config.optimizer.no_decay else [],
        **dict(applied),
    }
    record.windows = [
        {
            "step": number * interval,
            "tokens_seen": number * interval * layout.tokens_per_step,
            "elapsed_s": seconds * number / validations,
            "validation_s": 10.0,
            "validation_loss": 3.29 if reaches and number == validations else 3.4,
            "validation_tokens": 1024 * layout.seq_len,
        }
        for number in range(1, validations + 1)
    ]
    began_at = 1798761660.0 + next(_STARTS)
    record.summary = {"clock_began_at": began_at, "time_to_target_s": seconds if reaches else None}
    record.finish("ok")
    folder = root / f"seed-{seed}" / "runs" / record.id
    record.write(folder / "run.json")
    write_log(folder)
    return folder


def logged(folder):
    """Returns the events of the folder's log, read without titan or the package."""
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in (folder / "mlperf.log").read_text().splitlines()]


def values(folder, key):
    return [event["value"] for event in logged(folder) if event["key"] == key]


def only(folder, key):
    (event,) = [event for event in logged(folder) if event["key"] == key]
    return event


def objections(result):
    """Returns the names of what `titan mlperf --json` objects to in its only run."""
    (run,) = result["runs"]
    return {violation["name"] for violation in run["violations"]}
