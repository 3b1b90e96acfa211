"""The config keys that name files and folders. Some also accept the URL of an object store."""

import os
import re
from typing import Any

from titan.spec.errors import ConfigError
from titan.spec.key_types import as_list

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
    "lora.initial_load_path",
    "lora.base_path",
)
URL_PATHS = (
    "checkpoint.folder",
    "checkpoint.initial_load_path",
    "lora.initial_load_path",
    "lora.base_path",
    "model.hf_assets_path",
    "model.tokenizer_path",
    "training.dataset_path",
    "training.mixture",
    "validation.dataset_path",
)
S3 = "s3://"
_BUCKET_AND_KEY = re.compile(r"[\w.-]+(/.*)?")
_WEIGHT = re.compile(r"\s*[\d.]+\s*:\s*")
# `Path` collapses the two slashes of a URL into one. An entry of a mixture starts with its weight.
_URL = re.compile(r"(?:^|[:,\[\"'])\s*([A-Za-z][A-Za-z0-9+.-]+://|(?:s3a?|gc?s|az|abfss?|hdfs|hf|https?|file):/)")


def is_url(path: str) -> bool:
    """Whether a setting names a place in an object store."""
    return path.startswith(S3)


def refuse_bad_url(name: str, path: str) -> None:
    """Refuses any URL but `s3://BUCKET/KEY`. A local path passes."""
    if not is_url(path):
        if _URL.search(path):
            raise ConfigError(
                f"{name} is the URL {path}, and titan reads only local paths and {S3}BUCKET/KEY; mount that storage, "
                "or name its S3 endpoint in AWS_ENDPOINT_URL. For the Hugging Face hub, give the name as OWNER/NAME"
            )
    elif not _BUCKET_AND_KEY.fullmatch(path.removeprefix(S3)) or not {".", ".."}.isdisjoint(path.split("/")):
        # The message leaves out the value, which may hold a secret key.
        raise ConfigError(
            f"{name} should have the form {S3}BUCKET/KEY, with no host, credentials or `..`; give those in "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def refuse_url(name: str, value: object) -> None:
    """Refuses a URL. Used as a path, `s3://bucket/run` would create a local folder called `s3:`."""
    for text in map(str, value if isinstance(value, list | tuple) else [value]):
        if _URL.search(text):
            raise ConfigError(
                f"{name} is the URL {text}, and must be a local path; mount that storage or copy "
                "the files, and give the path. For the Hugging Face hub, give the name as OWNER/NAME"
            )


def settle_paths(settings: dict[str, Any]) -> None:
    """Checks URLs, and expands `~` in output folders, since no shell does that for a job file."""
    for key in (*WRITTEN_PATHS, *READ_PATHS):
        value = settings.get(key, "")
        if key not in URL_PATHS:
            refuse_url(key, value)
        elif key == "training.mixture":
            for entry in map(str, value if isinstance(value, list | tuple) else as_list(str(value))):
                weight = _WEIGHT.match(entry)
                refuse_bad_url(key, entry[weight.end() :] if weight else entry)
        else:
            refuse_bad_url(key, str(value))
    if is_url(str(settings.get("checkpoint.folder"))):  # an upload takes too long to wait for
        settings.setdefault("checkpoint.async_mode", "async")
    for key in WRITTEN_PATHS:
        if isinstance(path := settings.get(key), str):
            settings[key] = os.path.expanduser(path)
