"""Regenerates the marked blocks of the pages in docs/ from the folders of benchmarks/results/.

    python scripts/update_performance.py                  write the tables and plots
    python scripts/update_performance.py --check          exit 1 if any is stale
    python scripts/update_performance.py --add NAME DIR   first copy DIR's records into the folder NAME

The folder NAME fills the lines between `<!-- results: NAME -->` and `<!-- end -->`, on one page. Its optional
block.toml holds `sections` (of a report, or `settings`), `baselines` and `hidden` (cases, or patterns for them), and
`rank_by` (the metrics by which the section `winner` ranks, in place of the sweep's own).
A block that begins with `<!-- predicted: NAME -->` is computed by that function of scripts/planner_tables.py, and
one with `<!-- counted: NAME -->` by that of scripts/count_tables.py.

A block says so if its records come from a commit that is not in this repository. A shallow clone or a copy without git
cannot tell, so there the pages keep what they say about each commit.
"""

import argparse
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import cast

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.count_tables import COUNTED_BLOCKS
from scripts.planner_tables import BLOCKS
from titan.bench.runner import slug
from titan.qualify.report import machine_tables as machine_report
from titan.qualify.report.sections import cluster_section
from titan.report import runs as report
from titan.report.document import Block, Code, Heading, Paragraph, Table, to_markdown
from titan.report.load import Report, load_report
from titan.report.plots import Plot, draw_svg
from titan.results.compare import selected
from titan.results.manifest import MANIFEST_NAME
from titan.results.read import Launch, why_simulated
from titan.results.trained_runs import validates, windows_of
from titan.spec.errors import InputError, TitanError
from titan.spec.files import read_text, write_atomically
from titan.spec.record import RECORD_NAME, RunRecord, read_record
from titan.spec.record_fields import WindowRow
from titan.spec.toml import read_toml

MARKED = re.compile(r"^<!-- results: (\S+) -->\n(?:(?!<!-- results: ).*\n)*?<!-- end -->$", re.MULTILINE)
COMPUTED = re.compile(r"^<!-- (predicted|counted): (\S+) -->\n(?:.*\n)*?<!-- end -->$", re.MULTILINE)
DEFAULT_SECTIONS = [name for name in report.SECTIONS if name not in ("loss", "learning_curves")]
PLOTS = "plots"
NOT_HERE = "is not in this repository, so these figures cannot be traced to their code."


def ratios(found: Report) -> list[Block]:
    """Returns the report's ratios, with one row for each pair of cases and one column for each metric."""
    pairs: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    rows = [row for block in report.ratios_table(found) if isinstance(block, Table) for row in block.rows]
    for case, baseline, metric, ratio, interval, verdict, *_ in rows:
        if ratio == "-":
            raise InputError(f"{case} is {verdict} beside {baseline}; hide it, or choose other baselines")
        pairs[case, baseline][metric] = ratio if interval == "-" else f"{ratio} ({interval})"
    metrics = list(dict.fromkeys(row[2] for row in rows))
    header = ["Case", "Baseline", *(f"{metric} ratio" for metric in metrics)]
    table = Table(header, [[*pair, *(cells.get(metric, "-") for metric in metrics)] for pair, cells in pairs.items()])
    note = "Ratio is case / baseline."
    if any(row[4] != "-" for row in rows):
        note += " The table's confidence intervals hold simultaneously, at 95%."
    return [table, Paragraph(note)] if rows else []


def settings(found: Report) -> list[Block]:
    """Returns a table of each trainer's settings that affect speed and memory."""
    titles = {
        "recomputation": "Activation checkpointing",
        "loss_chunks": "Loss chunks",
        "compiled": "Compiled",
        "reshard_after_forward": "Reshard",
        "cpu_allocator": "Allocator",
    }
    rows = []
    for group in found.training:
        values = [group.record.applied.get(key) or "none" for key in titles]
        rows.append([Code(group.label), *(", ".join(one) if isinstance(one, list) else str(one) for one in values)])
    return [Table(["Case", *titles.values()], rows)]


def hardware(found: Report) -> Paragraph:
    device, torch, commit = (
        " and ".join(sorted({group.facts.get(f"environment.{key}", "unknown") for group in found.all_groups}))
        for key in ("device_name", "torch", "git_commit")
    )
    return Paragraph(f"Measured on {device} with PyTorch {torch}, at commit {commit[:12]}.")


