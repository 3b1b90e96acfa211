"""Messages for unknown config keys.

A "did you mean" is given only when it is sure, as a wrong hint is worse than none.
"""

import re
from collections.abc import Collection, Iterable

_LISTED = 40
# The names that Hugging Face's configs and trainers use for titan's keys.
_ELSEWHERE = {
    "training.lr": "optimizer.lr",
    "training.learning_rate": "optimizer.lr",
    "optimizer.learning_rate": "optimizer.lr",
    "model.hidden_size": "model.dim",
    "model.num_hidden_layers": "model.n_layers",
    "model.num_attention_heads": "model.n_heads",
    "model.num_key_value_heads": "model.n_kv_heads",
    "model.intermediate_size": "model.ffn_dim",
    "model.moe_intermediate_size": "model.ffn_dim",
    "model.num_experts": "model.n_experts",
    "model.num_local_experts": "model.n_experts",
    "model.n_routed_experts": "model.n_experts",
    "model.first_k_dense_replace": "model.n_dense_layers",
    "model.n_group": "model.n_expert_groups",
    "model.topk_group": "model.n_active_groups",
    "model.qk_rope_head_dim": "model.rope_head_dim",
    "model.layer_types": "model.window_pattern",
    "model.max_window_layers": "model.window_pattern",
    "model.aux_loss_alpha": "model.moe_aux_loss_weight",
    "model.num_experts_per_tok": "model.n_active_experts",
    "model.router_aux_loss_coef": "model.moe_aux_loss_weight",
    "model.chat_template": "training.chat_template",
    "lora.r": "lora.rank",
    "lora.enable": "lora.rank",
    "lora.lora_alpha": "lora.alpha",
    "lora.lora_dropout": "lora.dropout",
    "lora.target_modules": "lora.targets",
    "lora.target_parameters": "lora.targets",
    "training.num_epochs": "training.epochs",
    "training.num_train_epochs": "training.epochs",
}


def unknown_keys(
    given: Iterable[str], known: Collection[str], where: str, remedy: str, older: Collection[str] = ()
) -> list[str]:
    """Returns one message that names all unknown keys, or an empty list. `older` keys are accepted too."""
    unknown = [key for key in given if key not in known and key not in older]
    if not unknown:
        return []
    if "training.phases" in known and all(key.startswith("training.phases.") for key in unknown):
        return [
            f"training.phases{where} is a list of tables; begin each phase with [[training.phases]], in two brackets"
        ]
    hints = {key: _meant(key, known, older) for key in unknown[:_LISTED]}
    if len(unknown) == 1 and hints[unknown[0]]:
        return [f"unknown key {unknown[0]}{where}; did you mean {hints[unknown[0]]}?"]
    names = [key[:200] + (f" (did you mean {hint}?)" if hint else "") for key, hint in hints.items()]
    more = f" and {len(unknown) - _LISTED:,} more" if len(unknown) > _LISTED else ""
    return [f"unknown key{'s' * (len(unknown) > 1)} {', '.join(names)}{more}{where}; {remedy}"]


def _meant(key: str, known: Collection[str], older: Collection[str]) -> str | None:
    """Returns the known key that `key` is a typo of, or that has the same name in another section."""
    if _ELSEWHERE.get(key) in known:
        return _ELSEWHERE[key]
    section, _, leaf = key.rpartition(".")
    found = [other for other in known if is_typo(key, other)] or [other for other in older if is_typo(key, other)]
    if len(found) == 2 and is_typo(*found):  # two similar keys, such as add_bos and add_eos
        return " or ".join(found)
    # A one-word name such as `eps` means something different in each section, as does any name in these two.
    movable = "_" in leaf and section not in ("validation", "quantize") and _has_section(known, section)
    if not found and (movable or not section):
        found = [other for other in known if other.endswith(f".{leaf}")]
        if not section and len(found) == 2:
            return " or ".join(found)
    return found[0] if len(found) == 1 else None


def _has_section(known: Collection[str], section: str) -> bool:
    return any(other.startswith(f"{section}.") for other in known)


def is_typo(key: str, other: str) -> bool:
    """Whether one letter is missing, extra, wrong or swapped. Digits do not count: beta3 is no typo of beta2."""
    a, b = (re.sub(r"[-_ ]", "", text.lower()) for text in (key, other))
    return abs(len(a) - len(b)) <= 1 and not _shortened(a).isdisjoint(_shortened(b))


def _shortened(text: str) -> set[str]:
    return {text} | {text[:place] + text[place + 1 :] for place, letter in enumerate(text) if not letter.isdigit()}
