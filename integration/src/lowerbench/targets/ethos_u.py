"""Ethos-U NPUs, lowered as Arm's own compiler script does it, with Vela's estimates."""

import configparser
import csv
import shutil
from importlib import resources
from pathlib import Path
from typing import ClassVar

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

import arm_flip
from core_dimorder import Finding
from lowerbench.errors import BadInputError, NativeError, innermost, unknown
from lowerbench.report.format import Cost, Latency
from lowerbench.settings import Settings
from lowerbench.targets import Entry
from lowerbench.targets.tosa import Tosa


class EthosU(Tosa):
    emulated_on = "the TOSA reference model, on the TOSA that Vela compiled"
    quantizers: ClassVar = (EthosUQuantizer, arm_flip.EthosUQuantizer)
    partitioners: ClassVar = (EthosUPartitioner, arm_flip.EthosUPartitioner)

    def __init__(self, entry: Entry, settings: Settings) -> None:
        super().__init__(entry, settings)
        _check_configuration(settings)

    def compile_spec(self) -> EthosUCompileSpec:
        size = f"-{self.entry.macs[0]}"
        own = self.settings.vela_config
        return EthosUCompileSpec(
            self.entry.name.removesuffix(size) + size,
            system_config=self.settings.system_config,
            memory_mode=self.settings.memory_mode,
            # A copy, because Vela's command line is split at spaces.
            config_ini=shutil.copyfile(own, "vela.ini") if own else None,
        )

    def lower(
        self, program: ExportedProgram, fixed: bool
    ) -> tuple[ExecutorchProgramManager, list[Finding]]:
        try:
            return super().lower(program, fixed)
        except Exception as error:
            # Vela prints its error and returns, so what is raised is only that a file is missing.
            inner = innermost(error)
            if isinstance(inner, FileNotFoundError) and str(inner.filename).endswith("_vela.npz"):
                raise NativeError from error
            raise

    def prepare(self, edge: EdgeProgramManager) -> EdgeProgramManager:
        return edge.transform([ReplaceQuantNodesPass()])

    def cost(self, lowered: ExecutorchProgramManager) -> tuple[Cost, Latency | None]:
        summaries = [_read_summary(dump) for dump in self.dumps(lowered)]
        if not summaries:
            return Cost(), None

        def column(name: str) -> list[float]:
            return [float(summary[name]) for summary in summaries]

        flash = column("on_chip_flash_memory_used") + column("off_chip_flash_memory_used")
        # Delegates run one after another, in the same scratch memory.
        cost = Cost(
            sram_bytes=round(1024 * max(column("sram_memory_used"))),
            dram_bytes=round(1024 * max(column("dram_memory_used"))),
            flash_bytes=round(1024 * sum(flash)),
        )
        cycles = round(sum(column("cycles_total")))
        return cost, Latency(
            kind="estimated", ms=1e3 * sum(column("inference_time")), cycles=cycles
        )


def _read_summary(dump: Path) -> dict[str, str]:
    with next(dump.glob("output/*_summary_*.csv")).open(newline="") as file:
        return next(csv.DictReader(file))


def _check_configuration(settings: Settings) -> None:
    """Vela would find a wrong name only at the end of each lowering."""
    source = settings.vela_config or resources.files("ethosu") / "config_files/Arm/vela.ini"
    ini = configparser.ConfigParser()
    try:
        ini.read_string(source.read_text())
    except (OSError, UnicodeError, configparser.Error) as error:
        raise BadInputError(f"cannot read {source}: {' '.join(str(error).split())}") from None
    for what, prefix, name in (
        ("system config", "System_Config.", settings.system_config),
        ("memory mode", "Memory_Mode.", settings.memory_mode),
    ):
        known = [part.removeprefix(prefix) for part in ini.sections() if part.startswith(prefix)]
        if name is not None and name not in known:
            raise unknown(what, name, known, f"Choose from {', '.join(known)}.")
