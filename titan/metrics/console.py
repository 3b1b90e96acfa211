"""The lines that a training job prints while it runs, and its summary at the end."""

import errno
import os
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.text import Text

from titan.metrics.sinks import Sink
from titan.spec.errors import WriteError
from titan.spec.hardware import GIB
from titan.spec.lists import name_ranks
from titan.spec.record_fields import GoodputFigures, HeldBack, Summary, ValidationFigures, WindowRow
from titan.spec.spike import Spike
from titan.spec.stand_in import NOTICE

_PEAK_NAMES = {
    "table": "the datasheet's bfloat16 peak",
    "measured": "a measured matmul ceiling",
    "user": "the given peak",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raises an error. By default rich would exit here, before the job could save a checkpoint."""
        with suppress(SystemExit):
            super().on_broken_pipe()  # redirects all further output to /dev/null
        raise WriteError(errno.EPIPE, os.strerror(errno.EPIPE), "standard output")


class ConsoleSink(Sink):
    def __init__(self, total_steps: int, color: bool, has_target: bool = False) -> None:
        self._total = total_steps
        self._time_left = "at most {} left" if has_target else "{} left"
        self._console = _Console(soft_wrap=True, color_system="auto" if color else None)

    def write(self, row: WindowRow) -> None:
        parts = [Text(self._step(row["step"]), "bold"), Text(f"loss {row['loss']:7.4f}", "green")]
        if "skipped_steps" in row:
            parts.append(Text(f"{row['skipped_steps']} skipped", "red"))
        if "expert_load_max" in row:
            parts.append(Text(f"busiest expert {row['expert_load_max']:.2f}x"))
        parts.append(Text(f"grad norm {row['grad_norm']:6.3f}"))
        parts.append(Text(f"{row['tokens_per_s_per_device']:>7,.0f} tok/s/device", "blue"))
        if "padding" in row:
            trained = row["trained_tokens_per_s_per_device"]
            parts.append(Text(f"({trained:,.0f} trained/s, {row['padding']:.1%} padding)", "blue"))
        if "mfu" in row:
            float8 = f" (of float8 {row['mfu_float8']:.1%})" if "mfu_float8" in row else ""
            parts.append(Text(f"MFU {row['mfu']:5.1%}{float8}", "magenta"))
        parts.append(Text(f"memory {row['peak_memory_bytes'] / GIB:.2f} GiB", "yellow"))
        left = timedelta(seconds=round((self._total - row["step"]) * (row["step_time_s"] or 0)))
        parts.append(Text(self._time_left.format(left) if row["steady"] else "(warm-up or profiled)", "dim"))
        if held_back := row.get("held_back"):
            parts.append(Text(_held_back_text(held_back), "bold red"))
        self._console.print(Text("  ").join(parts))
        if "validation_loss" in row:
            self._write_validation(row["step"], row)

    def write_start(self, figures: ValidationFigures) -> None:
        self._write_validation(0, figures)

    def _write_validation(self, step: int, figures: ValidationFigures) -> None:
        self._console.print(Text(f"{self._step(step)}  {validation_line(figures)}", "cyan"))

    def _step(self, step: int) -> str:
        return f"step {step:>{len(str(self._total))}}/{self._total}"

    def close(self) -> None:
        self._console.file.flush()


class StandInConsoleSink(ConsoleSink):
    """The stand-in GPU's rows have no loss and no speed."""

    def write(self, row: WindowRow) -> None:
        self._console.print(Text(f"{self._step(row['step'])}  memory {row['peak_memory_bytes'] / GIB:.2f} GiB"))


def _held_back_text(held_back: HeldBack) -> str:
    ranks = name_ranks(held_back["ranks"])
    what = f"slow {ranks}" if held_back["kind"] == "straggler" else f"{held_back['kind']} on {ranks}"
    return f"waiting for {what}: {held_back['share']:.0%} of the step"


def stand_in_lines(summary: Summary) -> list[str]:
    return [f"{_peak_memory(summary)}; {NOTICE}"] if summary.get("steps") else []


def validation_line(figures: ValidationFigures) -> str:
    line = f"validation loss {figures['validation_loss']:.4f}  perplexity {figures['validation_perplexity']:,.2f}"
    bits = figures.get("validation_bits_per_byte")
    return line if bits is None else f"{line}  {bits:.4f} bits per byte"


def summary_lines(summary: Summary) -> list[str]:
    if not summary.get("steps"):
        return []
    lines = [f"final loss {summary['final_loss']:.4f} after {summary['tokens_seen']:,} tokens; {_peak_memory(summary)}"]
    if not summary["steady_steps"]:
        return [*lines, "no speed is reported: every step was warm-up or profiled; run more steps"]
    lines += [_throughput_line(summary), _mfu_line(summary)]
    if "padding" in summary:
        lines.append(
            f"throughput leaves out padding, which took {summary['padding']:.1%} of the positions; "
            f"{summary['trained_tokens_per_s_per_device']:,.0f} tokens/s/device are inside the loss mask"
        )
    if "mfu_float8" in summary:
        lines.append(f"MFU {summary['mfu_float8']:.1%} (causal {summary['mfu_causal_float8']:.1%}) of the float8 peak")
    if batches := summary.get("train_latency_batches"):
        lines.append(
            _latency_line("training", batches, summary["train_latency_median_s"], summary["train_latency_p95_s"])
        )
    if batches := summary.get("eval_latency_batches"):
        lines.append(
            _latency_line("evaluation", batches, summary["eval_latency_median_s"], summary["eval_latency_p95_s"])
        )
    if step_parts := summary.get("step_parts"):
        lines.append(_step_parts_line(step_parts["job_s"]))
    if parts := summary.get("breakdown"):
        shares = ", ".join(f"{part} {seconds / sum(parts.values()):.1%}" for part, seconds in parts.items())
        floor = summary["matmul_floor_s"] / sum(parts.values())
        lines.append(
            f"one profiled step of rank 0: {shares}; at the measured ceiling the matmuls would take {floor:.1%}"
        )
    if joules := summary.get("joules_per_token"):
        lines.append(f"energy: {joules:.3g} J per token, GPUs only")
    if goodput := summary.get("goodput"):
        lines.append(_goodput_line(goodput))
    lines += [Spike(**spike).describe() for spike in summary.get("loss_spikes", ())]
    if actions := [one["action"] for one in summary.get("left_out", ())]:
        lines.append(
            f"skipped updates: {actions.count('skip')}, rollbacks: {actions.count('rollback')} in the whole run; "
            "the record lists them in summary.left_out"
        )
    if slow := summary["straggler"]:
        lines.append(
            f"straggler: rank {slow['rank']} is {slow['ratio']:.2f} times slower than the others ({slow['cause']}), "
            f"on {slow['host']}"
        )
    return lines


def target_lines(summary: Summary, target_loss: float | None, is_stopped: bool) -> list[str]:
    """Returns what the run took to reach its target, or that it has not. A run without a target gets no line."""
    if "tokens_to_target" not in summary:
        return []
    target = f"the target loss of {target_loss:g}"
    if summary["tokens_to_target"] is not None:
        line = f"reached {target} after {summary['tokens_to_target']:,} tokens, in {summary['time_to_target_s']:,.1f} s"
        return [line if summary["joules_to_target"] is None else f"{line}, with {summary['joules_to_target']:,.0f} J"]
    if is_stopped:
        return [f"{target} is not reached yet"]
    last = f"; the last validation loss is {summary['validation_loss']:.4f}" if "validation_loss" in summary else ""
    return [f"missed {target}{last}"]


def _peak_memory(summary: Summary) -> str:
    return f"peak memory {(summary['peak_memory_bytes'] or 0) / GIB:.2f} GiB on rank {summary['peak_memory_rank']}"


def _throughput_line(summary: Summary) -> str:
    steps = "1 steady step" if summary["steady_steps"] == 1 else f"{summary['steady_steps']} steady steps"
    line = (
        f"{summary['tokens_per_s_per_device']:,.0f} tokens/s/device over {steps}; "
        f"{summary['end_to_end_tokens_per_s_per_device']:,.0f} end to end"
    )
    excluded = [f"{kind} {seconds:.1f} s" for kind, seconds in summary["excluded_s"].items() if seconds >= 0.05]
    return f"{line}, with {', '.join(excluded)}" if excluded else line


def _mfu_line(summary: Summary) -> str:
    if summary.get("peak_disturbed") or summary["peak_flops"] is None:
        return (
            "no MFU: the measured matmul ceiling was disturbed by other work on the same cores; "
            "measure on an idle host, or set metrics.peak_tflops"
        )
    return (
        f"MFU {summary['mfu']:.1%} (causal {summary['mfu_causal']:.1%}) of {_PEAK_NAMES[summary['peak_source']]}, "
        f"{summary['peak_flops'] / 1e12:,.4g} TFLOP/s"
    )


def _step_parts_line(job_s: dict[str, float]) -> str:
    shares = {part: seconds / sum(job_s.values()) for part, seconds in job_s.items()}
    largest = sorted((part for part in shares if shares[part] >= 0.005), key=lambda part: -shares[part])
    listed = ", ".join(f"{part} {shares[part]:.0%}" for part in largest)
    return f"time of a step: {listed}; `titan explain` says more"


def _latency_line(work: str, batches: int, median_s: float, p95_s: float) -> str:
    return f"{work} latency over {batches:,} batches: median {1e3 * median_s:,.2f} ms, p95 {1e3 * p95_s:,.2f} ms"


def _goodput_line(goodput: GoodputFigures) -> str:
    causes = sorted(goodput["lost_s"].items(), key=lambda item: -item[1])
    lost = ", ".join(f"{cause} {seconds:,.1f} s" for cause, seconds in causes if seconds >= 0.05)
    return f"goodput {goodput['fraction']:.1%} of {goodput['total_s']:,.1f} s" + (f"; lost to {lost}" if lost else "")
