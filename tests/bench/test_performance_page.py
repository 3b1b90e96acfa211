import shutil
import subprocess

import pytest

from scripts.update_performance import main
from tests.bench.records import write_runs


@pytest.mark.slow
def test_every_page_is_up_to_date(capsys):
    assert main(["--check"]) == 0, capsys.readouterr()


@pytest.mark.slow
def test_blocks_follow_their_records(tmp_path, capsys):
    page, folder, root = tmp_path / "docs/performance.md", tmp_path / "benchmarks/results/gpu", f"--root={tmp_path}"
    folder.mkdir(parents=True)
    page.parent.mkdir()
    page.write_text("Before.\n<!-- results: gpu -->\n<!-- end -->\nAfter.\n")
    (folder / "block.toml").write_text('sections = ["results", "ratios", "loss"]\nbaselines = ["peer*"]')
    write_runs(tmp_path / "sweep", [100, 101, 102], case="peer 1", applied__trainer="peer 1")
    write_runs(tmp_path / "sweep", [200, 202, 204], case="ours")
    assert main([root, "--add", "gpu", str(tmp_path / "sweep")]) == 0
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n")
    assert "| `ours` | `peer 1` | 2.000 (" in text and "Measured on NVIDIA H100 with PyTorch 2.13.0" in text

    image = tmp_path / "docs/plots/gpu-loss.svg"
    image.write_text(image.read_text().replace("<g ", "<g  "))  # as another matplotlib would draw it
    assert main([root, "--check"]) == 0

    first = folder / "run-ours-01.json"
    first.write_text(first.read_text().replace('"loss": 5.0', '"loss": 5.5'))
    capsys.readouterr()
    assert main([root, "--check"]) == 1
    stale = capsys.readouterr().out
    assert "gpu-loss.svg is stale" in stale and "performance.md is stale" in stale and page.read_text() == text
    assert (main([root]), main([root, "--check"])) == (0, 0)


def test_a_block_may_stand_on_any_page_and_hide_cases(tmp_path):
    page, folder = tmp_path / "docs/other.md", tmp_path / "benchmarks/results/gpu"
    for case in ("shown", "left out"):
        write_runs(folder, [100], case=case)
    (folder / "block.toml").write_text('sections = ["results"]\nhidden = ["left*"]')
    page.parent.mkdir()
    page.write_text("<!-- results: gpu -->\n<!-- end -->\n")
    assert main([f"--root={tmp_path}"]) == 0
    assert "`shown`" in page.read_text() and "left out" not in page.read_text()


@pytest.mark.parametrize("names", [[], ["gpu", "cpu"], ["gpu", "gpu"]])
def test_folders_and_markers_must_match(tmp_path, names):
    markers = "".join(f"<!-- results: {name} -->\n<!-- end -->\n" for name in names)
    write_runs(tmp_path / "benchmarks/results/gpu", [100])
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text(markers)
    assert main([f"--root={tmp_path}", "--check"]) == 2


def test_a_block_says_if_its_commit_is_not_in_the_repository(tmp_path):
    def git(*words):
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "core.hooksPath=none"]
        return subprocess.check_output(["git", *author, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "First")
    commits = {"here": git("rev-parse", "HEAD"), "gone": "0123456789ab" + "0" * 28, "unnamed": None}
    (tmp_path / "docs").mkdir()
    for name, commit in commits.items():
        folder = write_runs(tmp_path / "benchmarks/results" / name, [100], environment__git_commit=commit)
        (folder / "block.toml").write_text('sections = ["results"]')
        (tmp_path / f"docs/{name}.md").write_text(f"<!-- results: {name} -->\n<!-- end -->\n")
    assert main([f"--root={tmp_path}"]) == 0
    pages = {name: (tmp_path / f"docs/{name}.md").read_text() for name in commits}
    assert commits["here"][:12] in pages["here"] and "cannot be traced" not in pages["here"]
    assert "Commit 0123456789ab is not in this repository" in pages["gone"]
    assert "name no commit" in pages["unnamed"]

    shutil.rmtree(tmp_path / ".git")  # as in a source archive, where no commit can be looked up
    assert main([f"--root={tmp_path}", "--check"]) == 0
