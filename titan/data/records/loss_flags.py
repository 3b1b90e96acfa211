"""Reads the fields with which other trainers control the SFT loss mask. Each is obeyed or refused, never ignored."""

import re
from contextlib import suppress
from typing import Any

from titan.data.records.columns import LOSS_MASKS, BadRecord

_ON_A_TURN = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "loss_scale")
_INVERTED = ("masked", "rejected")  # On a turn, true means "not in the loss".
_ON_A_RECORD = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask", "train", "trainable")
# Under these names, anything but true or false is metadata: a class, a score, the name of a split.
_ON_A_RECORD_IF_BOOLEAN = ("label", "kto_tag", "loss", "training", "train", "chosen", "accepted")
_INVERTED_ON_A_RECORD = ("masked", "rejected", "ignore")  # also only if boolean
_REJECTING_LABELS = ("rejected", "undesirable")
_YES_OR_NO = {"yes": True, "no": False}
_MASKS = (*(name for name in LOSS_MASKS if name != "loss_mask"), "mask", "masks", "weights")
_UNSUPPORTED_ON_A_RECORD = ("train_on_inputs", "roles_to_train", "train_on_turns")
_ABOUT_THE_LOSS = re.compile(r"(^|_)(loss|mask|masked|weights?|train|trainable|ignore|label)(_|$)")


def parse_flag(value: Any) -> Any:
    """Converts the text of a CSV cell to a boolean, a number, or None if it is empty. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    word = value.strip().casefold()
    if word in ("", "true", "false"):
        return word == "true" if word else None
    with suppress(ValueError):
        return float(word)
    return value


def take_turn_flag(turn: dict[str, Any]) -> bool | None:
    """Removes the loss flags from a turn, and returns whether it counts in the loss. None if it has no flag."""
    flags = set()
    for key in list(turn):
        name, value = key.strip().casefold(), turn[key]
        if name in _ON_A_TURN or name in _INVERTED:
            if (flag := parse_flag(turn.pop(key))) is not None:
                flags.add(_on_or_off(name, flag) != (name in _INVERTED))
        elif not isinstance(parse_flag(value), str | None) and value != [] and _ABOUT_THE_LOSS.search(name):
            raise BadRecord(
                f"{key!r:.40} may say what is trained, and titan does not know it; remove it, and give each answer "
                'that is not to be trained "weight": 0'
            )
    if len(flags) > 1:
        raise BadRecord("one flag says that it is trained and another that it is not; keep one")
    return flags.pop() if flags else None


def take_record_flag(fields: dict[str, Any]) -> bool:
    """Removes the loss flags from a record's fields, and returns whether the record counts in the loss."""
    is_trained = True
    for name, value in list(fields.items()):
        is_mask = name in _MASKS and isinstance(value, list) and LOSS_MASKS.get(name, 0) in value
        if is_mask or (name in _UNSUPPORTED_ON_A_RECORD and parse_flag(value)):
            raise BadRecord(
                f"{name!r} says what is trained, and titan trains the answers whatever it says; remove it, and give "
                'each answer that is not to be trained "weight": 0'
            )
        if name in _INVERTED_ON_A_RECORD and isinstance(parse_flag(value), bool):
            is_trained &= not parse_flag(fields.pop(name))
        if name == "label" and str(value).strip().casefold() in _REJECTING_LABELS:
            is_trained = False
        if name not in _ON_A_RECORD and name not in _ON_A_RECORD_IF_BOOLEAN:
            continue
        flag = parse_flag(value)
        if isinstance(flag, str) and name in _ON_A_RECORD:
            flag = _YES_OR_NO.get(flag.strip().casefold(), flag)
        if isinstance(flag, bool) or (name in _ON_A_RECORD and not isinstance(flag, str | None)):
            is_trained &= _on_or_off(name, flag)
            del fields[name]
    return is_trained


def _on_or_off(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise BadRecord(
            f"the {name} is {value!r:.40}, and titan weighs all trained tokens alike; use 1 or 0, or true or false, or "
            "rename the field if it is not about the loss"
        )
    return bool(value)
