"""Reports progress from long work outside a training step, such as tokenizing and downloading. No torch.

The watchdog reads the count, so its limit applies between two pieces of such work, not to all of it. A
launcher that restarts the job reads the step, so that it knows where a killed rank was.
"""

import os
import struct
from pathlib import Path

FINISHED = -1  # in place of a step: the job has ended well
_STEPS = struct.Struct("qq")  # the first step that a rank began, and the last
SLOT_BYTES = _STEPS.size

_pieces_done = 0
_first_step = 0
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
    _step_slot = descriptor, local_rank * SLOT_BYTES


def note_step(step: int) -> None:
    """Notes the training step that this rank begins."""
    global _first_step
    if _step_slot is not None:
        _first_step = _first_step or step
        os.pwrite(_step_slot[0], _STEPS.pack(_first_step, step), _step_slot[1])


def read_steps(path: Path) -> list[tuple[int, int]]:
    """Returns the first and the last step of each rank of this node. Both are 0 before the first."""
    return list(_STEPS.iter_unpack(path.read_bytes()))
