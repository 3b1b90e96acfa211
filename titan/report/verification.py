"""Renders the result of `titan verify` as text."""

from typing import Any

from titan.spec import stand_in

_SIZES = {
    "dim": "width {}",
    "n_layers": "{} layers",
    "n_heads": "{} heads",
    "sliding_window": "window {}",
    "n_experts": "{} experts",
    "n_active_experts": "{} active",
    "parameters": "{:,} parameters",
    "vocab_size": "vocabulary {}",
}


def verification_lines(result: dict[str, Any]) -> list[str]:
    """Returns what was compared, a table of each parameter's error and limit, and the verdict."""
    if result.get("stand_in"):
        return [f"NOT VERIFIED: {result['layout']} ran on the stand-in GPU, which computes nothing; {stand_in.REMEDY}"]
    repeat = "the same, bit for bit" if result["repeatable"] else f"off by up to {result['repeat_difference']:.1e}"
    return [*_heading(result), "", *_table(result), "", f"a second run was {repeat}", _verdict(result)]


def _heading(result: dict[str, Any]) -> list[str]:
    shape, backend = result["shape"], result["attention_backend"]
    attention = f", {backend} attention" if backend else ""
    sizes = [form.format(shape[key]) for key, form in _SIZES.items() if shape.get(key)]
    sizes.append(f"sequence {result['seq_len']}")
    if result["dropout_off"]:
        sizes.append("dropout off")
    lines = [
        f"{result['layout']} in {result['dtype']}{attention}, against plain {result['reference_dtype']}",
        f"{'scaled-down ' if result['scaled_down'] else ''}model: {', '.join(sizes)}",
    ]
    if result["judged_against_plain_eager"]:
        lines.append("limits follow what plain eager mode loses in this precision")
    return lines


def _table(result: dict[str, Any]) -> list[str]:
    rows: dict[str, str] = {}
    for check in result["checks"]:
        if check["what"] != "initial value":
            name = f"loss, {check['name']}" if check["what"] == "loss" else check["name"]
            rows[name] = rows.get(name, "") + f"{check['error']:>10.1e}{check['limit']:>10.1e}"
    header = f"{'':<42}{'gradient':>10}{'limit':>10}{'clipped':>10}{'limit':>10}"
    return [header, *(f"{name:<42}{cells}" for name, cells in rows.items())]


def _verdict(result: dict[str, Any]) -> str:
    if off := result["first_off"]:
        return (
            f"FAILED: the {off['what']} of {off['name']} is off by {off['error']:.1e}; the limit is {off['limit']:.1e}"
        )
    return "passed" if result["passed"] else "FAILED: debug.deterministic is set, but the run does not repeat"
