"""Checks out and builds commits of a git repository in a scratch folder. The user's own tree is not touched."""

import logging
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from titan.bench.launcher import run_process
from titan.bench.measure import DoesNotRun
from titan.spec.errors import InputError

log = logging.getLogger(__name__)


def git(repository: Path, *arguments: str) -> str:
    if not shutil.which("git"):
        raise InputError("git is not on PATH; install it")
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"git {arguments[0]} in {repository}: {done.stderr.strip()}; check --repo and the commits")
    return done.stdout.strip()


def resolve_commit(repository: Path, revision: str) -> str:
    git(repository, "rev-parse", "--git-dir")
    try:
        return git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except InputError:
        raise InputError(f"{revision!r} is not a commit of {repository}; give a hash, a branch or a tag") from None


def commits_between(repository: Path, good: str, bad: str) -> list[str]:
    """Returns the commits from `good` to `bad`.

    It follows first parents where it can, so a merged branch is one step.
    """
    first, last = resolve_commit(repository, good), resolve_commit(repository, bad)
    listing = git(repository, "rev-list", "--ancestry-path", "--parents", f"{first}..{last}").splitlines()
    parents = {commit: rest for commit, *rest in map(str.split, listing)}
    if last not in parents:
        raise InputError(f"--good {good} is not an ancestor of --bad {bad}; give the older commit as --good")
    line = [last]
    while line[-1] != first:
        line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == first))
    return line[::-1]


class Worktrees:
    """A git worktree for each commit that is asked for. They are all removed when the `with` block ends."""

    def __init__(self, repository: Path, build: str | None, logs: Path) -> None:
        self.repository, self.build, self.logs = repository, build, logs
        self.failures: dict[str, str] = {}

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="titan-worktrees-"))
        return self

    def __exit__(self, *_: object) -> None:
        for tree in list(self.scratch.iterdir()):
            # With the folder gone, git forgets the worktree whatever a build left in it.
            shutil.rmtree(tree, ignore_errors=True)
            subprocess.run(["git", "-C", self.repository, "worktree", "remove", "--force", tree], capture_output=True)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def checkout(self, commit: str) -> Path:
        """Returns the commit's tree, which is built the first time. Raises `DoesNotRun` if the build failed."""
        tree = self.scratch / commit[:12]
        if not tree.exists():
            git(self.repository, "worktree", "add", "--detach", str(tree), commit)
            if self.build:
                log.info(f"{tree.name}: building")
                exited = run_process(self.build, self.logs / tree.name / "build.log", None, cwd=tree)
                if exited.failure:
                    self.failures[commit] = f"{tree.name}: the build failed with {exited.failure}; see {exited.log}"
        if commit in self.failures:
            raise DoesNotRun(self.failures[commit])
        return tree
