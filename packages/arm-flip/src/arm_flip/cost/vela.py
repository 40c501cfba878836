"""Vela's estimate for a TOSA graph, with the settings of the user's compile spec.

No formula would do: the same transpose costs from 0.4 to 800 cycles an element, by shape and by
accelerator. An estimate for a few operators takes a millisecond or two.
"""

import argparse
import contextlib
import functools
import inspect
import io
import math
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from ethosu.vela import architecture_features
from ethosu.vela.tensor import MemArea, TensorPurpose
from ethosu.vela.vela import get_compiler_config


@dataclass(frozen=True)
class Cost:
    """Cycles, and bytes of SRAM, scratch and flash. All are infinite if Vela fails on the graph."""

    cycles: float
    sram: float = 0
    scratch: float = 0
    flash: float = 0


FAILS = Cost(math.inf, math.inf, math.inf, math.inf)


class _Settings(NamedTuple):
    accelerator: str
    system: str
    options: str
    has_weights_on_chip: bool


class Vela:
    """Vela in a process of its own, which starts on first use and again after a crash."""

    def __init__(self, flags: tuple[str, ...]) -> None:
        self._settings = _configure(flags)
        self._process: subprocess.Popen[bytes] | None = None

    def estimate(self, tosa: bytes) -> Cost:
        process = self._process or self._start()
        requests = cast(IO[bytes], process.stdin)
        pickle.dump((tosa, *self._settings), requests)
        requests.flush()
        answer = self._answer(process)
        return FAILS if answer is None else Cost(*answer)

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("vela_process.py"))]
        self._process = process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": str(Path(architecture_features.__file__).parents[2])},
        )
        if self._answer(process) is None:
            raise RuntimeError(f"arm-flip could not start Vela with: {' '.join(command)}")
        return process

    def _answer(self, process: "subprocess.Popen[bytes]") -> Any:
        try:
            return pickle.load(cast(IO[bytes], process.stdout))
        except EOFError:  # It has crashed.
            self.close()
            return None


@functools.lru_cache(maxsize=8)
def _configure(flags: tuple[str, ...]) -> _Settings:
    """Settings for Vela's core. Its command line would print a report and write files."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", type=_find_config)
    parser.add_argument("--accelerator-config", type=str.lower)
    parser.add_argument("--system-config")
    parser.add_argument("--memory-mode")
    parser.add_argument("--arena-cache-size", type=int)
    parser.add_argument("--optimise", dest="optimize", default="Performance")
    parser.add_argument("--tensor-allocator", default="HillClimb")
    parser.add_argument("--cpu-tensor-alignment", default="16")
    parser.add_argument("--cop-format", default="COP1")
    given, others = parser.parse_known_args(" ".join(flags).split())
    with contextlib.redirect_stdout(io.StringIO()):
        architecture = architecture_features.ArchitectureFeatures(
            vela_config_files=list(map(str, given.config)),
            accelerator_config=given.accelerator_config,
            system_config=given.system_config,
            memory_mode=given.memory_mode,
            max_blockdep=architecture_features.ArchitectureFeatures.MAX_BLOCKDEP,
            verbose_config=False,
            arena_cache_size=given.arena_cache_size,
        )
    system = [
        "[architecture]",
        f"macs={architecture.num_macs_per_cycle}",
        f"cores={architecture.ncores}",
        "[vela]",
        f"system_config_name={architecture.system_config}",
        f"memory_mode_name={architecture.memory_mode}",
        *(path.read_text(encoding="utf-8") for path in given.config),
    ]
    known = dict(vars(given), arena_cache_size=architecture.arena_cache_size, output_format="raw")
    options = {
        name: known.get(name, f"--{name.replace('_', '-')}" in others)
        for name in inspect.signature(get_compiler_config).parameters
    }
    family = given.accelerator_config.split("-")[1]
    weights = architecture.tensor_storage_mem_area[TensorPurpose.Weights]
    return _Settings(
        f"Ethos{family.upper()}",
        "\n".join(system),
        get_compiler_config(**options),
        has_weights_on_chip=weights == MemArea.OnChipFlash,
    )


def _find_config(name: str) -> Path:
    """`Arm/vela.ini` names a file that ships with Vela. Anything else is a path."""
    shipped = Path(architecture_features.CONFIG_FILES_PATH, name)
    return shipped if shipped.is_file() else Path(name)
