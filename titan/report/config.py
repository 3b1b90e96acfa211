"""Renders the output of `titan config`: a summary in comments, followed by the config as TOML."""

from dataclasses import asdict
from functools import partial

from titan.spec.config import JobConfig
from titan.spec.families import WORD_SHAPES
from titan.spec.layout import Layout
from titan.spec.lora import resolve_lora
from titan.spec.shapes import CustomShape, DecoderShape, Shape, has_experts
from titan.spec.toml import as_toml


def as_commented_toml(config: JobConfig, shape: Shape | None, layout: Layout) -> str:
    """Returns text that loads as a config. `shape` is None for a model on the hub, whose shape is not known yet."""
    comments = _describe_model(config, shape, layout.seq_len)
    comments.append(
        f"{layout.describe()}; {layout.tokens_per_step:,} tokens per step; accumulation {layout.accumulation}"
    )
    return "".join(f"# {comment}\n" for comment in comments) + f"\n{as_toml(config.model_dump(mode='json'))}"


def _describe_model(config: JobConfig, shape: Shape | None, seq_len: int) -> list[str]:
    source = config.checkpoint.initial_load_path
    if shape is None:
        return [f"the shape is that of {source} on the hub; `titan train` checks the layout against it"]
    if isinstance(shape, CustomShape):
        return ["the model is your own; `titan train` imports it, and counts its parameters and FLOPs"]
    sizes = ", ".join(f"{key} {value}" for key, value in asdict(shape).items() if _is_shown(key, value, shape))
    lora = resolve_lora(config.lora, shape)
    flops = partial(lora.flops_per_token, shape) if lora and isinstance(shape, DecoderShape) else shape.flops_per_token
    full, causal = (flops(seq_len, causal) for causal in (False, True))
    active = f", {shape.active_parameters:,} active" if has_experts(shape) else ""
    lines = [f"{shape.parameters:,} parameters{active}: {sizes}", f"{full:,} FLOPs per token ({causal:,} causal)"]
    if lora and isinstance(shape, DecoderShape):
        lines.insert(1, f"LoRA adds and trains {lora.parameters(shape):,}, on {', '.join(lora.short_targets)}")
    if config.model.name in WORD_SHAPES and not source:
        lines.append("the vocabulary follows the training text, and these figures with it")
    return lines


def _is_shown(key: str, value: object, shape: Shape) -> bool:
    """Whether to print a field of the shape: the sizes are printed, and the features that the model has."""
    if key == "moe_renormalize":
        return not value
    if key in ("n_expert_groups", "n_active_groups"):
        return has_experts(shape) and shape.n_expert_groups > 1
    if key == "window_pattern":
        return isinstance(shape, DecoderShape) and shape.sliding_window > 0 and shape.windowed_share < 1
    return isinstance(value, int) and (bool(value) or key == "tie_embeddings")
