"""Predicts a job's memory and speed by arithmetic, and searches for its best layout. Never imports torch.

- The job: `job.py` turns a config into tensor sizes, `weights.py` counts weights, and `fsdp_units.py` groups them.
- The hardware: `cluster.py` holds its rates, `hardware.py` and `records.py` find them, `calibrate.py` fits constants.
  `domains.py` places the ranks in NVLink domains.
- Memory: `live_bytes.py` (the terms), `attention_footprints.py` and `footprints.py` (one module),
  `timeline.py` (one stage), `schedule.py` (a pipeline), `memory.py` (one rank).
- Time: `rates.py` (one rank's device), `tp_collectives.py`, `block_traffic.py` and `module_times.py` (one module),
  `speed.py` (one step).
- LoRA: `adapters.py` has what the adapters add to a block's memory and time.
- The result: `predict.py` joins memory and time, and `ranges.py` gives the error bars.
- The search: `choices.py` lists the settings, `search.py` tries them, and `layouts.py` picks the result.
- `request.py` is the entry point of `titan plan`.
"""
