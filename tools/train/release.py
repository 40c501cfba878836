"""Run the train.

The train keeps no record of its progress. After the release commit, each step makes one thing
true of every package's current version (built, tagged, on the index) and leaves alone what is
true already. So the same command finishes a run that failed, in this clone or in a fresh one.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from train.commands import git, scratch_checkout
from train.commit import commit_release
from train.distributions import Index, build, publish
from train.plan import Plan
from train.workspace import UNRELEASED, Package, is_tagged, release_commit


def release(root: Path, plan: Plan, index: Index | None) -> None:
    """Cut the plan into the current branch and `dist/`. Publish only if given an index."""
    released = [package for package in plan.after if package.version != UNRELEASED]
    with TemporaryDirectory(prefix="train-") as staging, scratch_checkout(root, "HEAD") as tree:
        if plan.boarding:
            commit_release(tree, plan)
        built = {
            package: _build(tree, package, Path(staging, package.name)) for package in released
        }
        # Only a commit whose distributions passed their checks reaches the branch.
        git(root, "merge", "--ff-only", git(tree, "rev-parse", "HEAD"))
        _tag(root, [*plan.before, *released])

        dist = root / "dist"
        dist.mkdir(exist_ok=True)
        for files in built.values():
            for file in files:
                shutil.copy(file, dist)
                print(f"built dist/{file.name}")

        if index is None:
            print("Nothing was published.")
            return
        for package, files in built.items():
            publish(root, files, index)
            print(f"{package.name} {package.version} is on the index")


def _build(tree: Path, package: Package, output: Path) -> list[Path]:
    """Build from the package's release commit: later work must not ship under its version."""
    with scratch_checkout(tree, release_commit(tree, package)) as source:
        return build(source, package, output)


def _tag(root: Path, packages: Iterable[Package]) -> None:
    for package in packages:
        if package.version != UNRELEASED and not is_tagged(root, package):
            message = f"{package.name} {package.version}"
            git(root, "tag", "--message", message, package.tag, release_commit(root, package))
            print(f"tagged {package.tag}")
