"""What the launchers of a job tell each other, and the plan that they agree on. No torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from titan.spec.failure import Failure, FailureKind
from titan.spec.record import RunRecord

NEVER_RETRIED = ("bad_input", "loss_spike")
# Takes the number of nodes, and whether it is the job's first launch. Returns what each rank calls, which is pickled.
WorkFor = Callable[[int, bool], Callable[[], int]]


@dataclass(frozen=True)
class Policy:
    max_restarts: int
    node_counts: Sequence[int]  # the numbers of nodes that fit the job's layout and global batch, in rising order

    @property
    def is_elastic(self) -> bool:
        return len(self.node_counts) > 1

    def nodes_to_use(self, available: int) -> int:
        """Returns how many of the `available` nodes the job can use, or 0 if they are too few."""
        return max((count for count in self.node_counts if count <= available), default=0)


@dataclass(frozen=True)
class RestartingJob:
    """What one node's launcher is asked to run."""

    policy: Policy
    nproc: int
    node_rank: int
    endpoint: str | None  # None in a job of one node
    dump_folder: str
    record: RunRecord  # the record of a launch that fails before its ranks have written one
    init_timeout_s: float
    train_timeout_s: float
    check_files: Callable[[], None]  # raises if this node lacks the job's data or tokenizer
    refusal: Failure | None = None  # why this node cannot run the job; it only stays to tell the others


class Member(BaseModel):
    """One node's launcher."""

    id: str  # a node that is started again gets a new one
    host: str
    address: str
    port: int  # where it answers probes
    node_rank: int  # as the user gave it; the launch numbers its nodes in this order
    nproc: int


class LaunchEnd(BaseModel):
    """How a launch ended."""

    launch: str
    failure: Failure | None  # None if it reached the last step
    step: int = 0  # the step that was under way, or 0 before the first
    first_step: int = 0  # the one after its checkpoint, or 0 if it did not get that far
    is_planned: bool = False  # it saved and stopped in order to take a node back


class Fault(BaseModel):
    kind: FailureKind
    step: int
    first_step: int
    nodes: list[str]  # the ids of those at fault


class LaunchPlan(BaseModel):
    """The next launch, and all that the job remembers. Every launcher keeps a copy, so it outlives any node."""

    number: int = 0
    job: str = ""  # the id of the job's first launch
    launch: str = ""  # empty if there is none, because the job has ended or has too few nodes
    made_at: str = ""
    nodes: list[Member] = []
    store_port: int = 0  # of the launch's store, on its first node
    restarts: int = 0
    nproc: int = 0
    proven: list[str] = []  # the ids of the nodes of the last launch that reached a step
    faults: list[Fault] = []
    wanted_above: int = 0  # if the job stopped to take a node back: how many nodes it had then
    futile_stops: int = 0  # how many such stops in a row gained no node
    cause: Failure | None = None  # why the launch before this one ended
    left_out: dict[str, Failure] = {}  # the nodes that must leave the job now, by id, with the reason
    cut_off: list[str] = []  # the ids of the nodes that the others cannot reach
    contacts: list[Member] = []  # a few of those others
    has_ended: bool = False
    verdict: Failure | None = None  # why the job has ended, if not at its last step


class NodeReport(BaseModel):
    """What one launcher knows before a launch."""

    member: Member
    plan: LaunchPlan  # the last that it has seen
    outcome: LaunchEnd | None = None
    store_port: int = 0
    unreachable: list[str] = []
    signal: int | None = None  # it was told to stop
    refusal: Failure | None = None  # why it cannot run the job
    missing_files: Failure | None = None  # what it cannot read any more
