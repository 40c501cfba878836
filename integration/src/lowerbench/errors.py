"""Faults, told in one line."""

import difflib
import errno
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_LONGEST_CAUSE = 300
# ExecuTorch's runtime and Vela print their reasons, and raise only a code.
_COMPLAINT = re.compile(
    r"^(?:[EF] [\d:.]+ executorch:|\[)(?!cpuinfo|threadpool)\w+\.\w+:\d+\] (.+)|^Error: (.+)"
)
_FAILED_KERNEL = re.compile(r"KernelCall failed .* in operator (\S+):")
_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


class BadInputError(Exception):
    """The user gave something that cannot be used. The message says what, and what to do."""


class UnverifiableError(Exception):
    """The program may be right, but this machine cannot compute its outputs."""


class NativeError(RuntimeError):
    """Native code printed its reason and gave up. The message is its error code, if it has one."""


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> BadInputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.5)
    hint = f"Did you mean {spellings[nearest[0]]}?" if nearest else otherwise
    return BadInputError(f"unknown {what} {name!r}. {hint}".strip())


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, so only its words tell.
    error = innermost(error)
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def innermost(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def origin(error: BaseException) -> str:
    """The innermost error's type, and the function that raised it."""
    error = innermost(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" in {Path(f.filename).name}:{f.name}" for f in frames)


def root_cause(error: BaseException) -> str:
    """The innermost error's first paragraph. Outer ones only say which pass was running."""
    error = innermost(error)
    if is_out_of_memory(error):
        return "out of memory"
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    paragraph = " ".join(message.strip().split("\n\n")[0].split())
    if len(paragraph) > _LONGEST_CAUSE:
        # A compiler's own words come last, after the command that ran it.
        paragraph = f"{paragraph[: _LONGEST_CAUSE // 2]} ... {paragraph[-_LONGEST_CAUSE // 2 :]}"
    return f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__


def cause_at_users_line(error: BaseException) -> str:
    """`root_cause`, after the innermost line of the user's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{Path(error.filename).name}:{error.lineno}: {root_cause(error)}"
    frames = traceback.extract_tb(error.__traceback__)
    inner = error.__cause__
    while inner is not None:
        frames += traceback.extract_tb(inner.__traceback__)
        inner = inner.__cause__
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_file() and {*_LIBRARIES, Path(__file__).parent}.isdisjoint(path.parents):
            return f"{path.name}:{frame.lineno} `{frame.line}`: {root_cause(error)}"
    return root_cause(error)


def native_complaint(log: Path) -> str:
    """The first thing that native code objected to in `log`, or an empty string."""
    try:
        text = log.read_text(errors="replace")
    except OSError:
        return ""
    matches = filter(None, map(_COMPLAINT.match, text.splitlines()))
    complaint = next((match[1] or match[2] for match in matches), "").strip(": ")
    kernel = _FAILED_KERNEL.search(text)
    return f"{kernel[1]}: {complaint}" if kernel else complaint
