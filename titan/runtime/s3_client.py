"""Creates the s3fs client, and sorts its errors into missing objects, bad input and outages. `url` is for messages."""

import os
import threading
from functools import cache
from typing import Any

from titan.spec.errors import InputError, TitanError
from titan.spec.secrets import redact

ATTEMPT_TIMEOUT_S = 60  # for one attempt that gets no answer
_TRANSIENT_CODES = {"RequestTimeout", "OperationAborted", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_ACCESS = "check the AWS credentials, their permissions, the region and AWS_ENDPOINT_URL"


class StoreUnavailable(TitanError):
    """The store cannot be reached, or keeps answering with errors of its own."""


_connecting = threading.Lock()


def file_system_for(url: object) -> Any:
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    try:
        with _connecting:
            return _connect(os.getpid(), settings)
    except ImportError as error:
        raise InputError(
            f"{url} needs {error.name}, which titan's `s3` extra brings; run `pip install s3fs tenacity`"
        ) from None


@cache
def _connect(_process: int, _settings: object) -> Any:
    """Returns a client. It does not survive a fork, and reads the environment once, so the arguments name those."""
    import fsspec.config
    import s3fs
    import tenacity  # noqa: F401

    # The libraries' own retries are turned off, or they would multiply with titan's. Checksums that S3 does not
    # require are refused by several other stores.
    options = {
        "retries": {"total_max_attempts": 1},
        "read_timeout": ATTEMPT_TIMEOUT_S,
        "max_pool_connections": 32,
        "request_checksum_calculation": "when_required",
        **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
    }
    files = s3fs.S3FileSystem(config_kwargs=options, use_listings_cache=False, skip_instance_cache=True)
    files.retries = 1
    return files


def classify_error(error: Exception, url: object) -> Exception:
    """Returns the error to raise for one of s3fs. It decides by types, status codes and S3's error codes."""
    from aiohttp import ClientError as TransportError
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    answer = next((one.response for one in (error, error.__cause__) if isinstance(one, boto.ClientError)), None)
    if answer is not None:
        status, code = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 500), answer["Error"].get("Code")
        if code == "NoSuchBucket":
            return InputError(f"the bucket of {url} does not exist; create it, or check its name and AWS_ENDPOINT_URL")
        if code in ("NoSuchKey", "NoSuchUpload"):
            return FileNotFoundError(f"{url} is missing")
        # A copy can fail after the store has sent the status 200.
        if status >= 500 or status in (200, 408, 429) or code in _TRANSIENT_CODES:
            return StoreUnavailable(f"the store of {url} answers with error {status} ({code})")
        return InputError(f"the store refuses access to {url} with error {status} ({code}); {_ACCESS}")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{url} is missing")
    broken = (OSError, TransportError, ResponseParserError, boto.ConnectionError, boto.HTTPClientError)
    incomplete = (boto.IncompleteReadError, boto.FlexibleChecksumError, boto.CredentialRetrievalError)
    if isinstance(error, broken + incomplete):
        return StoreUnavailable(f"the store of {url} cannot be reached ({str(error) or type(error).__name__})")
    if isinstance(error, boto.BotoCoreError | ValueError):  # such as no credentials, or a malformed endpoint
        return InputError(f"cannot use {url} ({redact(str(error))}); {_ACCESS}")
    return error
