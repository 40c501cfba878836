"""Whether a backend's toolchain can work here, learned without importing it."""

import functools
import importlib.util
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from shutil import which
from typing import NamedTuple

from lowerbench.execution.arm64 import host
from lowerbench.settings import Settings
from lowerbench.targets.install import install_command


class Obstacle(NamedTuple):
    """Why a target cannot work here: in `brief` for a table, and with `advice` on what to do."""

    brief: str
    advice: str


def add_on(name: str) -> Obstacle | None:
    if importlib.util.find_spec(name.replace("-", "_")):
        return None
    return Obstacle(f"needs {name}", f"Install {name} with: {install_command(name)}")


def arm64(settings: Settings) -> Obstacle | None:
    if host.IS_NATIVE:
        return None
    if sys.platform != "linux":
        return Obstacle("needs Linux or Arm", "QEMU runs aarch64 programs only on Linux.")
    if missing := [name for name in (host.QEMU, host.CROSS_COMPILER, "cc") if not which(name)]:
        return Obstacle("needs QEMU and GCC", f"There is no {missing[0]}. Run: {host.INSTALL}")
    if not host.download_command():
        command = f"{shlex.quote(sys.executable)} -m ensurepip"
        return Obstacle("needs pip", f"Install pip with: {command}")
    if host.emulates(cpu := settings.arm_cpu):
        return None
    others = " or ".join(f"--arm-cpu {other}" for other in host.CORES if host.emulates(other))
    advice = f"This QEMU cannot emulate a {cpu}. Install QEMU 7.2 or later"
    return Obstacle(
        "needs a newer QEMU", f"{advice}, or give {others}." if others else f"{advice}."
    )


def coremltools(_: Settings) -> Obstacle | None:
    if not (package := importlib.util.find_spec("coremltools")):
        return _missing("coremltools")
    if any(Path(str(package.origin)).parent.glob("libmilstoragepython*")):
        return None
    return Obstacle(
        "broken coremltools",
        "This coremltools was built from source, without the library that writes weights. "
        "Use a platform and a Python for which it has a wheel.",
    )


def tosa(_: Settings) -> Obstacle | None:
    found = map(importlib.util.find_spec, ("tosa_serializer", "tosa_reference_model"))
    return None if all(found) else _missing("tosa-tools")


def vela(settings: Settings) -> Obstacle | None:
    has_vela = importlib.util.find_spec("ethosu")
    return tosa(settings) or (None if has_vela else _missing("ethos-u-vela"))


def vgf(settings: Settings) -> Obstacle | None:
    return tosa(settings) or _model_converter()


@functools.cache
def _model_converter() -> Obstacle | None:
    name = "model-converter"
    if not (program := which(name, path=sysconfig.get_path("scripts")) or which(name)):
        return _missing("ai-ml-sdk-model-converter", "converter")
    ended = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    if ended.returncode == 0:
        return None
    said = ended.stderr.strip().partition("\n")[0]
    return Obstacle("broken converter", f"VGF's {name} does not start on this system: {said}")


def _missing(package: str, brief: str = "") -> Obstacle:
    return Obstacle(
        f"needs {brief or package}",
        f"{package} is not installed. The add-on brings it on platforms that have its wheel.",
    )
