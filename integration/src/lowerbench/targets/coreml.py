"""Core ML. Off macOS, the serialized MIL is checked against the load rules and evaluated."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence

import coremltools as ct
from executorch.backends.apple.coreml import partition as stock
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

import coreml_padfix
from core_dimorder import Finding
from coreml_padfix import mil
from lowerbench._upstream import coreml_rejection
from lowerbench.execution.relay import Emulator
from lowerbench.report.format import Cost, Latency
from lowerbench.targets.base import Target

_ON_A_MAC = sys.platform == "darwin"
_PRECISIONS = {"fp16": ct.precision.FLOAT16, "fp32": ct.precision.FLOAT32}
_delegates = functools.lru_cache(maxsize=1)(mil.delegates)


class CoreML(Target):
    emulated_on = "the serialized MIL, evaluated with torch"

    @property
    def precision(self) -> str:
        return self.settings.coreml_precision

    def partitioner(self, fixed: bool) -> Partitioner:
        specs = CoreMLBackend.generate_compile_specs(
            compute_precision=_PRECISIONS[self.precision],
            minimum_deployment_target=ct.target[f"iOS{self.settings.ios}"],
        )
        library = coreml_padfix if fixed else stock
        return library.CoreMLPartitioner(compile_specs=specs)

    @contextlib.contextmanager
    def rejections(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> Iterator[Mapping[Node, str]]:
        reasons: dict[Node, str] = {}
        yield reasons
        for node in program.graph.nodes:
            if node.op == "call_function" and "delegation_tag" not in node.meta:
                reasons[node] = coreml_rejection(node)

    def cost(self, lowered: ExecutorchProgramManager) -> tuple[Cost, Latency | None]:
        programs = _delegates(lowered.buffer)
        written = None
        # With dynamic shapes the sizes come from a run, which an illegal program may not survive.
        with contextlib.suppress(RuntimeError, ValueError):
            written = sum(program.bytes_written for program in programs)
        operators = sum(program.operators for program in programs)
        return Cost(mil_operators=operators, mil_bytes_written=written), None

    def check_load_rules(self, pte: bytes) -> list[Finding]:
        return [] if _ON_A_MAC else coreml_padfix.check(pte)

    def emulators(self, lowered: ExecutorchProgramManager) -> Sequence[Emulator] | None:
        return None if _ON_A_MAC else [program.run for program in _delegates(lowered.buffer)]

    def latency_kind(self) -> str | None:
        return "measured" if _ON_A_MAC else None
