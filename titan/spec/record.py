"""`run.json`: the one record that every launch writes. `docs/records.md` lists its fields."""

import json
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from titan.spec.errors import InputError
from titan.spec.failure import Failure
from titan.spec.files import parse_format, read_json, write_atomically
from titan.spec.record_fields import Applied, Summary, WindowRow
from titan.spec.secrets import redact_values
from titan.spec.stand_in import only_counts

FORMAT_VERSION = 1
RECORD_NAME = "run.json"
REMEDY = "repeat that launch or remove the file"
VALIDATION = "validation"  # the kind of `titan validate`'s records
RUN_ID_VARIABLE = "TITAN_RUN_ID"  # how a launcher tells its workers the id that it chose
JOB_ID_VARIABLE = "TITAN_JOB_ID"  # in a job that restarts: the id of its first launch
LAUNCH_NUMBER_VARIABLE = "TITAN_LAUNCH_NUMBER"  # in such a job: it grows with each launch

Status = Literal["running", "ok", "failed", "oom", "interrupted", "skipped"]
# A stored record opens whole, whichever keys it has. The types are for the code that fills and reads one.
_ANY_KEYS = GetPydanticSchema(lambda _type, handler: handler(dict[str, Any]))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_run_id() -> str:
    """Returns an id that sorts by time, and is unique among the launches that share a folder."""
    return f"{datetime.now(UTC).strftime('%Y%m%d-%H%M%S-%f')[:-3]}-{secrets.token_hex(2)}"


def time_of_run_id(run_id: str) -> float:
    """Returns when the id was made, in seconds since 1970."""
    return datetime.strptime(run_id.rpartition("-")[0], "%Y%m%d-%H%M%S-%f").replace(tzinfo=UTC).timestamp()


def run_folder(dump_folder: str, run_id: str) -> Path:
    return Path(dump_folder) / "runs" / run_id


def record_path(dump_folder: str, run_id: str) -> Path:
    return run_folder(dump_folder, run_id) / RECORD_NAME


class RunRecord(BaseModel):
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="null")

    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=new_run_id)
    kind: str = "train"
    status: Status = "running"
    error: str | None = None  # the message of `failure`, or why the run was skipped
    failure: Failure | None = None  # missing in a run that did not fail, and in older records
    simulated: bool = False
    stand_in: bool = False  # it ran on the stand-in GPU
    started_at: str = Field(default_factory=now)
    finished_at: str | None = None
    command: list[str] = []
    config: dict[str, Any] = {}
    applied: Annotated[Applied, _ANY_KEYS] = {}
    environment: dict[str, Any] = {}
    summary: Annotated[Summary, _ANY_KEYS] = {}
    windows: list[Annotated[WindowRow, _ANY_KEYS]] = []

    @model_validator(mode="after")
    def _stand_in_is_simulated(self) -> Self:
        """Marks a stand-in GPU's record as simulated, so that releases without `stand_in` also refuse it."""
        self.simulated |= self.stand_in
        return self

    @model_serializer(mode="wrap")
    def _without_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out two optional fields, so that a record without them is written as it was read."""
        return {key: value for key, value in serialize(self).items() if value or key not in ("stand_in", "failure")}

    def drop_measurements(self) -> None:
        """Marks a training or microbenchmark run as the stand-in GPU's, and keeps only what is true there."""
        self.simulated = self.stand_in = True
        self.summary, self.windows = only_counts(self.summary), [only_counts(window) for window in self.windows]

    def finish(self, status: Status, error: str | None = None) -> None:
        self.status, self.error, self.finished_at = status, error, now()

    def fail(self, failure: Failure) -> None:
        """Finishes the record with `failure`, from which its status and its error message follow."""
        self.finish(failure.status, failure.message)
        self.failure = failure

    def write(self, path: Path) -> None:
        """Writes strict JSON, with NaN as null. Each window takes one line."""
        data = redact_values(json.loads(self.model_dump_json()))
        windows = ",\n".join(f"    {json.dumps(window)}" for window in data.pop("windows"))
        head = json.dumps(data, indent=2).removesuffix("\n}")
        write_atomically(path, f'{head},\n  "windows": [\n{windows}\n  ]\n}}\n')


def read_record(path: str | Path) -> RunRecord:
    path = Path(path, RECORD_NAME) if Path(path).is_dir() else Path(path)
    return parse_record(read_json(path, REMEDY), path)


def read_logged_windows(folder: Path) -> list[WindowRow]:
    """Returns the log windows in a launch's `metrics.jsonl`. A launch that was killed has them nowhere else."""
    rows = []
    with suppress(OSError):
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # the kill may have cut the last line
                if isinstance(row := json.loads(line), dict):
                    rows.append(cast(WindowRow, row))
    return rows


def parse_record(data: Any, path: Path) -> RunRecord:
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no format_version, so it is not a run record", remedy="point to a run.json")
    return parse_format(RunRecord, FORMAT_VERSION, redact_values(data), path, REMEDY)
