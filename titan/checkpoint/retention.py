"""Prunes a run's old checkpoints (`checkpoint.keep_latest_k`). Everything else in their folder is left alone."""

import logging
from contextlib import suppress
from pathlib import Path

from titan.checkpoint.manifest import MANIFEST_NAME, Checkpoint, Damaged, Manifest, open_checkpoint
from titan.checkpoint.store import BaseStore
from titan.runtime.remote import Url
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


class Retention:
    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._announced: set[int] = set()
        self._milestones: set[int] = set()  # remembered, so that a long run does not open them all after each save

    def prune(self, keep: int, run: Manifest, last_step: int) -> None:
        """Deletes all but the newest `keep` of the run's resumable checkpoints up to `last_step`. 0 keeps all.

        Milestones stay, and do not count.
        """
        own = self._resumable(run, last_step) if keep else {}
        if len(own) <= keep:
            return
        reasons = dict.fromkeys(_before_spikes([*own, *self._milestones], run), "it is the last before a loss spike")
        links = self._store.links()
        for step in list(own)[:-keep]:
            if reason := reasons.get(step) or _used_by_someone(own[step], links):
                if step not in self._announced:
                    log.info(f"checkpoint: keeping {own[step].folder}, because {reason}")
                self._announced.add(step)
            else:
                self._store.delete(step)

    def _resumable(self, run: Manifest, last_step: int) -> dict[int, Checkpoint]:
        """Returns the run's resumable checkpoints by step, without its milestones.

        A `step-N` that is a symlink is the user's, and is left out.
        """
        found = {}
        steps = [step for step in self._store.steps() if step <= last_step]
        self._milestones.intersection_update(steps)
        for step in steps:
            folder = self._store.path(step)
            if step in self._milestones or (isinstance(folder, Path) and folder.is_symlink()):
                continue
            with suppress(Damaged, InputError):
                checkpoint = open_checkpoint(folder)
                checkpoint.verify(contents=False)
                saved = checkpoint.manifest
                if saved.resumable and saved.series == run.series:
                    if _is_milestone(step, saved) or _is_milestone(step, run):
                        self._milestones.add(step)
                    else:
                        found[step] = checkpoint
        return found


def _is_milestone(step: int, manifest: Manifest) -> bool:
    """Whether the step is a milestone under the settings that `manifest` was saved with."""
    every = manifest.config["checkpoint"]["keep_every"]
    return bool(every and step) and step % every == 0


def _before_spikes(steps: list[int], run: Manifest) -> set[int]:
    """Returns the steps of the last checkpoints before each loss spike.

    The loss of step N is computed with the weights of step N - 1. Those may be the cause, so the checkpoint before them
    is kept too.
    """
    limits = [spike.step - distance for spike in run.loss_spikes for distance in (1, 2)]
    return {max((step for step in steps if step <= limit), default=-1) for limit in limits}


def _used_by_someone(checkpoint: Checkpoint, links: dict[Path, Path]) -> str | None:
    """Returns why a user may still want this checkpoint, or None."""
    folder = checkpoint.folder
    if isinstance(folder, Url):
        added = folder.files().keys() - {MANIFEST_NAME, *checkpoint.manifest.files}
        return f"titan did not write its {min(added)}" if added else None
    for link, target in links.items():
        if target.is_relative_to(folder.resolve()):
            return f"{link} points to it"
    files = [Path(name) for name in (MANIFEST_NAME, *checkpoint.manifest.files)]
    written = {*files, *(parent for file in files for parent in file.parents)}
    for path in sorted(folder.rglob("*")):
        if path.relative_to(folder) not in written:
            return f"titan did not write its {path.relative_to(folder)}"
    return None
