"""Reports progress from long work outside a training step, such as tokenizing and downloading. No torch.

The watchdog reads the count, so its limit applies between two pieces of such work, not to all of it.
"""

_pieces_done = 0
_step = 0


def note_progress() -> None:
    """Counts one finished piece of work. Any thread may call it. A retry or a wait is not progress."""
    global _pieces_done
    _pieces_done += 1


def pieces_done() -> int:
    return _pieces_done


def note_step(step: int) -> None:
    """Notes the training step that this rank begins."""
    global _step
    _step = step


def current_step() -> int:
    """Returns the training step that this rank began last, or 0 before the first."""
    return _step
