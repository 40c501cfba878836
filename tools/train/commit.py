"""Turn a plan into one release commit: versions, ranges and changelogs."""

from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.version import Version

from train.commands import git, tool
from train.plan import Plan
from train.workspace import Package, requirement_lists


def commit_release(tree: Path, plan: Plan) -> None:
    for package in plan.boarding:
        _rewrite_manifest(tree, package, plan)
        _towncrier(tree, package, "--yes")
        git(tree, "add", "--all", package.directory)
    versions = "\n".join(f"{package.name} {package.version}" for package in plan.boarding)
    names = ", ".join(package.name for package in plan.boarding)
    git(tree, "commit", "--message", f"Release {names}\n\n{versions}")


def draft_changelog(root: Path, package: Package) -> str:
    return _towncrier(root, package, "--draft")


def with_floor(need: Requirement, floor: Version) -> str:
    """`core>=0.1.0,<0.3` at 0.2.1 -> `core>=0.2.1,<0.3`. The ceiling is the maintainer's call."""
    kept = sorted(str(clause) for clause in need.specifier if clause.operator not in (">", ">="))
    extras = f"[{','.join(sorted(need.extras))}]" if need.extras else ""
    # Single quotes, which a TOML string need not escape.
    marker = f"; {need.marker}".replace('"', "'") if need.marker else ""
    return f"{need.name}{extras}{','.join([f'>={floor}', *kept])}{marker}"


def _rewrite_manifest(tree: Path, package: Package, plan: Plan) -> None:
    """Set the version, and raise each floor to the sibling that the package was tested with."""
    path = tree / package.manifest
    manifest: Any = tomlkit.parse(path.read_text("utf-8"))
    manifest["project"]["version"] = str(package.version)
    floors = {need: other.version for other in plan.after for need in package.ranges_on(other)}
    for texts in requirement_lists(manifest["project"]):
        for index, need in enumerate(map(Requirement, texts)):
            if need in floors:
                texts[index] = with_floor(need, floors[need])
    path.write_text(tomlkit.dumps(manifest), "utf-8")


def _towncrier(root: Path, package: Package, mode: str) -> str:
    where = ("--config", root / "pyproject.toml", "--dir", root / package.directory)
    return tool(root, "towncrier", "build", mode, *where, "--version", str(package.version))
