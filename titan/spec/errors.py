"""Errors that a user can act on. They are shown as one message, without a traceback."""

import errno
from collections.abc import Sequence

from titan.spec.failure import Failure, FailureKind
from titan.spec.secrets import redact

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class TitanError(Exception):
    """A run or a check failed. `failure` holds the reason as data, and `str(error)` is the message.

    Pass `remedy` separately if a caller may want to show the cause with a remedy of its own.
    """

    kind: FailureKind = "error"
    is_on_every_rank = False  # all ranks raise it at the same step, so they can still save a checkpoint together

    def __init__(
        self,
        *args: object,
        remedy: str = "",
        kind: FailureKind | None = None,
        ranks: Sequence[int] = (),
        hosts: Sequence[str] = (),
        signal: int | None = None,
    ) -> None:
        super().__init__(*args)
        self.remedy, self.ranks, self.hosts, self.signal = remedy, ranks, hosts, signal
        if kind is not None:
            self.kind = kind

    def __str__(self) -> str:
        return self.failure.message

    @property
    def cause(self) -> str:
        return redact(super().__str__())

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.cause, self.remedy, self.ranks, self.hosts, self.signal)

    @property
    def exit_code(self) -> int:
        return self.failure.exit_code


class DoesNotFit(TitanError):
    """A job is certain to run out of memory, so it fails like one that did."""

    kind: FailureKind = "out_of_memory"


class InputError(TitanError):
    """A setting, argument or file cannot be used."""

    kind: FailureKind = "bad_input"


class ConfigError(InputError):
    """A setting is unknown, is out of range, or conflicts with another."""


class WriteError(TitanError, OSError):
    """A file cannot be written. Its arguments are those of an `OSError`: the errno, its description and the path."""

    kind: FailureKind = "write_error"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        has_no_room = self.errno in DISK_FULL_ERRNOS
        self.remedy = "make room there, or choose another place" if has_no_room else "choose another place"

    @property
    def cause(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


def error_from(failure: Failure) -> TitanError:
    """Returns the error that carries `failure`, for example one that another process reported."""
    error_type = InputError if failure.kind == "bad_input" else TitanError
    return error_type(
        failure.cause,
        remedy=failure.remedy,
        kind=failure.kind,
        ranks=failure.ranks,
        hosts=failure.hosts,
        signal=failure.signal,
    )
