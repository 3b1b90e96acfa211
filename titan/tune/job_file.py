"""Writes `best.toml`, a complete job that works from any folder, and the command that launches it."""

import glob
import importlib.machinery
import shlex
from pathlib import Path
from typing import Any

from titan.data.sources.resolve import is_dataset_name, is_hub_name, named_source
from titan.report.document import one_line
from titan.spec.config import JobConfig
from titan.spec.load import changed, setting_of
from titan.spec.paths import is_url
from titan.spec.phases import Phase
from titan.spec.toml import as_toml

NAME = "best.toml"


def with_absolute_paths(config: JobConfig, resumes: bool) -> JobConfig:
    """Returns `config` with each relative path made absolute. Names of data sets and models on the hub stay, and so
    do URLs.
    """
    settings: dict[str, Any] = {"job.dump_folder": str(Path(config.job.dump_folder).absolute())}
    keys = ["model.tokenizer_path", "model.hf_assets_path", "lora.base_path"]
    if not resumes:  # a checkpoint holds the path that its run began with, and resumes only with the same spelling
        keys += ["checkpoint.initial_load_path", "lora.initial_load_path"]
    for key in keys:
        if (name := setting_of(config, key)) and name != "builtin" and not (is_hub_name(name) or is_url(name)):
            settings[key] = str(Path(name).expanduser().absolute())
    if (template := config.training.chat_template) and Path(template).expanduser().exists():
        settings["training.chat_template"] = str(Path(template).expanduser().absolute())
    for section, by_name in (("training", not config.training.mixture), ("validation", config.validation.enable)):
        if path := setting_of(config, f"{section}.dataset_path"):
            settings[f"{section}.dataset_path"] = _data_path(path)
        elif by_name:
            settings[f"{section}.dataset"] = _dataset(setting_of(config, f"{section}.dataset"))
    settings["training.mixture"] = _mixture(config.training.mixture)
    settings["training.phases"] = tuple(map(_phase, config.training.phases))
    return changed(config, settings)


def _mixture(entries: tuple[str, ...]) -> tuple[str, ...]:
    parts = [[part.strip() for part in entry.split(":", 1)] for entry in entries]
    return tuple(f"{weight}:{source if is_dataset_name(source) else _data_path(source)}" for weight, source in parts)


def _phase(phase: Phase) -> Phase:
    return Phase(
        from_step=phase.from_step,
        dataset_path=phase.dataset_path and _data_path(phase.dataset_path),
        dataset=phase.dataset and _dataset(phase.dataset),
        mixture=_mixture(phase.mixture),
    )


def _data_path(name: str) -> str:
    """Returns an absolute data path. If it is a glob, the name of the working folder is escaped."""
    if is_url(name):
        return name
    path = Path(name).expanduser()
    is_glob = not path.exists() and not Path(f"{path}.idx").exists()
    return str(Path(glob.escape(str(Path.cwd()))) / path if is_glob else path.absolute())


def _dataset(name: str) -> str:
    """Returns a data set's name, or its absolute path if a local folder takes the place of one on the hub."""
    source = named_source(name)
    return str(Path(name).absolute()) if source.kind == "hub" and not source.is_remote else name


def job_text(config: JobConfig, notes: list[str]) -> str:
    return "".join(f"# {one_line(note)}\n" for note in notes) + "\n" + as_toml(config.model_dump(mode="json"))


def launch_line(config: JobConfig, path: Path, ranks: int) -> str:
    """Returns the command that trains the job. It sets PYTHONPATH if the user's model is in the working folder."""
    package, here = config.model.name.partition(":")[0].partition(".")[0], str(Path.cwd())
    is_local = config.model.is_custom and importlib.machinery.PathFinder.find_spec(package, [here])
    variables = f"PYTHONPATH={shlex.quote(here)}${{PYTHONPATH:+:$PYTHONPATH}} " if is_local else ""
    return variables + shlex.join(["titan", "train", f"--config={path.absolute()}", f"--nproc={ranks}"])
