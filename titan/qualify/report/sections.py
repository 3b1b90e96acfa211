"""The section on clusters in the output of `titan report`."""

from collections.abc import Sequence
from pathlib import Path

from titan.qualify.report import machine_tables, qualification
from titan.report.document import Block, Heading
from titan.spec.record import RunRecord


def cluster_section(records: Sequence[tuple[Path, RunRecord]]) -> list[Block]:
    """Lists the verdict of every qualification, and shows the newest record of each kind in full."""
    qualifications = [(path, record) for path, record in records if record.kind == "qualification"]
    blocks: list[Block] = []
    if len(qualifications) > 1:
        blocks.append(qualification.overview(qualifications))
    newest_by_kind = {record.kind: (path, record) for path, record in records}
    for path, record in newest_by_kind.values():
        blocks.append(Heading(f"{path}, of {record.started_at[:10]}", 3))
        if record.kind == "qualification":
            blocks += qualification.summary_blocks(record)
        else:
            blocks += machine_tables.as_blocks(record, maps=True)
    return blocks
