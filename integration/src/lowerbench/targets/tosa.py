"""TOSA, and what all of Arm's targets share: each delegate's TOSA runs on the reference model."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

import arm_flip
from lowerbench._upstream import ARM_DUMP_KEY, unchecked_edge_config, with_rejections
from lowerbench.errors import UnverifiableError
from lowerbench.execution.relay import Emulator
from lowerbench.inspection.pte import XNNPACK, Pte
from lowerbench.inspection.reasons import attach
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
    watched = TOSAPartitioner
    # Why a file that lowerbench did not lower cannot be emulated.
    compiled = "it is compiled, and no driver here runs it"

    # Each pair is (stock, fixed).
    quantizers: ClassVar = (stock_quantizers.TOSAQuantizer, arm_flip.TOSAQuantizer)
    partitioners: ClassVar = (TOSAPartitioner, arm_flip.TOSAPartitioner)

    def __init__(self, entry: Entry, settings: Settings) -> None:
        super().__init__(entry, settings)
        self._plain_specs: dict[str, list[CompileSpec]] = {}
        #: For each payload, the folder of its intermediate files and the number of its results.
        self._dumps: dict[bytes, tuple[Path, int]] = {}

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
        return super().watching(with_rejections(partitioner))

    def dump_specs(self, specs: Sequence[CompileSpec], folder: str) -> list[CompileSpec]:
        """`specs`, changed so that the compiler leaves what the bench reads in `folder`."""
        return [
            *(s for s in specs if s.key != ARM_DUMP_KEY),
            CompileSpec(ARM_DUMP_KEY, folder.encode()),
        ]

    def edge_config(self) -> EdgeCompileConfig:
        return unchecked_edge_config()

    def partition(
        self, partitioner: Any, program: ExportedProgram, run: Callable[[], PartitionResult]
    ) -> PartitionResult:
        result = run()
        for node, reason in partitioner.rejections.items():
            attach(node, reason)
        for tag, spec in result.partition_tags.items():
            # One for each delegate, and relative, because Vela's command line is split at spaces.
            folder = f"delegate{len(self._plain_specs)}"
            Path(folder).mkdir(exist_ok=True)
            self._plain_specs[folder] = list(spec.compile_specs)
            specs = self.dump_specs(spec.compile_specs, folder)
            result.partition_tags[tag] = spec._replace(compile_specs=specs)
        return result

    def emit(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        for module in edge.exported_program().graph_module.modules():
            specs = module.compile_specs if isinstance(module, LoweredBackendModule) else []
            if dump := next((s.value.decode() for s in specs if s.key == ARM_DUMP_KEY), None):
                # Put back, so that the .pte is the one that Arm's own script would write.
                specs[:] = self._plain_specs[dump]
                results = len(module.original_module.graph_signature.user_outputs)
                self._dumps[module.processed_bytes] = Path(dump), results
        return edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False))

    def dumps(self, pte: Pte) -> list[Path]:
        """For each delegate call that was lowered here, the folder of its intermediate files."""
        payloads = (call.payload for call in pte.delegate_calls.values())
        return [self._dumps[payload][0] for payload in payloads if payload in self._dumps]

    def emulators(self, pte: Pte) -> Mapping[int, Emulator] | None:
        if not self._dumps and any(call.backend != XNNPACK for call in pte.delegate_calls.values()):
            raise UnverifiableError(self.compiled)
        found = {}
        for position, call in pte.delegate_calls.items():
            if call.payload in self._dumps:
                if any(getattr(x, "shape_dynamism", None) for x in pte.values(call.arguments)):
                    raise UnverifiableError("the TOSA reference model cannot run dynamic shapes")
                dump, results = self._dumps[call.payload]
                graph = next(dump.glob("output*.tosa")).read_bytes()
                found[position] = Emulator(functools.partial(_run_reference_model, graph), results)
        return found

    def latency_kind(self) -> str | None:
        return None


def _run_reference_model(graph: bytes, inputs: Sequence[Tensor]) -> list[Tensor]:
    arrays = [x.flatten().view(_BITS.get(x.dtype, x.dtype)).numpy() for x in inputs]
    outputs, status = tosa_reference_model.run(graph, arrays)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {status.name}")
    return [torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8) for array in outputs]
