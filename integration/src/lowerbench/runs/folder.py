"""The output folder. It may hold the user's files too, and those are never touched."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lowerbench.errors import BadInputError, is_disk_full

# How each of our reports starts, to tell it from a user's file of the same name.
_SIGNATURE = re.compile(rb'"generator": ?"lowerbench"|<!-- lowerbench -->|content="lowerbench"')
_REPORTS = ("report.json", "report.md", "report.html")
_LEDGER = ".lowerbench"
_RESERVE_BYTES = 256 * 1024


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one. A failure leaves nothing behind."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.lowerbench-partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_foreign_report(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if path.is_file():
        with path.open("rb") as file:
            if _SIGNATURE.search(file.read(512)):
                return
    raise BadInputError(f"{path} exists, and lowerbench did not write it. Move it, or change -o.")


class Folder:
    """Hands out paths, and lists them in a ledger so that a later run knows which are ours."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._ours = set((self.path / _LEDGER).read_text(errors="replace").splitlines())
        self._reserve = self.claim(".reserve", "")

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["Folder"]:
        for name in _REPORTS:
            refuse_foreign_report(path / name)
        with contextlib.ExitStack() as stack:
            try:
                (path / "logs").mkdir(parents=True, exist_ok=True)
                ledger = stack.enter_context((path / _LEDGER).open("a"))
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                folder = cls(path)
            except BlockingIOError:
                raise BadInputError(f"another run is writing to {path}. Change -o.") from None
            except OSError as error:
                raise BadInputError(f"cannot write to {path}: {error.strerror}.") from None
            stack.callback(folder._clean)
            # Room for the last report, should the disk fill up.
            with contextlib.suppress(OSError):
                write_atomically(folder._reserve, os.urandom(_RESERVE_BYTES))
            yield folder

    def pte(self, model: str, target: str, variant: str) -> Path:
        return self.claim(f"{file_stem(model)}.{target}.{variant}", ".pte")

    def log(self, *parts: str) -> Path:
        path = self.claim("logs/" + ".".join(parts), ".log")
        path.touch()
        return path

    def claim(self, stem: str, suffix: str) -> Path:
        """A free path. What an earlier run left there goes, so that it is not shipped as new."""
        numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
        name = next(
            name
            for name in itertools.chain([stem + suffix], numbered)
            if name in self._ours or not os.path.lexists(self.path / name)
        )
        if name not in self._ours:
            with (self.path / _LEDGER).open("a") as ledger:
                ledger.write(name + "\n")
            self._ours.add(name)
        (self.path / name).unlink(missing_ok=True)
        return self.path / name

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def write_report(self, name: str, content: bytes) -> None:
        try:
            write_atomically(self.path / name, content)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._clean()
            write_atomically(self.path / name, content)

    def _clean(self) -> None:
        self._reserve.unlink(missing_ok=True)
        # A worker that is killed while it writes cannot tidy up.
        for partial in self.path.glob(".*.lowerbench-partial"):
            partial.unlink(missing_ok=True)


def file_stem(model: str) -> str:
    """A name that is safe on any file system, and that differs for different models."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", model.rpartition("/")[2]).strip("-")[-60:]
    digest = hashlib.sha256(model.encode(errors="replace")).hexdigest()[:6]
    return f"{readable or 'model'}-{digest}"
