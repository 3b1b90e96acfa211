"""Reads and writes the settings of a PEFT adapter. It imports no torch.

What an adapter targets is read from the names of its tensors. Its config must select each of them, too.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import safe_open

from titan.spec.errors import ConfigError, InputError
from titan.spec.files import read_json_object
from titan.spec.key_types import Count, Positive
from titan.spec.lora import EXPERTS_DOWN, EXPERTS_GATE_AND_UP, EXPERTS_UP, Adapter, Lora, resolve_targets
from titan.spec.shapes import DecoderShape
from titan.workloads.hf.files import ADAPTER_CONFIG, explaining_read_errors, extra_file, optional_file

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_KEY = "lora.initial_load_path"
_FACTOR = re.compile(r"base_model\.model\.(?P<module>model\.layers\.(?P<layer>\d+)\.(?P<target>.+))\.lora_[AB]\.weight")
# Settings that the tensors already reflect, or that change nothing once they are trained. Any other must be off, so
# that a variant of LoRA which PEFT adds later is refused, and not trained as if it were plain LoRA.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "runtime_config"),
    *("layers_pattern", "ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config"),
}
# PiSSA, OLoRA, LoftQ and others change the base model when they initialize an adapter.
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str
    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    base_model_name_or_path: str | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None


@dataclass(frozen=True)
class PeftAdapter:
    weights: Path
    lora: Lora  # without dropout, which is not a property of the weights
    base: str | None  # as its config names it


def read_adapter(source: str, shape: DecoderShape) -> PeftAdapter:
    """Returns the adapter at `source`, or refuses it if titan would not compute with it what PEFT does."""
    settings = _read_settings(source)
    if (weights := optional_file(source, ADAPTER_WEIGHTS, _KEY)) is None:
        raise InputError(
            f"{source} holds no {ADAPTER_WEIGHTS}. titan reads no pickled adapter_model.bin, since it can run code: if "
            "you trust it, load it in PEFT and call save_pretrained"
        )
    with explaining_read_errors(weights), safe_open(weights, "numpy") as file:
        sizes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    # rsLoRA divides alpha by the rank's square root.
    alpha = settings.lora_alpha * (math.sqrt(settings.r) if settings.use_rslora else 1)
    lora = Lora(settings.r, alpha, 0.0, _targets_of(source, sizes, settings, shape))
    _check_sizes(source, sizes, lora, shape)
    return PeftAdapter(weights, lora, settings.base_model_name_or_path or None)


def named_base(source: str) -> str | None:
    """Returns the base model that an adapter's config names."""
    return _read_settings(source).base_model_name_or_path or None


