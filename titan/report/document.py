"""Defines the blocks of a report, and renders them as terminal text, Markdown and HTML.

Blocks hold plain text. It is escaped here and nowhere else, so a user's words can never become markup.
"""

import base64
import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from titan.report.plots import Plot, draw_svg
from titan.spec.errors import InputError
from titan.spec.files import write_atomically


class Code(str):
    """Text that is shown as a code span. There, a site such as GitHub does not link @names and #numbers."""


class Tinted(str):
    """A table cell that has a background colour in HTML."""

    colour: str

    def __new__(cls, text: str, colour: str) -> "Tinted":
        cell = super().__new__(cls, text)
        cell.colour = colour
        return cell


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str
    colour: str = ""  # makes it a banner in HTML


@dataclass(frozen=True)
class Items:
    """A bulleted list of messages. Markdown shows them as code, because they quote paths and errors."""

    texts: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Preformatted:
    """Lines that keep their spacing, such as commands to copy."""

    lines: Sequence[str]


Block = Heading | Paragraph | Items | Table | Preformatted | Plot

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; border-bottom: 1px solid #d5d9e0 }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e7ec }
th { background: #f3f5f8 }
code { font-size: 13px; overflow-wrap: break-word }
pre { font-size: 13px; background: #f3f5f8; padding: .6rem .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
p.banner { font-size: 1.3rem; font-weight: 600; padding: .9rem 1.2rem; border-radius: 6px }
td.tinted { white-space: nowrap; text-align: center; border: 1px solid #fff }
* { print-color-adjust: exact; -webkit-print-color-adjust: exact }
img { max-width: 100% }
"""


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def interval_text(interval: tuple[float, float] | None, form: str) -> str:
    if interval is None:
        return "-"
    return "unbounded" if interval[1] > 1e4 * interval[0] else f"{interval[0]:{form}} to {interval[1]:{form}}"


def filled_table(columns: dict[str, Sequence[str]]) -> Table:
    """Returns a table of `columns`, without those that are empty."""
    filled = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return Table(list(filled), list(zip(*filled.values(), strict=True)))


def one_line(text: str) -> str:
    """Replaces line breaks and control characters with spaces, as they would break a table or a terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def to_text(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case Heading(text) | Paragraph(text):
                parts.append(one_line(text))
            case Items(texts):
                parts.append("\n".join(f"- {one_line(text)}" for text in texts))
            case Preformatted(texts):
                parts.append("\n".join(map(one_line, texts)))
            case Table(header, rows):
                cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
                widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
                parts.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
    return "\n\n".join(parts) + "\n"


def to_markdown(blocks: Sequence[Block], link: Callable[[Plot], str] | None = None) -> str:
    """Renders Markdown. `link` returns the path of a plot's image; without it, plots are left out."""
    parts = []
    for block in blocks:
        match block:
            case Heading(text, level):
                parts.append(f"{'#' * level} {_markdown(text)}")
            case Paragraph(text):
                parts.append(_markdown(text))
            case Items(texts):
                parts.append("\n".join(f"- {_markdown(Code(text))}" for text in texts))
            case Table(header, rows):
                lines = [[_markdown(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
                lines.insert(1, ["---"] * len(header))
                parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
            case Preformatted(texts):
                fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", " ".join(texts))))
                parts.append("\n".join([fence, *map(one_line, texts), fence]))
            case Plot() if link:
                parts.append(f"![{_markdown(block.title)}]({quote(link(block))})")
    return "\n\n".join(parts) + "\n"


def _markdown(text: str) -> str:
    line = one_line(text)
    if isinstance(text, Code) and line.strip():
        fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
        padding = " " if "`" in line else ""
        return f"{fence}{padding}{line}{padding}{fence}"
    return re.sub(r"[\\`*_\[\]<>&#~$]|^[-+](?= )", r"\\\g<0>", line)


def to_html(blocks: Sequence[Block], title: str) -> str:
    """Renders one self-contained HTML page, with the plots embedded and no script."""
    parts = []
    for block in blocks:
        match block:
            case Heading(text, level):
                parts.append(f"<h{level}>{_html(text)}</h{level}>")
            case Paragraph(text, colour):
                parts.append(f"<p{_tint('banner', colour)}>{_html(text)}</p>")
            case Items(texts):
                parts.append(f"<ul>{''.join(f'<li>{_html(text)}</li>' for text in texts)}</ul>")
            case Table(header, rows):
                lines = ["".join(f"<th>{_html(cell)}</th>" for cell in header)]
                lines += ["".join(map(_html_cell, row)) for row in rows]
                parts.append("<div><table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>")
            case Preformatted(texts):
                parts.append("<pre>" + "\n".join(map(_html, texts)) + "</pre>")
            case Plot():
                image = base64.b64encode(draw_svg(block).encode()).decode()
                parts.append(f'<p><img alt="{_html(block.title)}" src="data:image/svg+xml;base64,{image}"></p>')
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{_html(title)}</title><style>{_STYLE}</style>"
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _html_cell(cell: str) -> str:
    return f"<td{_tint('tinted', cell.colour if isinstance(cell, Tinted) else '')}>{_html(cell)}</td>"


def _tint(kind: str, colour: str) -> str:
    return f' class="{kind}" style="background: {colour}"' if colour else ""


def _html(text: str) -> str:
    escaped = html.escape(one_line(text))
    return f"<code>{escaped}</code>" if isinstance(text, Code) else escaped


def write_document(blocks: Sequence[Block], title: str, path: Path) -> None:
    """Writes HTML or Markdown, depending on the suffix. Markdown's images go into a folder beside the file."""

    def save(plot: Plot) -> str:
        relative = f"{path.stem}-plots/{plot.name}.svg"
        write_output(path.parent / relative, draw_svg(plot))
        return relative

    whole = [Heading(title, 1), *blocks]
    write_output(path, to_html(whole, title) if path.suffix.lower() == ".html" else to_markdown(whole, save))


def write_output(path: Path, content: str) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
