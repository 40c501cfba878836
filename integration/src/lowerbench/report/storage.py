"""Start, save and open reports."""

import contextlib
import json
import os
import platform
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import psutil

from lowerbench.errors import BadInputError
from lowerbench.report.format import SCHEMA_VERSION, Machine, Report, Result

_PACKAGES = (
    *("lowerbench", "core-dimorder", "coreml-padfix", "arm-flip"),
    *("executorch", "torch", "torchao", "torchvision", "timm"),
    *("coremltools", "tosa-tools", "ethos-u-vela", "ai-ml-sdk-model-converter"),
)


def new_report(arguments: Sequence[str]) -> Report:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Report(
        schema_version=SCHEMA_VERSION,
        complete=False,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        arguments=tuple(arguments),
        versions=versions,
        machine=Machine(
            system=platform.platform(),
            processor=_processor(),
            cores=os.cpu_count(),
            memory_bytes=psutil.virtual_memory().total,
        ),
        results=(),
    )


def with_relative_files(result: Result) -> Result:
    """`result`, with no source file in a folder that only this machine has."""

    def relative(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: relative(part, name) for name, part in value.items()}
        if isinstance(value, tuple | list):
            return [relative(part) for part in value]
        return _relative(Path(value)) if key == "file" and value else value

    return msgspec.convert(relative(msgspec.to_builtins(result)), Result)


def _relative(file: Path) -> str:
    packages = [p for p in file.parents if p.name in ("site-packages", "dist-packages")]
    # A checkout of lowerbench is not among the installed packages.
    roots = (*packages, Path(__file__).parents[2], Path.cwd())
    root = next((root for root in roots if file.is_relative_to(root)), file.parent)
    return file.relative_to(root).as_posix()


def encode(report: Report) -> bytes:
    # Not msgspec's encoder: a file name that is not UTF-8 would make it fail.
    text = json.dumps(msgspec.to_builtins(report), indent=1, ensure_ascii=False, allow_nan=False)
    return (text + "\n").encode(errors="replace")


def schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Report), indent=1)


def load(path: Path) -> Report:
    """Open a `report.json`, or the one in a folder."""
    if path.is_dir():
        path /= "report.json"
    try:
        # Given bytes, json finds the encoding and skips a byte-order mark.
        data = path.read_bytes()
        if data[4:6] == b"ET":
            raise BadInputError(
                f"{path} is a program, not a report. Give it to `lowerbench check`."
            )
        content = json.loads(data)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is empty, cut short, or not JSON: {error}.") from None
    version = content.get("schema_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise BadInputError(
            f"{path} has schema version {version}, and this lowerbench reads up to "
            f"{SCHEMA_VERSION}. Upgrade lowerbench."
        )
    try:
        return msgspec.convert(content, Report, strict=False)
    except msgspec.ValidationError as error:
        raise BadInputError(f"{path} is not a lowerbench report: {error}.") from None


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