def _read_settings(source: str) -> _Settings:
    if (path := optional_file(source, ADAPTER_CONFIG, _KEY)) is None:
        raise InputError(
            f"{_KEY}={source!r} holds no {ADAPTER_CONFIG}; give the folder or hub name of a PEFT adapter, such as a "
            "trainer's checkpoint-N folder. A whole model or a checkpoint of titan's goes into "
            "checkpoint.initial_load_path"
        )
    try:
        settings = _Settings.model_validate(read_json_object(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}: {problem['loc'][0]}: {problem['msg']}; save the adapter again with PEFT") from None
    odd = {key: value for key, value in (settings.model_extra or {}).items() if value and key not in _HARMLESS}
    if settings.init_lora_weights not in _KEEPS_THE_BASE:
        odd = {"init_lora_weights": settings.init_lora_weights}
    for key, plain in (("bias", "none"), ("peft_type", "LORA")):
        if getattr(settings, key) != plain:
            odd = {key: getattr(settings, key)}
    if not _has_one_scale(settings):
        odd = (
            {"rank_pattern": settings.rank_pattern}
            if settings.rank_pattern
            else {"alpha_pattern": settings.alpha_pattern}
        )
    if odd:
        setting = f"has {min(odd)}={odd[min(odd)]!r}, a setting that titan does not implement"
        raise _not_plain(source, setting, f". If PEFT does not know that key either, remove it from {ADAPTER_CONFIG}")
    return settings


def _has_one_scale(settings: _Settings) -> bool:
    """Whether no layer has a rank or alpha of its own, except that PEFT doubles both for the experts' gate_up_proj."""
    ranks, alphas = settings.rank_pattern or {}, settings.alpha_pattern or {}
    fused = [pattern for pattern in ranks if pattern.endswith("gate_up_proj") and not settings.use_rslora]
    return (ranks, alphas) == (dict.fromkeys(fused, 2 * settings.r), dict.fromkeys(fused, 2 * settings.lora_alpha))


def _not_plain(source: str, problem: str, or_else: str = "") -> InputError:
    return InputError(
        f"the adapter {source} {problem}. titan trains only plain LoRA, alike in all blocks; merge the adapter with "
        f"PEFT's merge_and_unload, and give the result as checkpoint.initial_load_path{or_else}"
    )


def _targets_of(source: str, sizes: Mapping[str, Any], settings: _Settings, shape: DecoderShape) -> tuple[str, ...]:
    targets = set()
    for name in sizes:
        if not (match := _FACTOR.fullmatch(name)):
            raise _not_plain(source, f"holds {name}")
        if not match["target"].startswith("mlp.experts") and not _is_selected(match, settings, source):
            raise InputError(
                f"the adapter {source} holds {name}, but its {ADAPTER_CONFIG} leaves that layer out, so PEFT would "
                "ignore it; restore that file, or load the adapter in PEFT and save it again"
            )
        targets.add(match["target"])
    if not targets:
        raise InputError(f"the adapter {source} holds no tensors; save it again with PEFT")
    if "mlp.experts" in targets:  # the tensors' names do not say which of the experts' matrices they belong to
        targets -= {"mlp.experts", "mlp.experts.base_layer"}
        matrices = {name.rpartition(".")[2] for name in settings.target_parameters or ()}
        if "gate_up_proj" in matrices:
            targets.update(EXPERTS_GATE_AND_UP if settings.rank_pattern else [EXPERTS_UP])
        if "down_proj" in matrices:
            targets.add(EXPERTS_DOWN)
    for target in sorted(targets - {*EXPERTS_GATE_AND_UP}):
        try:
            resolve_targets([target], shape)
        except ConfigError:
            raise InputError(
                f"the adapter {source} adapts {target}, which this {shape.family} model does not have or titan cannot "
                "adapt; check that checkpoint.initial_load_path is its base model, or merge it with PEFT's "
                "merge_and_unload and start from the result"
            ) from None
    return resolve_targets(sorted(targets), shape)


def _is_selected(factor: re.Match[str], settings: _Settings, source: str) -> bool:
    """Whether PEFT would adapt this factor's layer. It takes a list as endings of names, and a string as a pattern."""

    def matches(names: list[str] | str) -> bool:
        if isinstance(names, list):
            return f".{factor['module']}".endswith(tuple(f".{name}" for name in names))
        try:
            return names == "all-linear" or re.fullmatch(names, factor["module"]) is not None
        except re.error as error:
            raise InputError(f"the adapter {source} has the broken pattern {names!r} ({error}); correct it") from None

    layers = settings.layers_to_transform
    if layers not in (None, []) and int(factor["layer"]) not in (layers if isinstance(layers, list) else [layers]):
        return False
    return matches(settings.target_modules or "all-linear") and not matches(settings.exclude_modules or [])


def _check_sizes(source: str, sizes: Mapping[str, tuple[int, ...]], lora: Lora, shape: DecoderShape) -> None:
    wanted: dict[str, tuple[int, int]] = {}
    for adapter in lora.adapters(shape):
        matrix, (a, b) = adapter.matrix, peft_names(adapter, lora)
        ranks = matrix.rank * (matrix.experts or 1)
        wanted |= {a: (ranks, matrix.inputs), b: (matrix.outputs, ranks)}
    for name in [*wanted, *sizes]:
        if name not in sizes:
            raise InputError(
                f"the adapter {source} lacks {name}; check that checkpoint.initial_load_path is its base model. If it "
                "adapts only some layers, merge it with PEFT's merge_and_unload and start from the result"
            )
        if sizes[name] != wanted.get(name):
            needed = f"needs {list(wanted[name])}" if name in wanted else "has no such layer"
            raise InputError(
                f"the adapter {source} holds {name} as {list(sizes[name])}, and this model {needed} with "
                f"r={lora.rank}; check r in its {ADAPTER_CONFIG}, and that checkpoint.initial_load_path names its base"
            )


def peft_names(adapter: Adapter, lora: Lora) -> tuple[str, str]:
    """Returns PEFT's names for an adapter's A and B."""
    module = adapter.matrix.peft_name
    if adapter.matrix.experts:  # PEFT wraps the experts' module once for each matrix, and for the down projection last
        is_inner = module == EXPERTS_UP and EXPERTS_DOWN in lora.targets
        module = "mlp.experts.base_layer" if is_inner else "mlp.experts"
    prefix = f"base_model.model.model.layers.{adapter.layer}.{module}"
    return f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight"


def adapter_config(lora: Lora, shape: DecoderShape, base: str | None) -> dict[str, Any]:
    """Returns the contents of an adapter_config.json."""
    matrices = {adapter.matrix.peft_name: adapter.matrix for adapter in lora.adapters(shape)}
    modules = [name for name, matrix in matrices.items() if not matrix.experts]
    if not shape.n_experts:  # with experts, PEFT would take a bare down_proj to mean theirs too
        modules = [name.rpartition(".")[2] for name in modules]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": modules,
    }
    if of_experts := [name for name, matrix in matrices.items() if matrix.experts]:
        config["target_parameters"] = of_experts
    if EXPERTS_GATE_AND_UP[0] in lora.targets:
        config |= {"rank_pattern": {EXPERTS_UP: 2 * lora.rank}, "alpha_pattern": {EXPERTS_UP: 2 * lora.alpha}}
    return config


def refuse_adapter_as_model(source: str, named_adapter: str | None) -> None:
    """Refuses a `checkpoint.initial_load_path` that holds an adapter, unless the job says which adapter it wants."""
    if extra_file(source, ADAPTER_CONFIG) is None:
        return
    if extra_file(source, "config.json") is None:
        raise InputError(
            f"checkpoint.initial_load_path={source!r} is a PEFT adapter, not a whole model; give it as {_KEY}, and its "
            f"base model ({named_base(source) or 'which it does not name'}) as checkpoint.initial_load_path"
        )
    if not named_adapter:
        raise InputError(
            f"{source} holds a PEFT adapter beside its weights. To apply it, as transformers would, also set "
            f"{_KEY}={source!r}. If the weights already include it, or you do not want it, use a copy without "
            f"{ADAPTER_CONFIG}"
        )
