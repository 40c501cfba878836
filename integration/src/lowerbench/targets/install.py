"""The command that installs an add-on from the same place as lowerbench itself.

Our names are not on PyPI, so a bare name could fetch a stranger's package.
"""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

_CORE = "core-dimorder"


def install_command(add_on: str) -> str:
    distribution = metadata.distribution("lowerbench")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    python = shlex.quote(sys.executable)
    uses_uv = (distribution.read_text("INSTALLER") or "").strip() == "uv"
    installer = f"uv pip install --python {python}" if uses_uv else f"{python} -m pip install"
    # pip would look for the core by name, unless the same command says where it is.
    return f"{installer} {_location(origin, _CORE)} {_location(origin, add_on)}"


def _location(origin: dict[str, Any], package: str) -> str:
    """Where `package` is, given where lowerbench came from (PEP 610)."""
    url = origin.get("url", "")
    subdirectory = f"#subdirectory=packages/{package}"
    if vcs := origin.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{url}@{vcs['commit_id']}{subdirectory}")
    if url.startswith("file:"):
        path = Path(url2pathname(urlparse(url).path)) / origin.get("subdirectory", "")
        if found := _near(path, package):
            editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
            return editable + shlex.quote(str(found))
    elif "subdirectory" in origin:
        return shlex.quote(url + subdirectory)
    return f"PATH/TO/lowerkit/packages/{package}"


def _near(path: Path, package: str) -> Path | None:
    """The package's newest wheel or sdist beside `path`, or its folder in the same checkout."""
    archives = path.parent.glob(f"{package.replace('-', '_')}-*{path.suffix}")
    if path.is_file() and (beside := sorted(archives, key=lambda file: file.stat().st_mtime)):
        return beside[-1]
    folders = (parent / "packages" / package for parent in path.parents)
    return next((folder for folder in folders if (folder / "pyproject.toml").is_file()), None)
