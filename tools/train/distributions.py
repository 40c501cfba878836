"""Build a package's wheel and sdist, check them, and upload them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.metadata import Metadata

from train.commands import TrainError, tool
from train.workspace import Package


@dataclass(frozen=True)
class Index:
    publish_url: str
    check_url: str  # its simple API, which tells what is there already


def build(tree: Path, package: Package, output: Path) -> list[Path]:
    """Build into the empty directory `output`. The wheel comes from the sdist, which proves it."""
    tool(tree, "uv", "build", package.directory, "--out-dir", output)
    (wheel,), (sdist,) = output.glob("*.whl"), output.glob("*.tar.gz")
    tool(tree, "twine", "check", "--strict", wheel, sdist)
    if faults := _faults(wheel):
        raise TrainError("\n".join(f"{wheel.name} {fault}." for fault in faults))
    return [wheel, sdist]


def publish(root: Path, files: list[Path], index: Index) -> None:
    """Upload what the index lacks. A file that is there with other contents is an error."""
    urls = ("--publish-url", index.publish_url, "--check-url", index.check_url)
    tool(root, "uv", "publish", *urls, *files)


def _faults(wheel: Path) -> list[str]:
    """What twine does not look for."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (record,) = (name for name in names if name.endswith(".dist-info/METADATA"))
        metadata = Metadata.from_email(archive.read(record), validate=False)
    faults = [
        f"requires {need.name} by URL, which an index rejects"
        for need in metadata.requires_dist or []
        if need.url
    ]
    if not metadata.license_files:
        faults.append("has no licence file")
    if not any(name.endswith("/py.typed") for name in names):
        faults.append("has no py.typed")
    return faults
