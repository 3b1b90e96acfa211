"""Saves a run's checkpoints: synchronously, or asynchronously from a copy in host memory while training goes on."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from titan.checkpoint.manifest import TOKENIZER_FOLDER, Checkpoint, Checksum, Damaged, Manifest, checksum_of
from titan.checkpoint.retention import Retention
from titan.checkpoint.tensors import DTYPES, Piece, write_pieces
from titan.data.sft.templates import templates_in
from titan.spec.errors import TitanError
from titan.spec.history import History
from titan.train.resume.start import Start, saving_store
from titan.train.resume.state import buffer_pieces, describe, moment_pieces, random_pieces, weight_pieces
from titan.train.trainer import Trainer

log = logging.getLogger(__name__)


class Saver:
    """Every rank must make the same calls. At most one save is in progress."""

    def __init__(self, trainer: Trainer, start: Start, run_id: str) -> None:
        self.series = start.resumed.manifest.series if start.resumed else run_id
        self._trainer, self._settings = trainer, trainer.config.checkpoint
        self._store = saving_store(trainer.config, run_id)
        # A run on text passes on its initial weights' chat template. Read it now: their folder may be pruned later.
        learnt = start.trained and start.trained.folder / TOKENIZER_FOLDER
        self._learnt_templates = templates_in(learnt, str(learnt)) if learnt and learnt.is_dir() else None
        self._retention = Retention(self._store)
        self._run_id, self._start = run_id, start
        self._newest, self._has_saved = trainer.step, False
        # Collectives from the writing thread would interleave with those of training on any shared group.
        self._group = dist.new_group(backend="gloo", timeout=trainer.world.timeout, group_desc="checkpoint")
        self._writers = replace(trainer.world, host_group=self._group)
        self._pending: Future[None] | None = None
        self._pinned: dict[str, Tensor] = {}

    def due(self, step: int, last: bool) -> bool:
        return last or bool(self._settings.enable and step % self._settings.interval == 0)

    def save(self, last: bool, history: History) -> None:
        """Saves the current step. A launch's last save has nothing to overlap with, so it is always synchronous."""
        self.wait()
        trainer = self._trainer
        pieces = weight_pieces(trainer)
        is_finished = trainer.step == trainer.config.training.steps
        resumable = bool(self._settings.enable) and not (self._settings.last_save_model_only and is_finished)
        if resumable:
            pieces |= moment_pieces(trainer)
        self._require_finite(pieces, resumable)
        if trainer.world.rank == 0:  # buffers may differ between ranks, and may rightly hold infinities
            pieces |= buffer_pieces(trainer)
        if resumable:
            pieces |= random_pieces(trainer)
        manifest = describe(trainer, self.series, self._start, resumable)
        manifest = manifest.model_copy(update={"saved_by": self._run_id, **dict(history)})
        if last or self._settings.async_mode == "disabled":
            self._write(pieces, manifest, last)
        else:
            thread = ThreadPoolExecutor(1, "checkpoint")
            self._pending = thread.submit(self._write, self._copied(pieces), manifest, last)
            thread.shutdown(wait=False)

    def went_back_to(self, step: int) -> None:
        """Notes that the run has loaded its checkpoint of `step` again. The next save sets the later ones aside."""
        self.wait()
        self._newest = step

    def poll(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _require_finite(self, pieces: dict[str, Piece], resumable: bool) -> None:
        """Refuses to save NaN. The loss would show it only a step later, after this save could have replaced a good
        one.
        """
        dtype = self._stored_dtype(resumable)
        ends = (value for piece in pieces.values() if piece.values.numel() for value in piece.values.aminmax())
        extremes = [value.to(dtype=dtype).float() for value in ends]
        if self._trainer.world.max(int(bool(extremes) and not torch.stack(extremes).isfinite().all())):
            remedy = "lower optimizer.lr" + ("" if resumable else ", or use a wider checkpoint.export_dtype")
            raise TitanError(
                f"step {self._trainer.step} is not saved: it holds NaN or infinite values",
                remedy=remedy,
                kind="not_finite",
            )

    def _stored_dtype(self, resumable: bool) -> torch.dtype | None:
        return None if resumable else DTYPES[self._settings.export_dtype]

    def _copied(self, pieces: dict[str, Piece]) -> dict[str, Piece]:
        if self._settings.async_mode == "async":
            return {name: piece._replace(values=piece.values.to("cpu", copy=True)) for name, piece in pieces.items()}
        for name, (values, *_) in pieces.items():
            if name not in self._pinned:  # pinning is slow, so the buffers stay
                self._pinned[name] = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
            self._pinned[name].copy_(values, non_blocking=True)
        torch.cuda.synchronize()
        return {name: piece._replace(values=self._pinned[name]) for name, piece in pieces.items()}

    def _write(self, pieces: dict[str, Piece], manifest: Manifest, last: bool) -> None:
        began, step, first = time.perf_counter(), manifest.step, self._trainer.world.rank == 0
        problem, keep = None, self._settings.keep_latest_k
        # Only the next step's loss shows whether a checkpoint is good, so the one before it stays until the next save.
        if first and keep == 1 and self._has_saved:
            self._prune(1, manifest)
        try:
            own = write_pieces(pieces, self._store.hidden(step), self._group, self._stored_dtype(manifest.resumable))
            files = {name: checksum for each in self._writers.gather(own) for name, checksum in each.items()}
            if first:
                self._publish(manifest, files)
                self._prune(2 if keep == 1 and not last else keep, manifest)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            if not isinstance(cause, OSError):  # not a disk problem, so show its traceback
                raise
            problem = f"rank {rank}: {_reason(cause)}"
        except (OSError, Damaged) as error:
            problem = _reason(error)
        if problem and first:
            self._store.discard(step)
        if problem := next(filter(None, self._writers.gather(problem)), None):
            raise TitanError(
                f"could not save step {step} in {self._store.folder} ({problem}); earlier checkpoints are unharmed. "
                "Make sure that the folder has room and that every node shares it, then run again"
            )
        size = sum(checksum.size for checksum in files.values()) / 2**20
        saved = f"{self._store.path(step)} ({size:,.1f} MiB in {time.perf_counter() - began:.1f} s)"
        log.info(f"checkpoint: saved {saved}" if self._settings.enable else f"weights: kept in {saved}")

    def _publish(self, manifest: Manifest, files: dict[str, Checksum]) -> None:
        folder = self._store.hidden(manifest.step)
        if tokenizer := self._trainer.corpus.tokenizer:
            tokenizer.save(folder / TOKENIZER_FOLDER)
            if templates := self._trainer.corpus.templates or self._learnt_templates:
                templates.save(folder / TOKENIZER_FOLDER)
            for path in filter(Path.is_file, (folder / TOKENIZER_FOLDER).rglob("*")):
                files[path.relative_to(folder).as_posix()] = checksum_of(path)
        manifest = manifest.model_copy(update={"files": files})
        manifest.write(folder)
        Checkpoint(folder, manifest).verify(contents=False)  # another node may have written to a disk of its own
        self._store.set_aside(self._newest, self._run_id)
        self._store.publish(manifest.step)
        self._newest, self._has_saved = manifest.step, True

    def _prune(self, keep: int, run: Manifest) -> None:
        try:
            self._retention.prune(keep, run, self._newest)
        except OSError as error:
            log.warning(f"could not delete an old checkpoint in {self._store.folder}: {error}")


def _reason(error: BaseException) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
