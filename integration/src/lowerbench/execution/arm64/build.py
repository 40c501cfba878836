"""Build the aarch64 runner and QEMU's counter, once for each ExecuTorch release, into a cache."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from lowerbench.errors import BadInputError
from lowerbench.execution.arm64.host import CROSS_COMPILER, download_command

_RUNNER, _COUNTER = (Path(__file__).with_name(name) for name in ("runner.cpp", "counter.c"))
_RELEASE = metadata.version("executorch").partition("+")[0]
_LIBRARIES = ("", "_threadpool", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized")
# The arguments of a harmless system call, by which the runner tells the counter when to count.
_MARKS = ("-DSTART=0x10BE0001", "-DSTOP=0x10BE0002")


def folder() -> Path:
    digest = hashlib.sha256(b"".join(p.read_bytes() for p in (_RUNNER, _COUNTER))).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "lowerbench" / f"arm64-{_RELEASE}-{digest[:12]}"


def steps() -> Iterator[str]:
    """Fill `folder()` unless that is done, and say what each step is before taking it."""
    if (final := folder()).is_dir():
        return
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".partial-") as scratch:
            wheel, built = Path(scratch, "wheel"), Path(scratch, "built")
            yield f"downloading ExecuTorch {_RELEASE} for aarch64, once"
            _call("download it", *download_command(), "--target", wheel, f"executorch=={_RELEASE}")
            yield f"compiling its runner into {final}"
            _compile(wheel / "executorch", built)
            built.rename(final)
    except OSError as error:
        if not final.is_dir():  # Another run may have been faster.
            raise BadInputError(f"cannot write {final}: {error}. Set XDG_CACHE_HOME.") from None


def _compile(package: Path, built: Path) -> None:
    built.mkdir()
    libraries = [shutil.copy(package / f"lib/libexecutorch{name}.so", built) for name in _LIBRARIES]
    headers = package / "include"
    _call(
        "compile the runner",
        *(CROSS_COMPILER, "-std=c++17", "-O1", *_MARKS, _RUNNER, "-o", built / "runner"),
        *(f"-I{headers}", f"-I{headers}/executorch/runtime/core/portable_type/c10"),
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        # Backends and kernels register themselves, so nothing refers to their libraries.
        *("-Wl,--no-as-needed", "-Wl,-rpath,$ORIGIN", f"-L{built}"),
        *(f"-l:{Path(library).name}" for library in libraries),
    )
    counter = built / "counter.so"
    _call("compile the counter", "cc", "-shared", "-fPIC", *_MARKS, _COUNTER, "-o", counter)


def _call(purpose: str, *command: str | Path) -> None:
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        print(ended.stderr)
        said = " ".join(ended.stderr.split())[-300:]
        raise BadInputError(
            f"xnnpack-arm64 needs the aarch64 runtime, and cannot {purpose}: {said}"
        )
