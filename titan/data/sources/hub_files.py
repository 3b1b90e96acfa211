"""Downloads single files of a repository on the Hugging Face hub. Offline, they come from the hub's cache."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from titan.runtime.progress import note_progress

log = logging.getLogger(__name__)


class HubError(Exception):
    """The hub did not give a file. The message has the cause and the remedy."""


class HubUnreachable(HubError):
    """The file is not in the cache, and the hub could not be asked whether it exists."""


def hub_file(repository: str, name: str) -> Path | None:
    """Returns the local path of a file, or None if the repository lacks it. Many ranks cause only one download."""
    path = _request(repository, name)
    return None if path is None else Path(path)


def hub_has(repository: str, name: str) -> bool:
    """Whether the file is in the cache or can be downloaded. It downloads nothing."""
    return cached_file(repository, name) is not None or _request(repository, name, dry_run=True) is not None


def cached_file(repository: str, name: str) -> Path | None:
    """Returns the path of a file in the hub's cache, or None. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def first_hub_file(repository: str, names: Sequence[str]) -> Path | None:
    """Returns the first of `names` that the repository has. Under HF_HUB_OFFLINE, the first that is cached."""
    for index, name in enumerate(names):
        try:
            if path := hub_file(repository, name):
                return path
        except HubUnreachable:
            cached = (cached_file(repository, other) for other in names[index + 1 :])
            if _is_offline() and (path := next(filter(None, cached), None)):
                return path
            raise
    return None


def hub_extras(repository: str, names: Sequence[str]) -> list[Path | None]:
    """Returns the paths of optional files, with None for each one that the repository lacks.

    A failed request raises, because it does not show that the file is missing. Under HF_HUB_OFFLINE, a file that is not
    in the cache counts as missing, as it does for transformers.
    """
    if _is_offline():
        return [cached_file(repository, name) for name in names]
    return [hub_file(repository, name) for name in names]


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def hub_folder(repository: str, folder: str) -> list[str]:
    """Lists the files in an optional folder of the repository. Offline, the list is empty."""
    from huggingface_hub import list_repo_tree

    try:
        return [] if _is_offline() else [entry.path for entry in list_repo_tree(repository, folder)]
    except Exception as error:
        if _http_status(error) != 404:
            log.warning(
                "could not list %s/%s (%s); only cached files of it are read", repository, folder, _first_line(error)
            )
        return []


def _request(repository: str, name: str, **options: Any) -> Any:
    """Returns the result of `hf_hub_download`, or None if the repository lacks the file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.utils import tqdm

    class ReportingBar(tqdm):
        """The client updates its progress bar as bytes arrive, also when the bar is not shown."""

        def update(self, n: float | None = 1) -> bool | None:
            note_progress()
            return super().update(n)

    try:
        return hf_hub_download(repository, name, tqdm_class=ReportingBar, **options)
    except LocalEntryNotFoundError as error:
        # A mirror answers with a bare 404, which the client reports as if the network were down.
        if _http_status(error.__cause__) == 404 or _is_cached_as_missing(repository, name):
            return None
        raise _not_cached_error(repository, name, error.__cause__ or error) from None
    except EntryNotFoundError:
        return None
    except Exception as error:  # the client's errors share no base class
        raise _request_error(name, error) from None


def _is_cached_as_missing(repository: str, name: str) -> bool:
    """Whether the cache remembers that the repository lacks the file. It then answers with a marker object."""
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(repository, name), str | None)


def _not_cached_error(repository: str, name: str, cause: BaseException) -> HubError:
    from huggingface_hub import constants

    if _http_status(cause) in (401, 403):
        return _request_error(name, cause)
    if constants.HF_HUB_OFFLINE:
        why, then = "HF_HUB_OFFLINE is set", ""
    else:
        why = f"{constants.ENDPOINT} cannot be reached ({_first_line(cause)})"
        then = "; once the cache has the whole repository, HF_HUB_OFFLINE=1 does without the hub"
    return HubUnreachable(
        f"{name} is not in the cache at {constants.HF_HUB_CACHE}, and {why}; run `hf download {repository}` on a "
        f"machine that has network access and shares that cache, or set HF_HUB_CACHE to a cache that has the file{then}"
    )


def _request_error(name: str, error: BaseException) -> HubError:
    from huggingface_hub import constants

    if _http_status(error) in (401, 403, 404):
        remedy = "check the name, and run `hf auth login` if the repository is gated or private"
    else:
        remedy = f"check the network, and that {constants.HF_HUB_CACHE} (HF_HUB_CACHE) is writable and has room"
    return HubError(f"the hub did not give {name} ({_first_line(error)}); {remedy}")


def _http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status, if the error is a server's answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
