"""Decide which packages board the train, and at what version. Nothing here writes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from train.commands import TrainError, git
from train.workspace import (
    UNRELEASED,
    Package,
    as_released,
    is_tagged,
    read_packages,
    read_settings,
)


@dataclass(frozen=True)
class Plan:
    """Every package before and after the train, dependencies first."""

    before: list[Package]
    after: list[Package]

    @property
    def boarding(self) -> list[Package]:
        return [package for package in self.after if package not in self.before]


def make_plan(root: Path) -> Plan:
    """Plan the next release, or raise with everything that must change first."""
    if changes := git(root, "status", "--porcelain", "--untracked-files=normal"):
        raise TrainError(f"The tree is dirty. Commit or remove these changes:\n{changes}")
    if git(root, "rev-parse", "--is-shallow-repository") == "true":
        raise TrainError("The train reads past releases from history. Run git fetch --unshallow.")

    kinds = {kind["directory"]: kind["bump"] for kind in read_settings(root)["towncrier"]["type"]}
    before = read_packages(root)
    after = [
        replace(package, version=bump(package.version, _requested_bumps(root, package, kinds)))
        for package in before
    ]
    plan = Plan(before, after)
    if problems := list(dict.fromkeys(_problems(root, plan))):
        raise TrainError("\n".join(problems))
    return plan


def bump(version: Version, parts: set[str]) -> Version:
    """Raise the most significant of `parts`. A first release is 0.1.0, whatever it holds.

    Before 1.0.0 a breaking change raises the minor version, since 1.0.0 would promise stability.
    """
    if not parts:
        return version
    if version == UNRELEASED:
        return Version("0.1.0")
    if "major" in parts and version.major:
        return Version(f"{version.major + 1}.0.0")
    if parts & {"major", "minor"}:
        return Version(f"{version.major}.{version.minor + 1}.0")
    return Version(f"{version.major}.{version.minor}.{version.micro + 1}")


def _requested_bumps(root: Path, package: Package, kinds: Mapping[str, str]) -> set[str]:
    """Read the package's fragments. towncrier would pass over a misnamed one in silence."""
    parts = set()
    for name in git(root, "ls-files", "-z", package.directory / "changelog.d").split("\0"):
        fragment = Path(name)
        if not name or fragment.name.startswith("."):
            continue
        kind = Path(fragment.stem).suffix.removeprefix(".")
        if fragment.suffix != ".md" or kind not in kinds or fragment.parent.name != "changelog.d":
            raise TrainError(
                f"{fragment} is not named changelog.d/+NAME.KIND.md. "
                f"KIND is one of: {', '.join(kinds)}."
            )
        if not (root / fragment).read_bytes().strip():
            raise TrainError(f"{fragment} is empty. Say what changed for users, or remove it.")
        parts.add(kinds[kind])
    return parts


def _problems(root: Path, plan: Plan) -> Iterator[str]:
    for package in plan.after:
        if package in plan.boarding:
            if is_tagged(root, package):
                yield f"The tag {package.tag} exists already. Pull that release, or delete the tag."
            yield from _unmet_ranges(package, plan)
        elif package.version != UNRELEASED:
            yield from _unmet_ranges(as_released(root, package), plan)


def _unmet_ranges(package: Package, plan: Plan) -> Iterator[str]:
    """Each range on one of our packages must admit the newest release of that package."""
    for other in plan.after:
        for need in package.ranges_on(other):
            if other.version == UNRELEASED:
                yield (
                    f"{package.name} needs {other.name}, which has never been released. "
                    f"Add a fragment to {other.directory}/changelog.d."
                )
            elif other.version not in need.specifier:
                remedy = (
                    f"Make the range in {package.manifest} admit it "
                    f"(for example <{bump(other.version, {'minor'})})"
                )
                if package not in plan.boarding:
                    remedy += (
                        f", and add a fragment to {package.directory}/changelog.d to ship that"
                    )
                yield (
                    f"{package.name} {package.version} requires {need}, which leaves out "
                    f"{other.name} {other.version}. {remedy}."
                )
