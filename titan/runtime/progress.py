"""Reports progress from long work outside a training step, such as tokenizing and downloading. No torch.

The watchdog reads the count, so its limit applies between two pieces of such work, not to all of it. A
launcher that restarts the job reads the step, so that it knows where a killed rank was.
"""

import os
import struct
from pathlib import Path

FINISHED = -1  # in place of a step: the job has ended well
_STEP = struct.Struct("q")

_pieces_done = 0
_step_slot: tuple[int, int] | None = None  # a file descriptor and an offset


def note_progress() -> None:
    """Counts one finished piece of work. Any thread may call it. A retry or a wait is not progress."""
    global _pieces_done
    _pieces_done += 1


def pieces_done() -> int:
    return _pieces_done


def share_steps(descriptor: int, local_rank: int) -> None:
    """Makes `note_step` write to this rank's place in an open file."""
    global _step_slot
    _step_slot = descriptor, local_rank * _STEP.size


def note_step(step: int) -> None:
    """Notes the training step that this rank begins."""
    if _step_slot is not None:
        os.pwrite(_step_slot[0], _STEP.pack(step), _step_slot[1])


def read_step(path: Path, local_rank: int) -> int:
    return int(_STEP.unpack_from(path.read_bytes(), local_rank * _STEP.size)[0])
