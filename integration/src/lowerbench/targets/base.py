"""What a target is: how to quantize, lower, execute and cost a model for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from executorch import exir
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

import core_dimorder
from core_dimorder import Finding
from lowerbench.execution import runtime
from lowerbench.execution.relay import Emulator
from lowerbench.inspection.pte import Pte
from lowerbench.models.model import Recipe
from lowerbench.report.format import Cost, Latency, Memory, Timed
from lowerbench.settings import Settings
from lowerbench.targets import Entry


class Execution(NamedTuple):
    """Each call's outputs, what computed them, and a cost if the run itself gives one."""

    outputs: list[list[Any]]
    checked_on: str = "the ExecuTorch runtime"
    latency: Latency | None = None
    notes: Sequence[str] = ()


class Target:
    """The CPU kernels, with no delegate. Every other target overrides what differs.

    Each lowering runs in its own fork, in an empty working directory, so it may keep state here.
    """

    # What computes the delegates' numbers when `emulators` gives any.
    emulated_on = ""
    # The class of the partitioners whose work goes through `partition`. A recipe may add others.
    watched: ClassVar[Any] = ()

    def __init__(self, entry: Entry, settings: Settings) -> None:
        self.entry = entry
        self.settings = settings

    @property
    def precision(self) -> str:
        return "int8" if self.entry.quantized else "fp32"

    def set_up(self) -> Iterable[str]:
        """Fetch or build what this machine still lacks, and name each step before taking it."""
        return ()

    def warm_up(self) -> None:
        """Work that the toolchain caches. It is done once, before the forks that inherit it."""

    def quantizer(self, fixed: bool) -> Quantizer:
        """Called only for a target whose entry is `quantized`."""
        raise NotImplementedError

    def partitioner(self, fixed: bool) -> Partitioner | None:
        return None

    def edge_config(self) -> EdgeCompileConfig | None:
        return None

    def lower(
        self, program: ExportedProgram, fixed: bool, recipe: Recipe | None = None
    ) -> tuple[ExecutorchProgramManager, list[Finding]]:
        library, recipe = core_dimorder if fixed else exir, recipe or Recipe()
        partitioners = self._partitioners(fixed, recipe)
        for partitioner in partitioners:
            # A recipe gives instances, so they cannot be made from the subclass.
            if isinstance(partitioner, self.watched):
                partitioner.__class__ = self.watching(type(partitioner))
        edge = library.to_edge_transform_and_lower(
            program,
            transform_passes=recipe.passes(self.entry.name) if recipe.passes else None,
            partitioner=partitioners or None,
            compile_config=self.edge_config(),
        )
        lowered = self.emit(edge)
        return lowered, [f for part in (*partitioners, edge) for f in getattr(part, "findings", ())]

    def _partitioners(self, fixed: bool, recipe: Recipe) -> list[Partitioner]:
        usual = self.partitioner(fixed)
        own = recipe.partitioner(self.entry.name, usual) if recipe.partitioner else None
        chosen = usual if own is None else own
        return list(chosen) if isinstance(chosen, list | tuple) else [chosen] if chosen else []

    def emit(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        return edge.to_executorch()

    def cost(self, pte: Pte) -> tuple[Cost, Latency | None]:
        """The sizes, and an estimate of latency if the target has one."""
        return Cost(pte_bytes=len(pte.buffer), planned_bytes=pte.planned_bytes), None

    def memory(self, pte: Pte) -> tuple[Memory, list[str]]:
        """What the device needs in all, and any warnings about it."""
        sram, flash = pte.planned_bytes, len(pte.buffer)
        return Memory(sram_bytes=sram, flash_bytes=flash, at_least=bool(pte.delegate_calls)), []

    def estimated_steps(self, pte: Pte) -> list[Timed]:
        """The compiler's estimate for each layer, in the order of execution, if it gives any."""
        return []

    def check_load_rules(self, pte: Pte) -> list[Finding]:
        """A finding of the kind `violation` means that the device would not load the program."""
        return []

    def emulators(self, pte: Pte) -> Mapping[int, Emulator] | None:
        """A stand-in for each call of this backend, by instruction; or None if it runs here."""
        return None

    def execute(self, pte: Pte, calls: Sequence[Sequence[Any]]) -> Execution:
        """Load the program with its real delegates, and make the calls in turn."""
        method = pte.buffer, pte.plan.name, self.settings.threads
        return Execution(runtime.away_from_forks(runtime.execute, *method, calls))

    def latency_kind(self) -> str | None:
        """How to label a time that is taken on this machine, or None if none can be."""
        return "measured"

    def partition(
        self, partitioner: Any, program: ExportedProgram, run: Callable[[], PartitionResult]
    ) -> PartitionResult:
        """`run` the partitioner, and attach to each node that it rejects the reason."""
        return run()

    def watching(self, partitioner: type[Any]) -> type[Any]:
        """A subclass of `partitioner` whose work goes through `partition`."""
        target = self

        class Watched(partitioner):  # type: ignore[misc]
            def partition(self, exported_program: ExportedProgram) -> PartitionResult:
                run = partial(super().partition, exported_program)
                return target.partition(self, exported_program, run)

        return Watched