def git(*words: str) -> str | None:
    """Returns what a git command prints, or None if it fails."""
    try:
        done = subprocess.run(["git", *words], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None


def has_full_history() -> bool:
    """Whether the working folder is the root of a repository that is not a shallow clone."""
    return Path(".git").exists() and git("rev-parse", "--is-shallow-repository") == "false\n"


def commit_notes(found: Report, published: str) -> list[Block]:
    """Returns a note for each commit of the records that is not in this repository. `published` is the pages' text."""
    commits = {launch.record.environment.get("git_commit") for group in found.all_groups for launch in group.launches}
    notes = []
    for commit in sorted(commits, key=str):
        if not commit:
            notes.append("Some of these records name no commit, so their figures cannot be traced to their code.")
            continue
        note = f"Commit {commit[:12]} {NOT_HERE}"
        is_missing = git("cat-file", "-e", f"{commit}^{{commit}}") is None if has_full_history() else note in published
        if is_missing:
            notes.append(note)
    return [Paragraph(note) for note in notes]


SECTIONS = {name: build for name, (_, build) in report.SECTIONS.items()} | {"ratios": ratios, "settings": settings}


def read_measurement(path: Path) -> RunRecord:
    if (record := read_record(path)).simulated:
        raise InputError(f"{why_simulated(path, record)}; remove it, as only measured figures are published")
    return record


def folder_blocks(folder: Path, published: str) -> list[Block]:
    given = read_toml(folder / "block.toml") if (folder / "block.toml").exists() else {}
    sections, baselines = given.pop("sections", DEFAULT_SECTIONS), given.pop("baselines", [])
    hidden, rank_by = given.pop("hidden", []), given.pop("rank_by", [])
    are_lists = all(isinstance(one, list) for one in (baselines, hidden, rank_by))
    if given or not set(sections) <= SECTIONS.keys() or not are_lists:
        raise InputError(
            f"{folder}/block.toml takes four lists: baselines, hidden, rank_by, and sections of {list(SECTIONS)}"
        )
    machine = folder / "machine.json"
    blocks = machine_report.as_blocks(read_measurement(machine)) if machine.exists() else []
    if blocks and list(folder.rglob("*.json")) == [machine]:
        return blocks
    found = load_report([folder], baselines, rank_by)
    if hidden:
        groups = [group for group in found.groups if not selected(hidden, group.label)]
        found = replace(found, groups=groups, recipes=[one for one in found.recipes if not selected(hidden, one.label)])
    found = replace(found, machine_section=cluster_section(found.machines))
    for name in dict.fromkeys(["problems", *sections]):
        blocks += [block for block in SECTIONS[name](found) if name != "winner" or not isinstance(block, Heading)]
    if "environment" not in sections:
        blocks.append(hardware(found))
    blocks += commit_notes(found, published)
    return [replace(one, name=f"{folder.name}-{one.name}") if isinstance(one, Plot) else one for one in blocks]


def update(write: bool) -> list[str]:
    """Returns the files that were stale, relative to the repository's root. With `write`, it also updates them."""
    pages, images = {page: read_text(page) for page in sorted(Path("docs").glob("*.md"))}, Path("docs", PLOTS)
    folders = {folder.name: folder for folder in sorted(Path("benchmarks/results").iterdir()) if folder.is_dir()}
    marked = [name for text in pages.values() for name in MARKED.findall(text)]
    if unmarked := sorted(folders.keys() - set(marked)):
        raise InputError(f"no page shows {unmarked[0]}; add `<!-- results: {unmarked[0]} -->`, `<!-- end -->` to one")
    for name in marked:
        if name not in folders:
            raise InputError(f"docs/ has a block {name} without records; add its folder or remove the marker")
        if marked.count(name) > 1:
            raise InputError(f"docs/ has the block {name} more than once; keep one, and link to it")
    content = {name: folder_blocks(folder, "".join(pages.values())) for name, folder in folders.items()}

    def fill(match: re.Match[str]) -> str:
        body = to_markdown(content[match[1]], lambda plot: f"{PLOTS}/{plot.name}.svg")
        return f"<!-- results: {match[1]} -->\n\n{body}\n<!-- end -->"

    def compute(match: re.Match[str]) -> str:
        kind, name = match.groups()
        if name not in (known := BLOCKS if kind == "predicted" else COUNTED_BLOCKS):
            raise InputError(f"docs/ has a {kind} block {name}; use one of {list(known)}")
        return f"<!-- {kind}: {name} -->\n\n{to_markdown(known[name]())}\n<!-- end -->"

    filled = {page: COMPUTED.sub(compute, MARKED.sub(fill, text)) for page, text in pages.items()}
    changed = [page for page in pages if filled[page] != pages[page]]
    plots = {images / f"{one.name}.svg": one for blocks in content.values() for one in blocks if isinstance(one, Plot)}
    stale = [path for path, plot in plots.items() if not path.exists() or plot.digest not in read_text(path)]
    unused = sorted(set(images.glob("*.svg")) - plots.keys())
    if write:
        for page in changed:
            write_atomically(page, filled[page])
        for path in stale:
            write_atomically(path, draw_svg(plots[path]))
        for path in unused:
            path.unlink()
    return [str(path) for path in [*changed, *stale, *unused]]


def kept_windows(launch: Launch, is_first: bool) -> list[WindowRow]:
    """Returns the loss curve of a case's first launch, and the validations of every launch."""
    record = launch.record
    if not validates(record):
        windows = record.windows if is_first and record.kind == "train" else []
        return [{"step": window.get("step"), "loss": window.get("loss")} for window in windows]
    keys = ("step", "loss", "tokens_seen", "elapsed_s", "validation_loss")
    windows = [window for window in windows_of(launch) if is_first or "validation_loss" in window]
    return [cast(WindowRow, {key: value for key, value in window.items() if key in keys}) for window in windows]


def add(name: str, source: Path) -> None:
    """Copies the records, failed ones too, with only the windows that a block can show."""
    folder = Path("benchmarks/results", name)
    paths = sorted(path for path in source.rglob("run*.json") if ".set-aside" not in path.parts)
    if not paths:
        raise InputError(f"{source} holds no {RECORD_NAME}; give the folder that a sweep wrote")
    if any(folder.rglob("run*.json")):
        raise InputError(f"{folder} already holds records; remove them first, so that old and new do not mix")
    counts: dict[str, int] = {}
    launches = [Launch(path, read_measurement(path), {}) for path in paths]
    for launch in sorted(launches, key=lambda launch: launch.record.started_at):
        record = launch.record
        case = slug(str(getattr(record, "case", "case")))
        counts[case] = counts.get(case, 0) + 1
        record.windows = kept_windows(launch, is_first=counts[case] == 1)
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
