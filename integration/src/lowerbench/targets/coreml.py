"""Core ML. Off macOS, the serialized MIL is checked against the load rules and evaluated."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import coremltools as ct
from executorch.backends.apple.coreml import partition as stock
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from msgspec.structs import replace
from torch.export import ExportedProgram

import coreml_padfix
from core_dimorder import Finding
from coreml_padfix import mil
from lowerbench._upstream import coreml_rejection
from lowerbench.errors import UnverifiableError
from lowerbench.execution.relay import Emulator
from lowerbench.inspection.pte import CORE_ML, Pte
from lowerbench.inspection.reasons import attach
from lowerbench.report.format import Cost, Latency
from lowerbench.targets.base import Target

_ON_A_MAC = sys.platform == "darwin"
_PRECISIONS = {"fp16": ct.precision.FLOAT16, "fp32": ct.precision.FLOAT32}


@functools.lru_cache(maxsize=1)
def _delegates(pte: Pte) -> list[mil.MilProgram]:
    try:
        return mil.delegates(pte.buffer, pte.plan.name)
    except ValueError as error:
        raise UnverifiableError(f"Core ML's delegate cannot be evaluated: {error}") from None


class CoreML(Target):
    emulated_on = "the serialized MIL, evaluated with torch"
    watched = stock.CoreMLPartitioner

    @property
    def precision(self) -> str:
        return "int8" if self.entry.quantized else self.settings.coreml_precision

    def partitioner(self, fixed: bool) -> Partitioner:
        specs = CoreMLBackend.generate_compile_specs(
            compute_precision=_PRECISIONS[self.precision],
            minimum_deployment_target=ct.target[f"iOS{self.settings.ios}"],
        )
        library = coreml_padfix if fixed else stock
        return library.CoreMLPartitioner(compile_specs=specs)

    def partition(
        self, partitioner: Any, program: ExportedProgram, run: Callable[[], PartitionResult]
    ) -> PartitionResult:
        result = run()
        for node in program.graph.nodes:
            if node.op == "call_function" and "delegation_tag" not in node.meta:
                attach(node, coreml_rejection(node))
        return result

    def cost(self, pte: Pte) -> tuple[Cost, Latency | None]:
        cost, _ = super().cost(pte)
        # With dynamic shapes the sizes come from a run, which an illegal program may not survive.
        with contextlib.suppress(RuntimeError, ValueError, UnverifiableError):
            cost = replace(cost, mil_operators=sum(one.operators for one in _delegates(pte)))
            written = sum(one.bytes_written for one in _delegates(pte))
            cost = replace(cost, mil_bytes_written=written)
        return cost, None

    def check_load_rules(self, pte: Pte) -> list[Finding]:
        found = coreml_padfix.check(pte.buffer) if not _ON_A_MAC else []
        return [one for one in found if one.module.startswith(f"{pte.plan.name},")]

    def emulators(self, pte: Pte) -> Mapping[int, Emulator] | None:
        if _ON_A_MAC:
            return None
        calls = zip(pte.calls_of(CORE_ML), _delegates(pte), strict=True)
        return {position: Emulator(one.run, one.results) for position, one in calls}

    def latency_kind(self) -> str | None:
        return "measured" if _ON_A_MAC else None
