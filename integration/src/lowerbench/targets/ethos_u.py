"""Ethos-U NPUs, lowered as Arm's own compiler script does it, with Vela's estimates."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.compile_spec_schema import CompileSpec
from msgspec.structs import replace
from torch.export import ExportedProgram

import arm_flip
from core_dimorder import Finding
from lowerbench._upstream import ARM_DEBUG_KEY, ARM_FLAGS_KEY
from lowerbench.errors import NativeError, innermost
from lowerbench.inspection.pte import ETHOS_U, Pte
from lowerbench.models.model import Recipe
from lowerbench.report.format import Cost, Latency, Memory, Timed
from lowerbench.report.units import binary_size
from lowerbench.report.wording import place_of
from lowerbench.settings import Settings
from lowerbench.targets import Entry, vela
from lowerbench.targets.tosa import Tosa

# Corstone-300, for which Arm's compiler script limits the scratch.
_DEFAULT_U55 = ("Ethos_U55_High_End_Embedded", "Shared_Sram")
_U55_SCRATCH = 2 * 1024 * 1024


class _Attempt(NamedTuple):
    lowered: ExecutorchProgramManager
    findings: list[Finding]
    pte: Pte
    flags: Sequence[str]
    memory: Memory
    cycles: int | None


class EthosU(Tosa):
    emulated_on = "the TOSA reference model, on the TOSA that Vela compiled"
    compiled = "an Ethos-U command stream cannot run here. `lowerbench run` checks its TOSA"
    quantizers: ClassVar = (EthosUQuantizer, arm_flip.EthosUQuantizer)
    partitioners: ClassVar = (EthosUPartitioner, arm_flip.EthosUPartitioner)

    def __init__(self, entry: Entry, settings: Settings) -> None:
        super().__init__(entry, settings)
        self._configuration = vela.Configuration(settings)
        self._flags: list[str] = []
        self._fitting: list[str] = []

    def compile_spec(self) -> EthosUCompileSpec:
        size = f"-{self.entry.macs[0]}"
        own = self.settings.vela_config
        return EthosUCompileSpec(
            self.entry.name.removesuffix(size) + size,
            system_config=self.settings.system_config,
            memory_mode=self.settings.memory_mode,
            extra_flags=self._flags,
            # A copy, because Vela's command line is split at spaces.
            config_ini=shutil.copyfile(own, "vela.ini") if own else None,
        )

    def dump_specs(self, specs: Sequence[CompileSpec], folder: str) -> list[CompileSpec]:
        return [
            *(
                CompileSpec(spec.key, spec.value + b" --verbose-performance")
                if spec.key == ARM_FLAGS_KEY
                else spec
                for spec in super().dump_specs(specs, folder)
                if spec.key != ARM_DEBUG_KEY
            ),
            CompileSpec(ARM_DEBUG_KEY, b"JSON"),
        ]

    def lower(
        self, program: ExportedProgram, fixed: bool, recipe: Recipe | None = None
    ) -> tuple[ExecutorchProgramManager, list[Finding]]:
        """Lower for speed. If that is over `--max-sram`, have Vela trade speed for memory."""
        if (budget := self.settings.thresholds.max_sram) is None:
            return self._compile(program, fixed, recipe)

        def attempt(*flags: str) -> _Attempt:
            self._flags = list(flags)
            lowered, findings = self._compile(program, fixed, recipe)
            pte = Pte.methods(lowered.buffer)[0]
            memory, estimate = self.memory(pte)[0], self.cost(pte)[1]
            return _Attempt(
                lowered, findings, pte, flags, memory, estimate.cycles if estimate else None
            )

        best = fastest = attempt()
        if fastest.memory.sram_bytes > budget and fastest.cycles:
            # What is left for the scratch or the cache, where the .pte lies in SRAM too.
            room = budget - self._pte_in_sram(fastest.memory)
            arena = [f"--arena-cache-size={room}"] if room > 0 else []
            for flags in filter(None, (arena, [*arena, "--optimise=Size"])):
                best = min(best, attempt(*flags), key=lambda one: one.memory.sram_bytes)
                if best.memory.sram_bytes <= budget:
                    break
            self._fitting = [self._what_fitting_took(fastest, best, budget)]
        return best.lowered, best.findings

    def _what_fitting_took(self, fastest: _Attempt, best: _Attempt, budget: int) -> str:
        how = f"Vela's {' '.join(best.flags) or 'defaults'}"
        was, now = (binary_size(one.memory.sram_bytes) for one in (fastest, best))
        cycles = f"{best.cycles:,} cycles for {fastest.cycles:,}, by Vela's estimate"
        if best.memory.sram_bytes <= budget:
            return f"To fit --max-sram, it is compiled with {how}: {now} for {was}, and {cycles}."
        peak = vela.layers_at_peak(self.dumps(best.pte))
        weights = self._pte_in_sram(best.memory)
        held = f" The .pte is {binary_size(weights)} of that: see --memory-mode." if weights else ""
        return (
            f"Nothing fits --max-sram. The least is {now}, with {how}: {cycles}.{held} "
            f"The scratch peaks at {'; '.join(map(place_of, peak))}."
        )

    def _pte_in_sram(self, memory: Memory) -> int:
        area = self._configuration.area("const", memory.system_config, memory.mode)
        return memory.flash_bytes if area == "Sram" else 0

    def _compile(
        self, program: ExportedProgram, fixed: bool, recipe: Recipe | None
    ) -> tuple[ExecutorchProgramManager, list[Finding]]:
        try:
            return super().lower(program, fixed, recipe)
        except Exception as error:
            # Vela prints its error and returns, so what is raised is only that a file is missing.
            inner = innermost(error)
            if isinstance(inner, FileNotFoundError) and str(inner.filename).endswith("_vela.npz"):
                raise NativeError from error
            raise

    def emit(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        return super().emit(edge.transform([ReplaceQuantNodesPass()]))

    def cost(self, pte: Pte) -> tuple[Cost, Latency | None]:
        cost, _ = super().cost(pte)
        if not (summaries := [vela.summary(dump) for dump in self.dumps(pte)]):
            return cost, None

        def column(name: str) -> list[float]:
            return [float(summary[name]) for summary in summaries]

        flash = column("on_chip_flash_memory_used") + column("off_chip_flash_memory_used")
        # Delegates run one after another, in the same scratch memory.
        cost = replace(
            cost,
            sram_bytes=round(1024 * max(column("sram_memory_used"))),
            dram_bytes=round(1024 * max(column("dram_memory_used"))),
            flash_bytes=round(1024 * sum(flash)),
        )
        cycles = round(sum(column("cycles_total")))
        return cost, Latency(
            kind="estimated", ms=1e3 * sum(column("inference_time")), cycles=cycles
        )

    def memory(self, pte: Pte) -> tuple[Memory, list[str]]:
        if not (calls := list(pte.calls_of(ETHOS_U).values())):
            return super().memory(pte)
        flags = dict(
            re.findall(r"--([\w-]+)[= ](?!-)(\S+)", calls[0].compile_specs[ARM_FLAGS_KEY].decode())
        )
        system, mode = flags.get("system-config", ""), flags.get("memory-mode", "")
        scratch = max(vela.scratch_bytes(call.payload) for call in calls)
        # As in Arm's runner: planned memory is in DRAM whatever the mode, the NPU reads its weights
        # where the .pte lies, and a dedicated cache is set aside whole.
        used = Counter({"Dram": pte.planned_bytes})
        used[self._configuration.area("arena", system, mode)] += scratch
        if "Sram" not in used:
            cache = int(flags.get("arena-cache-size", self._configuration.cache(mode)))
            used["Sram"] = max(cache, self.cost(pte)[0].sram_bytes or 0)
        used[self._configuration.area("const", system, mode)] += len(pte.buffer)
        memory = Memory(
            sram_bytes=used["Sram"],
            dram_bytes=used["Dram"],
            flash_bytes=len(pte.buffer),
            scratch_bytes=scratch,
            mode=mode,
            system_config=system,
            planned_in_dram=True,
        )
        is_default = (system, mode) == _DEFAULT_U55 and not self.settings.vela_config
        if is_default and scratch > _U55_SCRATCH and self.settings.thresholds.max_sram is None:
            return memory, [
                "Arm's own compiler script would refuse this model: it needs "
                f"{binary_size(scratch)} of scratch, and the default U55 has 2 MiB. Give your "
                "device's SRAM with --max-sram."
            ]
        return memory, self._fitting

    def estimated_steps(self, pte: Pte) -> list[Timed]:
        return [layer for dump in self.dumps(pte) for layer in vela.layers(dump)]
