"""TOSA, and what all of Arm's targets share: each delegate's TOSA runs on the reference model."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import tosa_reference_model
from executorch.backends.arm import quantizer as stock_quantizers
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import Quantizer

import arm_flip
from lowerbench._upstream import ARM_DUMP_KEY, unchecked_edge_config, with_rejections
from lowerbench.errors import UnverifiableError
from lowerbench.execution.relay import Emulator, lowered_modules, payloads
from lowerbench.inspection.macs import is_dynamic
from lowerbench.settings import Settings
from lowerbench.targets import Entry
from lowerbench.targets.base import Target

# NumPy has no such floats, so the reference model takes their bits.
_BITS = {
    torch.bfloat16: torch.uint16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}


class Tosa(Target):
    emulated_on = "the TOSA reference model"

    # Each pair is (stock, fixed).
    quantizers: ClassVar = (stock_quantizers.TOSAQuantizer, arm_flip.TOSAQuantizer)
    partitioners: ClassVar = (TOSAPartitioner, arm_flip.TOSAPartitioner)

    def __init__(self, entry: Entry, settings: Settings) -> None:
        super().__init__(entry, settings)
        self.plain_specs: dict[str, list[CompileSpec]] = {}
        self._dumps: dict[bytes, Path] = {}

    @property
    def profile(self) -> str:
        return "TOSA-1.0+INT" if self.entry.quantized else "TOSA-1.0+FP"

    def compile_spec(self) -> Any:
        return TosaCompileSpec(self.profile)

    def quantizer(self, fixed: bool) -> Quantizer:
        quantizer = self.quantizers[fixed](self.compile_spec())
        quantizer.set_global(
            stock_quantizers.get_symmetric_quantization_config(is_per_channel=True)
        )
        return quantizer

    def partitioner(self, fixed: bool) -> Partitioner:
        return self.partitioners[fixed](self.compile_spec())

    def watching(self, partitioner: type[Any]) -> type[Any]:
        return _dumping(super().watching(with_rejections(partitioner)), self)

    def dump_specs(self, specs: Sequence[CompileSpec], folder: str) -> list[CompileSpec]:
        """`specs`, changed so that the compiler leaves what the bench reads in `folder`."""
        return [
            *(s for s in specs if s.key != ARM_DUMP_KEY),
            CompileSpec(ARM_DUMP_KEY, folder.encode()),
        ]

    def edge_config(self) -> EdgeCompileConfig:
        return unchecked_edge_config()

    @contextlib.contextmanager
    def rejections(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> Iterator[Mapping[Node, str]]:
        reasons: dict[Node, str] = {}
        yield reasons
        reasons.update(partitioner.rejections)

    def emit(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        for module in lowered_modules(edge.exported_program()):
            dump = next(s.value.decode() for s in module.compile_specs if s.key == ARM_DUMP_KEY)
            # Put back, so that the .pte is the one that Arm's own script would write.
            module.compile_specs[:] = self.plain_specs[dump]
            self._dumps[module.processed_bytes] = Path(dump)
        return edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False))

    def dumps(self, lowered: ExecutorchProgramManager) -> list[Path]:
        """For each delegate call, the folder of its compiler's intermediate files."""
        return [self._dumps[payload] for payload in payloads(lowered)]

    def emulators(self, lowered: ExecutorchProgramManager) -> Sequence[Emulator] | None:
        programs = (
            module.original_module for module in lowered_modules(lowered.exported_program())
        )
        if any(is_dynamic(node) for program in programs for node in program.graph.nodes):
            raise UnverifiableError("the TOSA reference model cannot run dynamic shapes")
        graphs = [next(dump.glob("output*.tosa")).read_bytes() for dump in self.dumps(lowered)]
        return [functools.partial(_run_reference_model, graph) for graph in graphs]

    def latency_kind(self) -> str | None:
        return None


def _dumping(partitioner: type[Any], target: Tosa) -> type[Any]:
    """A subclass that gives each delegate its own dump folder, so that none is overwritten."""

    class Dumping(partitioner):  # type: ignore[misc]
        def partition(self, exported_program: ExportedProgram) -> PartitionResult:
            result = super().partition(exported_program)
            for tag, spec in result.partition_tags.items():
                # Relative, because Vela's command line is split at spaces.
                folder = f"delegate{len(target.plain_specs)}"
                Path(folder).mkdir(exist_ok=True)
                target.plain_specs[folder] = list(spec.compile_specs)
                specs = target.dump_specs(spec.compile_specs, folder)
                result.partition_tags[tag] = spec._replace(compile_specs=specs)
            return result

    return Dumping


def _run_reference_model(graph: bytes, inputs: Sequence[Tensor]) -> list[Tensor]:
    arrays = [x.flatten().view(_BITS.get(x.dtype, x.dtype)).numpy() for x in inputs]
    outputs, status = tosa_reference_model.run(graph, arrays)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {status.name}")
    return [torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8) for array in outputs]
