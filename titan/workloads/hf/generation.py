"""Carries a Hugging Face model's BOS, padding and stop tokens through training to the export. It imports no torch."""

import logging
from collections.abc import Sequence
from typing import Any

from titan.spec.files import read_json_object
from titan.workloads.hf.files import extra_file, required_file

log = logging.getLogger(__name__)

CONFIG, GENERATION = "config.json", "generation_config.json"
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

Generation = dict[str, dict[str, Any]]  # by file: the ids of config.json, and all of generation_config.json


def read_generation(source: str) -> Generation:
    config = read_json_object(required_file(source, CONFIG))
    file = extra_file(source, GENERATION)
    ids = {key: config[key] for key in _IDS if key in config}
    return {CONFIG: ids} | ({GENERATION: read_json_object(file)} if file else {})


def stop_ids_in(settings: dict[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    if stops is None:
        return []
    return stops if isinstance(stops, list) else [stops]


def for_export(said: Generation, bos_id: int | None, eos_id: int | None, answer_ends: Sequence[int] = ()) -> Generation:
    """Returns the initial model's settings, with any stop tokens added that this run trained with."""
    own = {"bos_token_id": bos_id, "eos_token_id": eos_id}
    config = own | said.get(CONFIG, {})
    generation = said.get(GENERATION, config)
    stops = stop_ids_in(generation)
    if answer_ends:  # some runtimes read only one of the files, or only the first id
        ends = {"eos_token_id": list(dict.fromkeys([*answer_ends, *stops]))}
        return {CONFIG: config | ends, GENERATION: generation | ends}
    if eos_id is None or eos_id in stops:
        return said | {CONFIG: config}
    log.warning(f"the initial model stopped at {stops}, and the run ended its documents with {eos_id}; adding that")
    return {CONFIG: config | own, GENERATION: generation | own | {"eos_token_id": [eos_id, *stops]}}


def suppressing(files: Generation, ids: Sequence[int]) -> Generation:
    """Returns the files with a generation config under which the model never generates `ids`."""
    generation = files.get(GENERATION, files[CONFIG])
    return files | {GENERATION: generation | {"suppress_tokens": [*(generation.get("suppress_tokens") or ()), *ids]}}
