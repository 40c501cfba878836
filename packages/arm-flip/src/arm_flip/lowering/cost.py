"""The cost model: what a sketch costs on a target.

On an Ethos-U it is Vela's own estimate, which takes a millisecond or two. No formula would do:
the same transpose costs from 0.4 to 800 cycles an element, by shape and by accelerator.
"""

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
from arm_flip.nodes import flipped_axes, shape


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
    given = dict(flag.removeprefix("--").split("=", 1) for flag in flags if "=" in flag)
    ini = Path(architecture_features.CONFIG_FILES_PATH, given["config"])
    ini = ini if ini.is_file() else Path(given["config"])
    architecture = architecture_features.ArchitectureFeatures(
        vela_config_files=[str(ini)],
        accelerator_config=given["accelerator-config"],
        system_config=given["system-config"],
        memory_mode=given["memory-mode"],
        max_blockdep=architecture_features.ArchitectureFeatures.MAX_BLOCKDEP,
        verbose_config=False,
        arena_cache_size=int(given["arena-cache-size"]) if "arena-cache-size" in given else None,
    )
    system = [
        "[architecture]",
        f"macs={architecture.num_macs_per_cycle}",
        f"cores={architecture.ncores}",
        "[vela]",
        f"system_config_name={architecture.system_config}",
        f"memory_mode_name={architecture.memory_mode}",
        ini.read_text(encoding="utf-8"),
    ]
    options = [
        "[compiler]",
        "output_format=Raw",
        "[scheduler]",
        f"optimize={given.get('optimise', 'Performance')}",
        f"arena_size_limit={architecture.arena_cache_size}",
    ]
    family = given["accelerator-config"].lower().split("-")[1]
    return _Vela(f"Ethos{family.upper()}", "\n".join(system), "\n".join(options) + "\n")
