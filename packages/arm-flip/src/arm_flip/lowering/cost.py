"""The cost model: what a sketch costs on a target.

On an Ethos-U it is Vela's own estimate, which takes a millisecond or two. No formula would do:
the same transpose costs from 0.4 to 800 cycles an element, by shape and by accelerator.
"""

import argparse
import functools
import math
from dataclasses import dataclass
from pathlib import Path

from ethosu import regor
from ethosu.vela import architecture_features
from torch.fx import Graph

from arm_flip.lowering.regions import FLIP, PERMUTE
from arm_flip.lowering.sketches import to_tosa
from arm_flip.lowering.target import Target
from core_dimorder.graph import shape
from core_dimorder.movement.flips import flipped_axes


def cost(sketch: Graph, target: Target) -> float:
    """Cycles on an Ethos-U, or infinity if Vela rejects the sketch. Elsewhere, elements moved."""
    if target.vela_flags:
        return _cycles(to_tosa(sketch), target.vela_flags)
    return sum(
        math.prod(shape(node)) * (len(flipped_axes(node)) if node.target == FLIP else 1)
        for node in sketch.nodes
        if node.target in (FLIP, PERMUTE)
    )


@dataclass(frozen=True)
class _Vela:
    accelerator: str
    system: str
    options: str


@functools.lru_cache(maxsize=256)
def _cycles(tosa: bytes, flags: tuple[str, ...]) -> float:
    vela = _configure(flags)
    try:
        model = regor.compile(vela.accelerator, tosa, "TOSA", vela.system, options=vela.options)
    except RuntimeError:
        return math.inf
    return float(model.perf_report.totalCycles)


@functools.lru_cache(maxsize=8)
def _configure(flags: tuple[str, ...]) -> _Vela:
    """Settings for Vela's core. Its command line would print a report and write files."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", type=_find_config)
    parser.add_argument("--accelerator-config", type=str.lower)
    parser.add_argument("--system-config")
    parser.add_argument("--memory-mode")
    parser.add_argument("--arena-cache-size", type=int)
    parser.add_argument("--optimise", default="Performance")
    given, _ = parser.parse_known_args(" ".join(flags).split())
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
    options = [
        "[compiler]",
        "output_format=Raw",
        "[scheduler]",
        f"optimize={given.optimise}",
        f"arena_size_limit={architecture.arena_cache_size}",
    ]
    family = given.accelerator_config.split("-")[1]
    return _Vela(f"Ethos{family.upper()}", "\n".join(system), "\n".join(options) + "\n")


def _find_config(name: str) -> Path:
    """`Arm/vela.ini` names a file that ships with Vela. Anything else is a path."""
    shipped = Path(architecture_features.CONFIG_FILES_PATH, name)
    return shipped if shipped.is_file() else Path(name)
