"""Describes plots as plain data, and draws them as SVG."""

import hashlib
import io
import json
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["line", "points", "joined", "steps", "bar", "stack", "seed"] = "line"  # seeds share a label
    intervals: Sequence[tuple[float, float] | None] = ()


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]] = ()  # in place of numbers
    dated: bool = False  # x counts days since 1970
    levels: Sequence[tuple[float, str]] = ()  # horizontal lines across a plot of seeds, with their labels

    @property
    def digest(self) -> str:
        """A hash of the plotted data, which is stored in the image. It does not depend on matplotlib's version."""
        optional = ("x_ticks", "dated", "levels")
        shown = {key: value for key, value in asdict(self).items() if value or key not in optional}
        rounded = json.loads(json.dumps(shown), parse_float=lambda text: f"{float(text):.6g}")
        return hashlib.sha256(json.dumps(rounded).encode()).hexdigest()[:16]


_SETTINGS = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "titan",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "font.size": 9,
}


def draw_svg(plot: Plot) -> str:
    import matplotlib.style
    from matplotlib.figure import Figure

    style = plot.series[0].style
    bars = style in ("bar", "stack")
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # Text stays text in the SVG, so the reader's fonts show what matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        count = len(plot.x_ticks) + 1 if style == "stack" else len(plot.series)
        if style == "seed":
            count = len({one.label for one in plot.series}) + len(plot.levels)
        figure = Figure(figsize=(8, 1.2 + 0.4 * count if bars else 3.4 + 0.2 * count), layout="constrained")
        axes = figure.subplots()
        axes.set(title=_fit(plot.title, 90), xlabel=_fit(plot.x_label, 90), ylabel=_fit(plot.y_label, 45))
        axes.grid(color="#e4e7ec", axis="x" if bars else "both")
        if style == "stack":
            _draw_stacks(axes, plot)
        elif bars:
            _draw_bars(axes, plot.series)
        elif style == "seed":
            _draw_seeds(axes, plot)
        else:
            _draw_lines(axes, plot.series)
            _label_x(axes, plot)
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None, "Identifier": plot.digest})
    return image.getvalue()


def _fit(text: str, width: int) -> str:
    """Wraps `text` into at most two lines of `width` characters."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    return textwrap.fill(printable, width, max_lines=2, placeholder=" ...")


def _label_x(axes: "Axes", plot: Plot) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if plot.x_ticks:
        axes.set_xticks([x for x, _ in plot.x_ticks], [_fit(text, 20) for _, text in plot.x_ticks])
    elif plot.dated:
        axes.xaxis.set_major_locator(locator := AutoDateLocator())
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _draw_bars(axes: "Axes", bars: Sequence[Series]) -> None:
    for place, bar in enumerate(bars):
        axes.barh(place, bar.y[0], height=0.6, color="#5b8cc4")
        for interval in filter(None, bar.intervals):
            axes.plot(interval, (place, place), color="#1c2330", marker="|")
    # A wide interval from few launches must not squeeze the bars.
    axes.set_xlim(0, 1.3 * max(bar.y[0] for bar in bars))
    axes.set_yticks(range(len(bars)), [_fit(bar.label, 50) for bar in bars])
    axes.invert_yaxis()


def _draw_stacks(axes: "Axes", plot: Plot) -> None:
    """Draws a bar for each of `x_ticks`, with a piece of each series."""
    reached = [0.0] * len(plot.x_ticks)
    for piece in plot.series:
        axes.barh(piece.x, piece.y, left=reached, height=0.6, label=_fit(piece.label, 30))
        reached = [start + length for start, length in zip(reached, piece.y, strict=True)]
    axes.set_yticks([place for place, _ in plot.x_ticks], [_fit(text, 50) for _, text in plot.x_ticks])
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=5, frameon=False)


def _draw_seeds(axes: "Axes", plot: Plot) -> None:
    """Draws the curves that share a label in one colour, each with a dot where it ends."""
    from matplotlib.ticker import EngFormatter

    labels = list(dict.fromkeys(curve.label for curve in plot.series))
    handles = {}
    for curve in plot.series:
        turn, colour = divmod(labels.index(curve.label), 10)
        look = {"color": f"C{colour}", "linestyle": ("-", "-.", ":")[turn % 3], "linewidth": 1.1, "alpha": 0.75}
        (handles[curve.label],) = axes.plot(curve.x, curve.y, marker="o", markersize=3.5, markevery=[-1], **look)  # type: ignore[arg-type]
    lines = [axes.axhline(level, color="#1c2330", linestyle="--", linewidth=0.9) for level, _ in plot.levels]
    # A run that blows up must not flatten the others.
    low, high = axes.get_ylim()
    least = min(*(min(curve.y) for curve in plot.series), *(level for level, _ in plot.levels), high)
    starts = sorted(curve.y[0] for curve in plot.series)
    if least < (top := 1.3 * starts[len(starts) // 2]) < high:
        axes.set_ylim(max(low, least - 0.05 * (top - least)), top)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1e4 else "{x:g}")
    names = [_fit(text, 110) for text in (*labels, *(text for _, text in plot.levels))]
    axes.figure.legend([*handles.values(), *lines], names, loc="outside lower left", frameon=False)


def _draw_lines(axes: "Axes", lines: Sequence[Series]) -> None:
    handles = []
    for place, line in enumerate(lines):
        (handle,) = axes.plot(line.x, line.y, marker="o" if line.style in ("points", "joined") else "", markersize=4)
        if line.style == "points":
            handle.set_linestyle("none")
        elif line.style == "steps":
            handle.set_drawstyle("steps-mid")
        elif line.style == "line":
            # Later curves are thinner, so that all stay visible where they lie on top of each other.
            handle.set_linewidth(0.8 + 2.4 * (len(lines) - 1 - place) / max(len(lines) - 1, 2))
        else:
            axes.set_xscale("log", base=2)
            counts = sorted({x for other in lines for x in other.x})
            axes.set_xticks(counts, [f"{count:g}" for count in counts])
            axes.set_ylim(0, 1.3 * max(y for other in lines for y in other.y))
        for x, interval in zip(line.x, line.intervals, strict=False):
            if interval:
                axes.plot((x, x), interval, color=handle.get_color(), marker="_")
        handles.append(handle)
    labels = [_fit(line.label, 110) for line in lines]
    axes.figure.legend(handles, labels, loc="outside lower left", frameon=False)
