"""The manual's links resolve, and it names the commands, flags and files that exist."""

import re
from pathlib import Path
from typing import get_args

import pytest

from tests.tiny import ROOT
from titan.cli.main import COMMANDS, main
from titan.spec.failure import FailureKind

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tools/*/*.md")])
SOURCE_FOLDERS = ("titan", "scripts", "benchmarks", "examples", "tools", "train_configs")
FLAG = r"(?<![\w-])--[a-z][\w.-]*\w"


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, folder: Path, page: Path | None = None) -> bool:
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not resolves(link, page.parent, page)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_page_that_the_source_names_exists():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".sh", ".toml")]
    pattern = r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?"  # a slash before it means another project's URL
    named = [(path, link) for path in sources for link in re.findall(pattern, path.read_text())]
    assert len(named) > 10
    assert [(str(path), link) for path, link in named if not resolves(link, ROOT)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_reference_has_every_flag(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # so that no flag is wrapped
    assert main([command, "--help"]) == 0
    option_lines = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", capsys.readouterr().out)
    flags = set(re.findall(FLAG, " ".join(option_lines)))
    assert "--help" in flags
    parts = (ROOT / "docs/commands.md").read_text().split("\n## ")
    sections = {part.partition("\n")[0]: part for part in parts}
    documented = sections["Common options"] + sections[f"`titan {command}`"]
    assert flags - set(re.findall(FLAG, documented)) == {"--help"}


def test_troubleshooting_has_every_kind_of_failure():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert [kind for kind in get_args(FailureKind) if f"| `{kind}` |" not in page] == []


def test_the_map_of_the_code_names_files_and_functions_that_exist():
    text = prose(ROOT / "CONTRIBUTING.md")
    paths = re.findall(r"`([\w/]+(?:\.py|\.sh|/))`", text)
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "titan" / path).exists()] == []
    named = re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", text)
    assert len(named) > 20
    for name, path in named:
        source = (ROOT / path if (ROOT / path).exists() else ROOT / "titan" / path).read_text()
        for part in name.split("."):
            assert re.search(rf"(?m)^\s*(def |class )?{part}\b ?[(:=]", source), f"{path} does not define {name}"
