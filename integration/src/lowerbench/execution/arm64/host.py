"""What this machine has for running aarch64 programs. It imports no torch."""

import importlib.util
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from shutil import which

IS_NATIVE = platform.machine().lower() in ("aarch64", "arm64")
QEMU, CROSS_COMPILER = "qemu-aarch64", "aarch64-linux-gnu-g++"
INSTALL = "sudo apt-get install qemu-user g++-aarch64-linux-gnu gcc"
# QEMU's model for each core, and the core's part number. QEMU 7 has no core with i8mm, and its
# `max` computes int8 wrongly with SVE and SME.
CORES = {
    "cortex-a53": ("cortex-a53", 0xD03),
    "cortex-a76": ("cortex-a76", 0xD0B),
    "cortex-a710": ("max,sve=off,sme=off,pauth=off", 0xD47),
}


def loader() -> Path:
    """The dynamic loader for aarch64, beside its C library."""
    return Path(_ask(CROSS_COMPILER, "-print-file-name=ld-linux-aarch64.so.1").strip()).resolve()


def emulates(cpu: str) -> bool:
    """The loader is a program too, so it can try the core."""
    return "ld.so" in _ask(QEMU, "-cpu", CORES[cpu][0], str(loader()), "--version")


def can_count() -> bool:
    """A static QEMU loads no plugin, and QEMU 9 has dropped the call that the counter makes."""
    is_old = re.search(r"version [4-8]\.", _ask(QEMU, "--version"))
    return bool(is_old) and "-plugin" in _ask(QEMU, "-h")


def _ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def download_command() -> list[str]:
    """The start of a command that unpacks an aarch64 wheel, or nothing without pip and uv."""
    options = ["pip", "install", "--no-deps", "--only-binary=:all:"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", *options, "--no-compile", "--platform=manylinux_2_28_aarch64"]
    if uv := which(os.environ.get("UV", "uv")):
        return [
            uv,
            *options,
            f"--python={sys.executable}",
            "--python-platform=aarch64-manylinux_2_28",
        ]
    return []
