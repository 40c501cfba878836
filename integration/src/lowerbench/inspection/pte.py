"""One method of a `.pte`, as the file has it."""

import contextlib
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from core_dimorder.graph import QParams
from lowerbench._upstream import PTEFile, deserialize_pte_binary, xnnpack_graph
from lowerbench.errors import BadInputError

XNNPACK, CORE_ML, ETHOS_U = "XnnpackBackend", "CoreMLBackend", "EthosUBackend"
_QUANTIZED_KERNEL = re.compile("quantized|torchao::|cortex_m::")
_QUANTIZED_MIL = re.compile(rb"constexpr_(?!cast)|\x0a\x0adequantize")


class KernelCall(NamedTuple):
    """`name` is like `aten::add`. The `arguments` index the plan's values, the results last."""

    name: str
    arguments: Sequence[int]


class DelegateCall(NamedTuple):
    backend: str
    arguments: Sequence[int]
    payload: bytes
    compile_specs: dict[str, bytes]


@dataclass(frozen=True, eq=False)
class Pte:
    buffer: bytes
    file: PTEFile
    plan: schema.ExecutionPlan

    @classmethod
    def methods(cls, buffer: bytes) -> list["Pte"]:
        file = deserialize_pte_binary(buffer)
        return [cls(buffer, file, plan) for plan in file.program.execution_plan]

    @cached_property
    def instructions(self) -> list[Any]:
        return [step.instr_args for chain in self.plan.chains for step in chain.instructions]

    @cached_property
    def kernel_calls(self) -> dict[int, KernelCall]:
        """By their position among the instructions."""
        return {
            position: KernelCall(self.plan.operators[call.op_index].name, call.args)
            for position, call in enumerate(self.instructions)
            if isinstance(call, schema.KernelCall)
        }

    @cached_property
    def delegate_calls(self) -> dict[int, DelegateCall]:
        """By their position among the instructions."""
        found = {}
        for position, call in enumerate(self.instructions):
            if isinstance(call, schema.DelegateCall):
                delegate = self.plan.delegates[call.delegate_index]
                payload = self.file.program.backend_delegate_data[delegate.processed.index].data
                specs = {spec.key: spec.value for spec in delegate.compile_specs}
                found[position] = DelegateCall(delegate.id, call.args, bytes(payload), specs)
        return found

    def calls_of(self, backend: str) -> dict[int, DelegateCall]:
        return {at: call for at, call in self.delegate_calls.items() if call.backend == backend}

    @cached_property
    def xnnpack_graphs(self) -> list[Any]:
        graphs = []
        for call in self.calls_of(XNNPACK).values():
            # The runtime will say what is wrong with a damaged delegate.
            with contextlib.suppress(ValueError, subprocess.CalledProcessError):
                graphs.append(xnnpack_graph(call.payload))
        return graphs

    @cached_property
    def is_quantized(self) -> bool:
        kinds = {x["xvalue_union_type"] for graph in self.xnnpack_graphs for x in graph["xvalues"]}
        return bool(
            any(_QUANTIZED_KERNEL.search(operator.name) for operator in self.plan.operators)
            or "XNNQuantizedTensorValue" in kinds
            or (self.calls_of(CORE_ML) and _QUANTIZED_MIL.search(self.buffer))
        )

    @cached_property
    def constants(self) -> dict[str, Any]:
        """What each of the file's constant methods returns, where that is a number or a text."""
        plans = (plan for plan in self.file.program.execution_plan if _is_constant(plan))
        fields = {
            plan.name: [x for v in plan.values for x in vars(v.val).values()] for plan in plans
        }
        return {name: found[0] for name, found in fields.items() if len(found) == 1}

    def qparams(self, side: str) -> dict[int, QParams]:
        """For each input or output, what QuantizeInputs or QuantizeOutputs left as constants."""
        found, keys = {}, ("scale", "zp", "quant_min", "quant_max")
        for position, value in enumerate(self.inputs if side == "input" else self.outputs):
            for prefix in (f"{side}{position}_", f"{self.plan.name}_{side}{position}_"):
                if None not in (numbers := [self.constants.get(prefix + key) for key in keys]):
                    found[position] = QParams._make([*numbers, get_scalar_type(value.scalar_type)])
        return found

    @property
    def written_inputs(self) -> list[int]:
        """The positions of the inputs that the method changes. They are its first outputs too."""
        changed = {x.arguments[0] for x in self.kernel_calls.values() if x.name.endswith("_")}
        return [n for n, index in enumerate(self.plan.inputs) if index in changed]

    @property
    def inputs(self) -> list[Any]:
        return self.values(self.plan.inputs)

    @property
    def outputs(self) -> list[Any]:
        """The model's own, without the written inputs."""
        return self.values(self.plan.outputs[len(self.written_inputs) :])

    @property
    def planned_bytes(self) -> int:
        return sum(self.plan.non_const_buffer_sizes or ())

    def values(self, indices: Sequence[int]) -> list[Any]:
        return [self.plan.values[index].val for index in indices]


def read_file(path: Path) -> dict[str, Pte]:
    """The methods that compute something. Raises BadInputError if the file is damaged."""
    buffer = path.read_bytes()
    try:
        found = Pte.methods(buffer)
        # Only an extended header gives the length. Without one, a cut string reads as a short one.
        if buffer[8:10] != b"eh" and deserialize_pte_binary(buffer + b"????") != found[0].file:
            raise ValueError
    # The reader follows offsets without verifying them, so damage raises anything at all.
    except Exception:
        raise BadInputError(f"{path} is cut short or damaged. Copy or export it again.") from None
    if not (methods := {pte.plan.name: pte for pte in found if not _is_constant(pte.plan)}):
        raise BadInputError(f"{path} has no method that computes anything.")
    return methods


def _is_constant(plan: schema.ExecutionPlan) -> bool:
    return not (plan.inputs or plan.operators or plan.delegates)
