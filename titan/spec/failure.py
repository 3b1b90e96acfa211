"""Why a job failed, as data. Code decides by `kind` and `ranks`; the message is only for people."""

import json
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Self

from titan.spec.secrets import redact

FailureKind = Literal[
    "bad_input",  # a setting, an argument or a file cannot be used
    "out_of_memory",
    "write_error",  # a disk is full or accepts no writes
    "not_finite",  # the loss or the gradient became NaN or infinite
    "loss_spike",  # the loss jumped, and `training.on_spike` stops the job or cannot roll it back
    "corruption",  # the same computation gave different bits
    "hang",  # the ranks made no progress within their timeout
    "rank_died",  # a process ended without a Python error, usually by a signal
    "node_lost",  # a whole node did not join, died or cannot be reached
    "timeout",  # the caller's limit for the whole launch ran out
    "interrupted",  # a signal asked the job to stop
    "error",  # any other error
]


@dataclass(frozen=True)
class Failure:
    """The cause of a failed job. It is stored in the run record, and passed between processes as JSON."""

    kind: FailureKind
    cause: str
    remedy: str = ""  # empty if none is known, or if `cause` already includes it
    ranks: Sequence[int] = ()  # all ranks at fault; empty if the fault is not that of particular ranks
    hosts: Sequence[str] = ()  # the hosts at fault, each once
    signal: int | None = None  # the signal that stopped the job or killed a rank, if known

    def __post_init__(self) -> None:
        # A failure must equal its copy from a record, which holds JSON lists and no credentials.
        object.__setattr__(self, "cause", redact(self.cause))
        object.__setattr__(self, "remedy", redact(self.remedy))
        object.__setattr__(self, "ranks", sorted(self.ranks))
        object.__setattr__(self, "hosts", list(dict.fromkeys(self.hosts)))

    def __str__(self) -> str:
        return self.message

    @property
    def message(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    @property
    def exit_code(self) -> int:
        if self.kind == "interrupted" and self.signal:
            return 128 + self.signal
        return 2 if self.kind == "bad_input" else 1

    @property
    def status(self) -> Literal["oom", "interrupted", "failed"]:
        """The `status` of a run record that ends with this failure."""
        if self.kind == "out_of_memory":
            return "oom"
        return "interrupted" if self.kind == "interrupted" else "failed"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def signal_name(number: int) -> str:
    """Returns "SIGKILL" for 9. Real-time signals have no name of their own."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def stopped_by(number: int) -> Failure:
    """Returns the failure of a job that a signal asked to stop."""
    return Failure("interrupted", f"stopped by {signal_name(number)}", signal=number)
