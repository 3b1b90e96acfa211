"""The config keys that name files and folders. They accept only local paths."""

import os
import re
from typing import Any

from titan.spec.errors import ConfigError

WRITTEN_PATHS = (
    "job.dump_folder",
    "checkpoint.folder",
    "metrics.save_tb_folder",
    "profiling.save_traces_folder",
    "profiling.save_memory_snapshot_folder",
)
READ_PATHS = (
    "model.hf_assets_path",
    "model.tokenizer_path",
    "training.dataset",
    "training.dataset_path",
    "training.mixture",
    "training.chat_template",
    "validation.dataset",
    "validation.dataset_path",
    "checkpoint.initial_load_path",
)
# `Path` collapses the two slashes of a URL into one. An entry of a mixture starts with its weight.
_URL = re.compile(r"(?:^|[:,\[\"'])\s*([A-Za-z][A-Za-z0-9+.-]+://|(?:s3a?|gc?s|az|abfss?|hdfs|hf|https?|file):/)")


def refuse_url(name: str, value: object) -> None:
    """Refuses a URL. Used as a path, `s3://bucket/run` would create a local folder called `s3:`."""
    for text in map(str, value if isinstance(value, list | tuple) else [value]):
        if _URL.search(text):
            raise ConfigError(
                f"{name} is the URL {text}, and titan reads and writes only local paths; mount that storage or copy "
                "the files, and give the path. For the Hugging Face hub, give the name as OWNER/NAME"
            )


def settle_paths(settings: dict[str, Any]) -> None:
    """Refuses URLs, and expands `~` in output folders, since no shell does that for a job file."""
    for key in (*WRITTEN_PATHS, *READ_PATHS):
        refuse_url(key, settings.get(key, ""))
    for key in WRITTEN_PATHS:
        if isinstance(path := settings.get(key), str):
            settings[key] = os.path.expanduser(path)
