"""Checks on a run's records the rules that its log does not show, and so the official checker cannot see."""

from collections.abc import Iterator
from dataclasses import asdict

from titan.mlperf import task
from titan.mlperf.runs import RecordedLaunch, TimedRun
from titan.spec.lists import join_limited
from titan.spec.load import setting_of


def broken_rules(run: TimedRun) -> dict[str, str]:
    """Returns a message for each rule that any launch of the run broke, by the name of the setting."""
    broken = {name: text for launch in run.built for name, text in _of_launch(launch)}
    if run.built and "validation.freq_sequences" not in broken:
        broken |= dict(_missing_validations(run))
    return broken


def _of_launch(launch: RecordedLaunch) -> Iterator[tuple[str, str]]:
    config, applied = launch.config, launch.record.applied
    for key, wanted in (
        ("validation.target_loss", task.TARGET_LOSS),
        ("lr_scheduler.min_lr_factor", task.END_RATE_FACTOR),
        ("model.document_masking", False),
    ):
        if (value := setting_of(config, key)) != wanted:
            yield key, f"{key} is {str(value).lower()}, and the task's is {str(wanted).lower()}"
    if differences := _shape_differences(launch):
        yield "model", f"the model is not Llama 3.1 8B: {join_limited(differences, 6, ', ')}"
    if config.checkpoint.initial_load_path and config.checkpoint.initial_load_weights:
        key = "checkpoint.initial_load_path"
        yield key, f"{key} is {config.checkpoint.initial_load_path}, and the task starts from random weights"
    if config.lora.rank:
        yield "lora.rank", f"lora.rank is {config.lora.rank}, and the task trains all weights"
    if set(spared := applied.get("no_decay", [])) != task.NO_DECAY:
        names = ", ".join(spared) or "nothing"
        yield "optimizer.no_decay", f"optimizer.no_decay spares {names}, and the task spares exactly the norms"
    batch = launch.layout.global_batch_size
    interval, required = config.validation.interval(batch), _required_interval(batch)
    if interval != required:
        text = (
            f"it validates every {interval * batch:,} sequences, and the task every {required * batch:,}; "
            f"set validation.freq_sequences={task.SEQUENCES_BETWEEN_VALIDATIONS}"
        )
        yield "validation.freq_sequences", text
    for key, name in task.DATA_FILES.items():
        if not task.names_data_file(key, path := setting_of(config, key)):
            yield key, f"{key} is {path or 'unset'}, and the task reads {name}"
    if config.training.phases:
        yield "training.phases", "training.phases changes the data, and the task keeps it"
    if launch.record.summary.get("left_out"):
        yield "training.on_spike", "training.on_spike has left out batches, and the task trains on all of them"


def _shape_differences(launch: RecordedLaunch) -> list[str]:
    shape = launch.shape
    differing = {key: wanted for key, wanted in asdict(task.SHAPE).items() if shape.get(key) != wanted}
    return [f"{key} is {shape.get(key)} instead of {wanted}" for key, wanted in differing.items()]


def _required_interval(global_batch_size: int) -> int:
    """Returns the steps between validations. MLPerf rounds up to whole batches."""
    return -(-task.SEQUENCES_BETWEEN_VALIDATIONS // global_batch_size)


def _missing_validations(run: TimedRun) -> Iterator[tuple[str, str]]:
    """The records must show every validation that was due. They cannot if those of an earlier launch are gone."""
    launch = run.built[-1]
    last_step = run.windows[-1]["step"] if run.windows else launch.record.applied["first_step"] - 1
    interval = _required_interval(launch.layout.global_batch_size)
    missing = sorted(set(range(interval, last_step + 1, interval)) - {row["step"] for row in run.validations})
    if missing and run.time_to_target_s is not None:
        steps = join_limited([str(step) for step in missing], 4, ", ")
        yield "validations", f"its records lack the validation of step {steps}; keep all launches in one dump folder"
