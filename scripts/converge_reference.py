"""Trains `converge_small` on one plain CPU rank with each of 20 seeds, and writes `titan/converge/reference.json`.

    python scripts/converge_reference.py outputs/reference

Run it after a change to the preset, to `synthetic_language` or to the initial weights, on a build that is right.
Then run `scripts/converge_trial.py`.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import titan
from titan.converge.judge import tokens_to_target
from titan.converge.reference import PATH, Curve, ReferencePoints, curves_of
from titan.converge.task import PRESET, preset_settings, task_settings
from titan.spec.record import RunRecord

SEEDS = range(100, 120)  # not the default seed, so that a default run is no copy of a reference run


def record_of(seed: int, out: Path) -> RunRecord:
    """Returns the finished run of this seed in `out`, and trains it if there is none."""
    folder = out / f"seed-{seed}"
    for record in map(titan.read_record, folder.glob("runs/*/run.json")):
        if record.status == "ok":
            return record
    overrides = {"debug.seed": seed, "validation.target_loss": None, "job.device": "cpu"}
    return titan.run(PRESET, overrides | {"job.dump_folder": str(folder)})


def points_of(records: list[RunRecord]) -> ReferencePoints:
    first, settings = records[0], preset_settings()
    for record in records:
        is_same_build = record.environment["git_commit"] == first.environment["git_commit"]
        if not is_same_build or task_settings(record.config) != settings | {"validation.target_loss": None}:
            sys.exit(f"the run {record.id} is of another commit or recipe; give a new folder")
    curves = {record.config["debug"]["seed"]: curves_of(record.windows) for record in records}
    machine = {key: first.environment[key] for key in ("git_commit", "git_dirty", "torch", "device_name")}
    return ReferencePoints(
        measured_with=machine | {"dtype": first.applied["dtype"]},
        settings=settings,
        data_fingerprint=first.applied["data_fingerprint"],
        validation_fingerprint=first.applied["validation_fingerprint"],
        target_loss=settings["validation.target_loss"],
        tokens_per_step=settings["training.global_batch_size"] * settings["training.seq_len"],
        steps=list(curves_of(first.windows).losses),
        losses={seed: rounded(run.losses) for seed, run in curves.items()},
        grad_norms={seed: rounded(run.grad_norms) for seed, run in curves.items()},
    )


def rounded(curve: Curve) -> list[float]:
    return [round(value, 4) for value in curve.values()]


def as_text(points: ReferencePoints) -> str:
    """Returns JSON with one line for each field and each run."""
    lines = []
    for key, value in points.model_dump(mode="json").items():
        if key in ("losses", "grad_norms"):
            runs = ",\n".join(f'    "{seed}": {json.dumps(values)}' for seed, values in value.items())
            lines.append(f'  "{key}": {{\n{runs}\n  }}')
        else:
            lines.append(f'  "{key}": {json.dumps(value)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the records, or that of an interrupted call")
    out = parser.parse_args().out
    points = points_of([record_of(seed, out) for seed in SEEDS])
    if any(tokens_to_target(run.losses, points) is None for run in points.runs):
        sys.exit(f"a reference run missed the target; raise validation.target_loss in {PRESET}")
    PATH.write_text(as_text(points))
    print(f"wrote {PATH}")


if __name__ == "__main__":
    main()
