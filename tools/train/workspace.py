"""What the repository says about each package: its version, its needs and its last release."""

import re
import tomllib
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from train.commands import git

UNRELEASED = Version("0.0.0")


@dataclass(frozen=True)
class Package:
    name: str
    directory: Path  # relative to the root of the repository
    version: Version
    requirements: tuple[Requirement, ...]  # those of the extras too

    @property
    def manifest(self) -> Path:
        return self.directory / "pyproject.toml"

    @property
    def tag(self) -> str:
        return f"{self.name}-v{self.version}"

    def ranges_on(self, other: "Package") -> list[Requirement]:
        """This package's requirements on `other`. An extra that names its own package is none."""
        if other.name == self.name:
            return []
        return [need for need in self.requirements if canonicalize_name(need.name) == other.name]


def read_settings(root: Path) -> dict[str, Any]:
    """The `tool` table of the workspace."""
    settings: dict[str, Any] = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]
    return settings


def read_packages(root: Path) -> list[Package]:
    """The members of the workspace, each after those that it depends on."""
    packages = [
        _parse(manifest.parent.relative_to(root), manifest.read_text("utf-8"))
        for member in read_settings(root)["uv"]["workspace"]["members"]
        for manifest in sorted(root.glob(f"{member}/pyproject.toml"))
    ]
    needs = {user: [other for other in packages if user.ranges_on(other)] for user in packages}
    return list(TopologicalSorter(needs).static_order())


def requirement_lists(project: Any) -> list[list[str]]:
    """The lists of a `project` table that end up in a distribution's metadata."""
    return [project.get("dependencies", []), *project.get("optional-dependencies", {}).values()]


def is_tagged(root: Path, package: Package) -> bool:
    return bool(git(root, "tag", "--list", package.tag))


def release_commit(root: Path, package: Package) -> str:
    """The commit of the package's current version: its tag, or else the commit that set it."""
    if is_tagged(root, package):
        return git(root, "rev-parse", f"refs/tags/{package.tag}^{{commit}}")
    line = f"^version *= *.{re.escape(str(package.version))}[\"']"
    history = git(root, "log", "--reverse", "--format=%H", f"-G{line}", "--", package.manifest)
    return history.split()[0]


def as_released(root: Path, package: Package) -> Package:
    """The package as its users have it. Later edits to its ranges have not reached them."""
    manifest = git(root, "show", f"{release_commit(root, package)}:{package.manifest.as_posix()}")
    return _parse(package.directory, manifest)


def _parse(directory: Path, manifest: str) -> Package:
    project = tomllib.loads(manifest)["project"]
    requirements = tuple(
        Requirement(text) for texts in requirement_lists(project) for text in texts
    )
    name = canonicalize_name(project["name"])
    return Package(name, directory, Version(project["version"]), requirements)
