"""Runs GPT-OSS, DeepSeek-V3 and LoRA on the stand-in H100, and writes the peaks to benchmarks/planner/stand_in.json.

    python scripts/stand_in_families.py [PATTERN...]     all jobs, or those whose names match; each takes minutes

The jobs are the presets, the layouts of NVIDIA's published runs, and shortened models in other layouts. A pipeline runs
once for each stage that could be the fullest. Then run scripts/update_performance.py.
"""

import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.planner_tables import DATA, Row, job_of, measured
from scripts.stand_in_presets import ROOT, LaunchError, gpu_presets, run_preset
from tests.plan.cases import WITH_EXPERTS, settings
from titan.bench.runner import slug
from titan.spec.files import write_atomically
from titan.spec.load import load_config
from titan.spec.model import flavor_shape

_PUBLISHED = {"weights": "bfloat16", "reduce": "bfloat16"}
_SHORT = {"layers": 6, "batch": -1, "accumulation": 1, "skip": 0}
_LORA = {"rank": 16, "batch": -1, "accumulation": 2}
# For each preset, the changes of each job. Two rounds of gradient accumulation reach the peak of any number.
JOBS: dict[str, dict[str, dict[str, Any]]] = {
    "gpt_oss_20b": {
        "preset": {"accumulation": 2},
        "NVIDIA's layout": _PUBLISHED | {"accumulation": 2, "mode": "none"},
        "6 layers, TP 2, per-op": _SHORT | {"tp": 2, "local": 8, "option": "op"},
        "6 layers, CP 2, no checkpointing": _SHORT | {"cp": 2, "local": 8, "mode": "none", "backend": "flex"},
        "2 layers, sequence 131,072": _SHORT | {"layers": 2, "seq": 131_072, "local": 1, "chunks": 32},
    },
    "gpt_oss_120b": {
        "preset": {},
        "NVIDIA's layout": _PUBLISHED | {"accumulation": 2, "local": 2, "ep": 64},
    },
    "deepseek_v3_16b": {
        "preset": {"accumulation": 2},
        "6 layers, eager, no checkpointing": _SHORT | {"compile": False, "mode": "none", "backend": "efficient"},
        "6 layers, CP 2, pointwise": _SHORT | {"cp": 2, "local": 16, "option": "pointwise", "backend": "flash"},
        "2 layers, sequence 131,072": _SHORT | {"layers": 2, "seq": 131_072, "local": 1, "chunks": 32},
    },
    "deepseek_v3_671b": {
        "preset": {},
        "NVIDIA's layout": _PUBLISHED | {"local": 8, "pp": 4, "ep": 64, "schedule": "Interleaved1F1B"},
        "6 layers, TP 4, per-op": _SHORT | {"tp": 4, "local": 8, "option": "op", "backend": "flash"},
    },
    "lora_8b": {
        "preset": {},
        "full checkpointing": {"batch": 2, "mode": "full"},
        "per-op": {"batch": 2, "option": "op"},
        "dropout": {"batch": 2, "dropout": 0.05},
    },
    "lora_70b": {
        "preset": {},
        "TP 2, per-op": {"cp": 1, "option": "op"},
    },
    "qwen3_30b_a3b": {
        "LoRA": _LORA,
        "LoRA also on the experts": _LORA | {"targets": ",".join(WITH_EXPERTS)},
    },
}


def launches() -> list[Row]:
    """Returns each job, once for each rank that is simulated."""
    rows = []
    for preset, jobs in JOBS.items():
        for name, changes in jobs.items():
            row: Row = {"name": f"{preset}, {name}", "config": preset, "ranks": gpu_presets()[preset]}
            is_moe = flavor_shape(load_config(preset).model).n_experts > 0
            row["settings"] = settings(balanced=True, **changes) if is_moe else settings(**changes)
            job = job_of(row)
            for stage in job.pipeline_ranks:
                label = row["name"] + (f", pipeline rank {stage}" if job.layout.pp > 1 else "")
                rows.append(row | {"name": label, "rank": stage * row["ranks"] // job.layout.pp})
    return rows


def main(patterns: list[str]) -> int:
    rows = launches()
    chosen = [row for row in rows if not patterns or any(fnmatchcase(row["name"], one) for one in patterns)]
    if not chosen:
        sys.exit(f"no job matches {patterns}; the jobs are: {'; '.join(row['name'] for row in rows)}")
    done = {row["name"]: row for row in measured("stand_in")}
    failures = 0
    for row in chosen:
        overrides = row["settings"] | {"comm.simulated_rank": row["rank"]}
        folder = ROOT / "outputs/stand_in_families" / slug(row["name"])
        try:
            peak = run_preset(row["config"], row["ranks"], overrides, "h100", folder)
            done[row["name"]] = row | peak._asdict()
            print(f"{row['name']}: {peak}", flush=True)
        except LaunchError as error:
            failures += 1
            done.pop(row["name"], None)
            print(f"{row['name']}: {error}", flush=True)
        lines = ",\n".join(f"  {json.dumps(done[one['name']])}" for one in rows if one["name"] in done)
        write_atomically(DATA / "stand_in.json", f"[\n{lines}\n]\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
