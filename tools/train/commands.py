"""The programs that the train drives, and the error that stops it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


class TrainError(Exception):
    """The train cannot go on. The message says why, and what to change."""


def git(directory: Path, *arguments: str | Path) -> str:
    """Run git and return its output. Without optional locks, a query writes nothing."""
    return _run(f"git {arguments[0]}", directory, "git", "--no-optional-locks", *arguments)


def tool(directory: Path, name: str, *arguments: str | Path) -> str:
    """Run a tool that is installed beside the train, and return its output."""
    return _run(f"{name} {arguments[0]}", directory, sys.executable, "-m", name, *arguments)


@contextmanager
def scratch_checkout(root: Path, commit: str) -> Iterator[Path]:
    """Check `commit` out in a temporary work tree, so that a failure leaves `root` untouched."""
    with TemporaryDirectory(prefix="train-") as directory:
        tree = Path(directory).resolve() / "checkout"
        git(root, "worktree", "add", "--detach", tree, commit)
        try:
            yield tree
        finally:
            git(root, "worktree", "remove", "--force", tree)


def _run(label: str, directory: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TrainError(f"{label} failed:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout.rstrip()
