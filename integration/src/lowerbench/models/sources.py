"""Turn MODEL arguments into sources, and reject what is wrong without importing torch."""

import importlib.util
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lowerbench.errors import BadInputError, unknown

Kind = Literal["torchvision", "timm", "hf", "zoo", "zoo-full", "saved", "script", "pickled"]

_SUITES: tuple[Kind, ...] = ("zoo", "zoo-full")
_LIBRARIES: tuple[Kind, ...] = ("torchvision", "timm", "hf", *_SUITES)
_SCRIPT = re.compile(r"(?P<path>.+?\.py):(?P<name>\w+)(?:\[(?P<member>.*)\])?", re.I | re.S)
_FORMS = (
    "Give FILE.py, FILE.py:NAME, FILE.pt2, torchvision:NAME, timm:NAME, hf:NAME, zoo or zoo-full."
)
_HOW_TO_SAVE = "Save it with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."


@dataclass(frozen=True)
class Source:
    """Where a model, or a suite of them, comes from.

    `name` is a library's model, a name in a script, or the class of a module that `lowerbench.run`
    has pickled. `member` is a key of a script's suite.
    """

    kind: Kind
    path: Path | None = None
    name: str = ""
    member: str | None = None

    def __str__(self) -> str:
        if self.kind == "pickled":
            return self.name
        member = "" if self.member is None else f"[{self.member}]"
        return f"{self.path or self.kind}{':' if self.name else ''}{self.name}{member}"


def parse(argument: str) -> Source:
    # A file of that very name wins over any other reading.
    if not os.path.isfile(argument):  # noqa: PTH113  (Path raises on a name that is too long)
        prefix, colon, name = argument.partition(":")
        for library in _LIBRARIES:
            if prefix.lower().replace("_", "-") == library and (name or library in _SUITES):
                _require_transformers(library)
                return Source(library, name=name.strip())
        if match := _SCRIPT.fullmatch(argument):
            return Source("script", readable(match["path"]), match["name"], match["member"])
        if colon and prefix.isalpha():
            raise unknown("model library", prefix, _LIBRARIES, _FORMS)
    path = readable(argument)
    if path.suffix.lower() == ".py":
        return Source("script", path)
    _require_exported_program(path)
    return Source("saved", path)


def _require_transformers(library: Kind) -> None:
    if library in ("hf", "zoo-full") and not importlib.util.find_spec("transformers"):
        raise BadInputError(
            f"{library} needs transformers, which is lowerbench's extra `hf`. "
            "Install it with: pip install transformers"
        )


def is_pte(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb"(?s)....ET\d\d", file.read(8)) is not None


def readable(name: str | Path, advice: str = _FORMS) -> Path:
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise BadInputError(f"{path} is empty.")
    except FileNotFoundError:
        beside = (str(other) for other in path.parent.glob(f"*{path.suffix or '.py'}"))
        raise unknown("file", str(name), beside, f"It does not exist. {advice}") from None
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}. {advice}") from None
    return path


def _require_exported_program(path: Path) -> None:
    """Tell torch's kinds of archive apart by their entries, whatever the suffix says."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith(b"PK"):
            raise BadInputError(f"{path} is truncated or damaged. Save or copy it again.") from None
        if is_pte(path):
            raise BadInputError(
                f"{path} is already lowered. Give it to `lowerbench check`."
            ) from None
        # torch.save wrote bare pickles before it wrote archives.
        entries = {"data.pkl"} if start.startswith(b"\x80") else set()
    if entries & {"archive_format", "serialized_exported_program.json"}:
        return
    if "constants.pkl" in entries:
        raise BadInputError(f"{path} is TorchScript, which ExecuTorch cannot lower. {_HOW_TO_SAVE}")
    if "data.pkl" in entries:
        raise BadInputError(
            f"{path} is a state_dict or another torch.save file, and holds no graph. {_HOW_TO_SAVE}"
        )
    raise BadInputError(f"{path} is neither a Python script nor an exported program. {_FORMS}")
