"""Converts a trainer's state to the pieces and manifest of a checkpoint, and restores it from them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from titan.checkpoint.manifest import Checkpoint, Identity, Manifest
from titan.checkpoint.tensors import Piece, TensorReader
from titan.data.corpus import Corpus, changed_phase
from titan.data.open_split import open_corpus
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.config import Model
from titan.spec.errors import ConfigError, InputError
from titan.spec.load import changed
from titan.spec.lora import is_factor
from titan.spec.secrets import redact_values
from titan.spec.shapes import DecoderShape
from titan.spec.spike import LeftOut, batch_gaps
from titan.train.loaders import host_peers
from titan.train.resume.lora_state import base_pieces, identify_base, load_base, load_peft_adapter, merge_checkpoint
from titan.train.resume.lr_jump import describe_lr_jump
from titan.train.resume.matching import (
    check_tokenizer,
    holdout_of,
    holds_out_more,
    names_same_data,
    trained_holdout_error,
)
from titan.train.resume.start import CHANGEABLE_ON_RESUME, Start, is_finished, require_resumable
from titan.train.trainer import Evaluator, Trainer
from titan.workloads.hf.generation import stop_ids_in
from titan.workloads.hf.weights import load_hf_weights

log = logging.getLogger(__name__)

_NOT_OF_A_MODEL = ("hf_assets_path", "tokenizer_path", "vocab_size")


def weight_pieces(trainer: Evaluator) -> dict[str, Piece]:
    """Returns the weights that a checkpoint holds: under LoRA, only the adapters."""
    weights = trainer.weights().items()
    return {f"model.{name}": Piece.of(one) for name, one in weights if is_factor(name) or not trainer.workload.lora}


def buffer_pieces(trainer: Evaluator) -> dict[str, Piece]:
    buffers = {} if trainer.workload.lora else trainer.buffers()
    return {f"model.{name}": Piece.of(buffer) for name, buffer in buffers.items()}


def moment_pieces(trainer: Trainer) -> dict[str, Piece]:
    return {f"optimizer.{name}": Piece.of(moment) for name, moment in trainer.moments().items()}


def random_pieces(trainer: Trainer) -> dict[str, Piece]:
    world, states = trainer.world, {"cpu": torch.get_rng_state()}
    if world.device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(world.device)
    return {f"random.{world.rank}.{kind}": Piece.of(state) for kind, state in states.items()}


def describe(trainer: Trainer, series: str, start: Start, resumable: bool) -> Manifest:
    """Returns the manifest for the trainer's state. The learning rate follows from `step`, and the optimizer's step
    count from `step` and the skipped updates.
    """
    return Manifest(
        step=trainer.step,
        tokens_seen=trainer.tokens_seen,
        resumable=resumable,
        series=series,
        shape=trainer.workload.shape,
        context_length=max(start.context_length, trainer.layout.seq_len),
        global_batch_size=trainer.layout.global_batch_size,
        ranks=trainer.world.size,
        data=Identity(trainer.corpus.description, trainer.corpus.fingerprint),
        tokenizer=_tokenizer(trainer),
        data_position=trainer.loader.state_dict(),
        config=trainer.config.model_dump(mode="json"),
        generation=start.generation,
        stop_ids=list(trainer.corpus.stop_ids) or (start.trained.manifest.stop_ids if start.trained else []),
        model_code=trainer.workload.code,
        lora=trainer.workload.lora,
        base=trainer.base,
    )


def restore(trainer: Trainer, start: Start) -> None:
    """Loads what `start` says into a new trainer: a whole checkpoint, initial weights, or nothing."""
    for notice in start.notices:
        log.warning(notice)
    if start.resumed:
        _resume(trainer, start, start.resumed)
        return
    if start.initial or start.adapter:
        load_initial(trainer, start, trainer.corpus.tokenizer)
    if isinstance(start.initial, Checkpoint):
        log.info(f"checkpoint: starting a new run from the weights of {start.initial.folder}")
    if start.initial:
        _warn_of_new_marker(trainer.corpus, start)
    if trainer.workload.lora and trainer.base is None and trainer.config.saves:
        trainer.base = identify_base(trainer, start.initial or trainer.config.debug.seed)


def _warn_of_new_marker(corpus: Corpus, start: Start) -> None:
    """Warns if the answers end with a chat token that the base model has never been trained to stop at."""
    if not (corpus.stop_ids and corpus.tokenizer):
        return
    known = [corpus.tokenizer.eos_id, *(one for said in start.generation.values() for one in stop_ids_in(said))]
    known += start.initial.manifest.stop_ids if isinstance(start.initial, Checkpoint) else []
    if corpus.stop_ids[0] not in known:
        log.warning(
            f"the initial model does not stop at {corpus.tokenizer.decode(corpus.stop_ids[:1])!r}, which ends these "
            'answers, and may not learn to in a short run; training.chat_template="plain" ends them with its own EOS'
        )


def load_initial(target: Evaluator, start: Start, tokenizer: Tokenizer | None) -> None:
    if tokenizer and start.initial:
        host_peers(target.world).on_rank_zero(lambda: check_tokenizer(start, tokenizer))
    if isinstance(start.initial, Checkpoint):
        _check_holdout(target, start.initial)
        _load_weights_of(start.initial, target, start)
    elif start.initial:
        assert isinstance(target.workload.shape, DecoderShape)
        load_hf_weights(start.initial, target.workload.shape, base_pieces(target))
    if start.adapter:
        load_peft_adapter(target, start.adapter)
    _finish_loading(target)


def _load_weights_of(checkpoint: Checkpoint, target: Evaluator, start: Start) -> None:
    if start.base is None:
        _fill(checkpoint, target, "model.", {f"model.{name}": piece for name, piece in base_pieces(target).items()})
        return
    load_base(target, checkpoint, start.base)
    if target.workload.lora:
        _fill(checkpoint, target, "model.", weight_pieces(target))
    else:
        merge_checkpoint(target, checkpoint)


def _check_holdout(target: Evaluator, checkpoint: Checkpoint) -> None:
    """Refuses a holdout that the checkpoint was trained on.

    Data under another path is recognized by its fingerprint.
    """
    config = target.config
    if not holds_out_more(config, checkpoint):
        return
    as_then = changed(config, {"validation.holdout": holdout_of(checkpoint)})
    corpus = open_corpus(as_then, target.workload.shape.vocab_size, "train", host_peers(target.world))
    if names_same_data(config, checkpoint) or corpus.fingerprint == checkpoint.manifest.data.fingerprint:
        raise trained_holdout_error(config, checkpoint)


def _finish_loading(target: Evaluator) -> None:
    # Ranks download and read at their own pace. They meet in the host group, because only that has no timeout.
    target.world.barrier()
    target.model.weights_changed()


def load_state(trainer: Trainer, checkpoint: Checkpoint, left_out: Sequence[LeftOut]) -> None:
    """Puts the trainer into the state that its run saved. The data goes on without the batches in `left_out`."""
    saved = checkpoint.manifest
    trainer.loader.load_state_dict(saved.data_position, saved.step, batch_gaps(left_out))
    require_resumable(checkpoint, trainer.config)
    trainer.step, trainer.tokens_seen = saved.step, saved.tokens_seen
    trainer.skipped_steps = sum(one.action == "skip" and one.step <= saved.step for one in left_out)
    reader = TensorReader(checkpoint)
    _fill(checkpoint, trainer, "model.", weight_pieces(trainer) | buffer_pieces(trainer))
    if saved.resumable:
        _fill(checkpoint, trainer, "optimizer.", moment_pieces(trainer))
    if saved.resumable and trainer.world.rank < saved.ranks:  # a new rank keeps its own seed, and so its own dropout
        random = f"random.{trainer.world.rank}"
        torch.set_rng_state(reader.read(f"{random}.cpu"))
        if trainer.world.device.type == "cuda" and f"{random}.cuda" in reader:
            torch.cuda.set_rng_state(reader.read(f"{random}.cuda"), trainer.world.device)
    _finish_loading(trainer)


def _resume(trainer: Trainer, start: Start, checkpoint: Checkpoint) -> None:
    saved = checkpoint.manifest
    if differences := _differences(trainer, saved):
        raise InputError(
            f"cannot resume from {checkpoint.folder}, which belongs to another run: {'; '.join(differences)}. Set that "
            "back, or choose another job.dump_folder (checkpoint.initial_load_path can load its weights if they fit)"
        )
    if change := changed_phase(saved.data_position.get("phases", []), trainer.corpus, saved.step):
        raise ConfigError(
            f"cannot resume from {checkpoint.folder}: {change}. Only phases after step {saved.step} may change; set "
            f"that back and add a phase with from_step={saved.step + 1} or later, or pick an earlier "
            "checkpoint.load_step"
        )
    if start.base is not None:
        load_base(trainer, checkpoint, start.base)
    load_state(trainer, checkpoint, saved.left_out)
    finished = is_finished(saved, trainer.config)
    # The number of steps matters only through the learning-rate schedule.
    changes = _changed_settings(trainer, saved, with_steps=not (finished or trainer.config.lr_scheduler.total_steps))
    length = "training.steps" if trainer.config.training.epochs is None else "training.epochs"
    has_reached = saved.has_reached(trainer.config.validation.active_target)
    way_on = "lower validation.target_loss" if has_reached else f"raise {length}"
    if finished and changes:
        raise ConfigError(
            f"{checkpoint.folder} is this job's last step, so nothing would be trained with the new settings: "
            f"{'; '.join(changes)}. Choose another job.dump_folder to start over, or {way_on} to continue"
        )
    if finished:
        log.info(f"checkpoint: {checkpoint.folder} is this run's last step; {way_on} to continue training")
        return
    log.info(f"checkpoint: resuming from {checkpoint.folder}")
    if changes:
        log.warning(f"settings changed since the checkpoint: {'; '.join(changes)}")
    if jump := describe_lr_jump(saved, trainer.config):
        log.warning(jump)


def _changed_settings(trainer: Trainer, saved: Manifest, with_steps: bool) -> list[str]:
    changes = _changes("training", {"global_batch_size": saved.global_batch_size}, asdict(trainer.layout))
    for section, keys in CHANGEABLE_ON_RESUME.items():
        compared = tuple(key for key in keys if key != "steps" or with_steps)
        changes += _settings_changes(trainer, saved, section, compared)
    if saved.model_code != trainer.workload.code:
        changes.append("the model's code has changed")
    return changes


def _fill(checkpoint: Checkpoint, trainer: Evaluator, prefix: str, pieces: dict[str, Piece]) -> None:
    reader, pieces = TensorReader(checkpoint), {name: piece for name, piece in pieces.items() if all(piece.whole)}
    if trainer.workload.is_custom:  # its code may have changed under the same config
        then, now = reader.shapes(prefix), {name: piece.whole for name, piece in pieces.items()}
        if odd := [name for name in then | now if then.get(name) != now.get(name)]:
            raise InputError(
                f"{checkpoint.folder} does not fit {trainer.workload.name}: {odd[0]} is {then.get(odd[0], 'absent')} "
                f"there and {now.get(odd[0], 'absent')} here; use the code that saved it, or another job.dump_folder"
            )
    for name, piece in pieces.items():
        reader.fill(name, piece)


def _differences(trainer: Trainer, saved: Manifest) -> list[str]:
    """Returns the differences that make it impossible to resume: of the model, the optimizer or the data."""
    if saved.shape.family != trainer.workload.shape.family:
        return _settings_changes(trainer, saved, "model", ("name",))
    fixed = {key: value for key, value in asdict(saved.shape).items() if key not in CHANGEABLE_ON_RESUME["model"]}
    found = _changes("model", fixed, asdict(trainer.workload.shape))
    if trainer.workload.is_custom:  # its function may read any key; the tensors themselves are compared on loading
        found = _settings_changes(
            trainer, saved, "model", tuple(key for key in Model.model_fields if key not in _NOT_OF_A_MODEL)
        )
    found += _settings_changes(trainer, saved, "training", ("dtype",))
    found += _settings_changes(trainer, saved, "checkpoint", ("initial_load_weights",))
    found += _settings_changes(trainer, saved, "optimizer", ("name", "state_dtype"))
    data = Identity(trainer.corpus.description, trainer.corpus.fingerprint)
    compared = [("tokenizer", saved.tokenizer, _tokenizer(trainer)), ("data", saved.data, data)]
    if trainer.corpus.phases or saved.config["training"]["phases"]:
        # After synthetic data, a future phase may bring the tokenizer. Each phase's fingerprint covers its own.
        del compared[0]
    for what, then, now in compared:
        if (then and then.fingerprint) != (now and now.fingerprint):
            first, second = (f"{each.name} [{each.fingerprint}]" if each else "none" for each in (then, now))
            found.append(f"the {what} was {first} and is now {second}")
            if what == "data" and saved.from_earlier_release:
                found.append("an earlier titan saved it, and CHANGELOG.md says how to read data as that release did")
    return found


def _settings_changes(trainer: Trainer, saved: Manifest, section: str, keys: tuple[str, ...]) -> list[str]:
    then = {key: saved.config[section][key] for key in keys}
    now = getattr(trainer.config, section).model_dump(mode="json")
    return _changes(section, redact_values(then), redact_values(now))


def _changes(section: str, then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{section}.{key} was {value} and is now {now[key]}" for key, value in then.items() if value != now[key]]


def _tokenizer(trainer: Trainer) -> Identity | None:
    tokenizer = trainer.corpus.tokenizer
    return Identity(tokenizer.name, tokenizer.fingerprint) if tokenizer else None
