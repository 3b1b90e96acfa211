"""Regenerates the marked blocks of docs/performance.md from the folders of benchmarks/results/.

    python scripts/update_performance.py                  write the tables and plots
    python scripts/update_performance.py --check          exit 1 if any is stale
    python scripts/update_performance.py --add NAME DIR   first copy DIR's records into the folder NAME

The folder NAME fills the lines between `<!-- results: NAME -->` and `<!-- end -->`. Its optional block.toml
holds `sections` (of a report) and `baselines` (cases, or patterns for them). A block that begins with
`<!-- predicted: NAME -->` is computed by that function of scripts/planner_tables.py.
"""

import argparse
import re
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.planner_tables import BLOCKS
from titan.bench.runner import slug
from titan.report import machine as machine_report
from titan.report import runs as report
from titan.report.document import Block, to_markdown
from titan.report.plots import Plot, draw_svg
from titan.results.manifest import MANIFEST_NAME
from titan.spec.errors import InputError, TitanError
from titan.spec.files import read_text, write_atomically
from titan.spec.record import RECORD_NAME, read_record
from titan.spec.toml import read_toml

MARKED = re.compile(r"^<!-- results: (\S+) -->\n(?:(?!<!-- results: ).*\n)*?<!-- end -->$", re.MULTILINE)
PREDICTED = re.compile(r"^<!-- predicted: (\S+) -->\n(?:.*\n)*?<!-- end -->$", re.MULTILINE)
DEFAULT_SECTIONS = [name for name in report.SECTIONS if name != "loss"]
PLOTS = "plots"


def folder_blocks(folder: Path) -> list[Block]:
    settings = read_toml(folder / "block.toml") if (folder / "block.toml").exists() else {}
    sections, baselines = settings.pop("sections", DEFAULT_SECTIONS), settings.pop("baselines", [])
    if settings or not set(sections) <= set(report.SECTIONS) or not isinstance(baselines, list):
        raise InputError(f"{folder}/block.toml takes two lists: baselines, and sections from {list(report.SECTIONS)}")
    machine = folder / "machine.json"
    blocks = machine_report.as_blocks(read_record(machine)) if machine.exists() else []
    if blocks and list(folder.rglob("*.json")) == [machine]:
        return blocks
    found = report.load_report([folder], baselines)
    blocks += report.as_blocks(found, ["problems", *(name for name in sections if name != "problems")], headings=False)
    return [replace(one, name=f"{folder.name}-{one.name}") if isinstance(one, Plot) else one for one in blocks]


def update(write: bool) -> list[str]:
    """The files that were stale. Paths are relative to the repository's root."""
    page, images = Path("docs/performance.md"), Path("docs", PLOTS)
    folders = {folder.name: folder for folder in sorted(Path("benchmarks/results").iterdir()) if folder.is_dir()}
    old = read_text(page)
    marked = set(MARKED.findall(old))
    if unmarked := sorted(folders.keys() - marked):
        raise InputError(f"{page} does not show {unmarked[0]}; add `<!-- results: {unmarked[0]} -->`, `<!-- end -->`")
    if unfilled := sorted(marked - folders.keys()):
        raise InputError(f"{page} has a block {unfilled[0]} without records; add its folder or remove the marker")
    content = {name: folder_blocks(folder) for name, folder in folders.items()}

    def fill(match: re.Match[str]) -> str:
        body = to_markdown(content[match[1]], lambda plot: f"{PLOTS}/{plot.name}.svg")
        return f"<!-- results: {match[1]} -->\n\n{body}\n<!-- end -->"

    def predict(match: re.Match[str]) -> str:
        if match[1] not in BLOCKS:
            raise InputError(f"{page} has a predicted block {match[1]}; use one of {list(BLOCKS)}")
        return f"<!-- predicted: {match[1]} -->\n\n{to_markdown(BLOCKS[match[1]]())}\n<!-- end -->"

    new = PREDICTED.sub(predict, MARKED.sub(fill, old))
    plots = {images / f"{one.name}.svg": one for blocks in content.values() for one in blocks if isinstance(one, Plot)}
    stale = [path for path, plot in plots.items() if not path.exists() or plot.digest not in read_text(path)]
    unused = sorted(set(images.glob("*.svg")) - plots.keys())
    if write:
        write_atomically(page, new)
        for path in stale:
            write_atomically(path, draw_svg(plots[path]))
        for path in unused:
            path.unlink()
    return [str(path) for path in [*([page] if new != old else []), *stale, *unused]]


def add(name: str, source: Path) -> None:
    """Copies the records, failed ones too. Of the windows, only each case's first loss curve is kept."""
    folder = Path("benchmarks/results", name)
    paths = sorted(path for path in source.rglob("run*.json") if ".set-aside" not in path.parts)
    if not paths:
        raise InputError(f"{source} holds no {RECORD_NAME}; give the folder that a sweep wrote")
    if any(folder.rglob("run*.json")):
        raise InputError(f"{folder} already holds records; remove them first, so that old and new do not mix")
    counts: dict[str, int] = {}
    for record in sorted(map(read_record, paths), key=lambda record: record.started_at):
        case = slug(str(getattr(record, "case", "case")))
        counts[case] = counts.get(case, 0) + 1
        windows = record.windows if counts[case] == 1 and record.kind == "train" else []
        record.windows = [{"step": window.get("step"), "loss": window.get("loss")} for window in windows]
        record.write(folder / f"run-{case}-{counts[case]:02}.json")
    if (source / MANIFEST_NAME).exists():
        write_atomically(folder / MANIFEST_NAME, read_text(source / MANIFEST_NAME))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true")
    action.add_argument("--add", nargs=2, metavar=("NAME", "DIR"))
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the repository")
    args = parser.parse_args(argv)
    source = Path(args.add[1]).resolve() if args.add else None
    try:
        # Relative paths keep the place of the checkout out of the generated text.
        with chdir(args.root):
            if source:
                add(args.add[0], source)
            stale = update(write=not args.check)
    except TitanError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    for path in stale:
        print(f"{path} is stale; run python scripts/update_performance.py" if args.check else f"updated {path}")
    return 1 if stale and args.check else 0


if __name__ == "__main__":
    sys.exit(main())
