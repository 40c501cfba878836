"""Read Vela's configuration, its payload, and the files in a delegate's dump folder."""

import configparser
import csv
import itertools
import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from torch.fx import Graph

from lowerbench.errors import BadInputError, unknown
from lowerbench.inspection.costs import placed
from lowerbench.inspection.places import locate
from lowerbench.report.format import Timed
from lowerbench.settings import Settings

_MOVING = {"Transpose", "MemoryCopy", "Reverse", "Concat", "Pad", "Slice", "Tile", "Gather"}
# What Arm's runner sets aside for a dedicated mode that names no size.
_USUAL_CACHE = 384 * 1024
# Arm's passes add their own frames to a node's stack trace, after the model's.
_A_PASS = re.compile(r'File ".*[/\\](executorch|arm_flip|core_dimorder)[/\\](?!examples)')


class Configuration:
    """Vela's .ini file. Vela itself would find a wrong name only at the end of each lowering."""

    def __init__(self, settings: Settings) -> None:
        source = settings.vela_config or resources.files("ethosu") / "config_files/Arm/vela.ini"
        self._ini = configparser.ConfigParser()
        try:
            self._ini.read_string(source.read_text())
        except (OSError, UnicodeError, configparser.Error) as error:
            raise BadInputError(f"cannot read {source}: {' '.join(str(error).split())}") from None
        for what, prefix, name in (
            ("system config", "System_Config.", settings.system_config),
            ("memory mode", "Memory_Mode.", settings.memory_mode),
        ):
            known = [s.removeprefix(prefix) for s in self._ini.sections() if s.startswith(prefix)]
            if name is not None and name not in known:
                raise unknown(what, name, known, f"Choose from {', '.join(known)}.")

    def area(self, use: str, system_config: str, mode: str) -> str:
        """Where `use`, const or arena, lies: Sram, Dram, OnChipFlash or OffChipFlash."""
        port = self._option(f"Memory_Mode.{mode}", f"{use}_mem_area") or "Axi0"
        return self._option(f"System_Config.{system_config}", f"{port.lower()}_port") or "Sram"

    def cache(self, mode: str) -> int:
        """The bytes of SRAM that the mode gives the NPU as a cache."""
        return int(self._option(f"Memory_Mode.{mode}", "arena_cache_size") or _USUAL_CACHE)

    def _option(self, section: str, name: str) -> str | None:
        parent = self._ini.get(section, "inherit", fallback=None)
        own = self._ini.get(section, name, fallback=None)
        return own or (parent and self._option(parent, name))


def summary(dump: Path) -> dict[str, str]:
    return _rows(next(dump.glob("output/*_summary_*.csv")))[0]


def scratch_bytes(payload: bytes) -> int:
    """A payload is a row of blocks, each with a header of 32 bytes that starts with its name."""
    start = payload.rindex(b"scratch_size\0") + 32
    return int.from_bytes(payload[start : start + 4], "little")


def layers(dump: Path) -> list[Timed]:
    """Vela's table of layers, each at the place in the model that it came from."""
    origins = json.loads((dump / "debug.json").read_text())
    positions = {origin["aten_info"]["node_name"]: n for n, origin in enumerate(origins)}
    ms = 1e3 / float(summary(dump)["core_clock"])
    steps, last = [], -1
    for row in reversed(_layer_rows(dump)):
        operator, cycles = row["Original Operator"], round(float(row["Op Cycles"]))
        # Vela adds suffixes to the names of the tensors that it splits.
        prefixes = (row["Name"][:end] for end in range(len(row["Name"]), 0, -1))
        # Where it breaks an operator into layers, only the last has that operator's name.
        is_part = operator == "N/A"
        last = next(
            (positions[name] for name in prefixes if name in positions), last if is_part else -1
        )
        if is_part and last >= 0:
            name = origins[last]["aten_info"]["operator_name"]
            operator = name.removeprefix("tosa.").split(".")[0].title()
        node = Graph().placeholder("layer")
        node.meta = _provenance(origins[: last + 1], operator)
        moves = bool({operator, row["NNG Operator"]} & _MOVING)
        step = Timed(
            operator=operator, ms=cycles * ms, delegated=True, moves_data=moves, cycles=cycles
        )
        steps.append(placed(step, locate(node)))
    return steps[::-1]


def layers_at_peak(dumps: list[Path]) -> list[Timed]:
    """The first few layers during which the most working memory is in use."""
    usage = [float(row["Staging Usage"]) for dump in dumps for row in _layer_rows(dump)]
    pairs = zip((layer for dump in dumps for layer in layers(dump)), usage, strict=True)
    return [layer for layer, used in pairs if used == max(usage)][:3]


def _layer_rows(dump: Path) -> list[dict[str, str]]:
    return [row for table in dump.glob("output/*_per-layer.csv") for row in _rows(table)]


def _provenance(origins: list[dict[str, Any]], operator: str) -> dict[str, Any]:
    """The metadata of the last `operator` in `origins`. A layer is named for what it ends with."""
    for origin in reversed(origins):
        kind = origin["aten_info"]["operator_name"].replace("_", "").lower()
        if operator.lower() in kind:
            break
    else:
        if not origins:
            return {}
        origin = origins[-1]
    trace, modules = (origin["torch_info"][key] for key in ("stack_trace", "nn_module_stack"))
    return {
        "stack_trace": "\n".join(itertools.takewhile(lambda x: not _A_PASS.search(x), trace)),
        "nn_module_stack": modules if isinstance(modules, dict) else {},
    }


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(newline="") as file:
        return list(csv.DictReader(file))
