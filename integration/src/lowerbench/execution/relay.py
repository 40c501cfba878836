"""Run a program whose delegates this machine lacks, with all the rest on the real runtime.

Evaluating the graph with torch would hide what a device gets wrong: kernels that are missing or
that reject a layout, and delegates that copy a tensor's bytes whatever its dim order. So the
emitted program itself runs, with its own memory plan, and each such delegate call is replaced by:

            copy the call's inputs to new outputs of the method
            save the planned memory, and stop
    resume: restore the planned memory, in which setting the inputs has overwritten other tensors
            copy new inputs of the method to the call's outputs

At each stop an emulator answers the call, from bytes to bytes, and the next run resumes there.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from executorch.exir import schema
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from lowerbench._upstream import serialize_pte_binary
from lowerbench.errors import UnverifiableError
from lowerbench.execution.dim_orders import memory_of
from lowerbench.execution.runtime import Method, as_argument
from lowerbench.inspection.pte import Pte

_ALIGNMENT = 64
_FINISHED = -1
_STATIC = schema.TensorShapeDynamism.STATIC


class Emulator(NamedTuple):
    """`run` takes and gives contiguous tensors, whose bytes are those in the device's memory."""

    run: Callable[[Sequence[Tensor]], list[Tensor]]
    results: int


class _Stop(NamedTuple):
    """A delegate call: where its inputs are among the method's outputs, and the tensors' specs."""

    taps: slice
    inputs: list[schema.Tensor]
    outputs: list[schema.Tensor]


class Relay:
    """Called like a `Method`. `emulators` answer the delegate calls at those instructions."""

    def __init__(self, pte: Pte, emulators: Mapping[int, Emulator]) -> None:
        editor = _Editor(pte, emulators)
        self._stops, self._emulators = editor.stops, emulators
        self._outputs = len(pte.plan.outputs)
        edited = replace(pte.file, program=replace(pte.file.program, execution_plan=[editor.plan]))
        self._method = Method(bytes(serialize_pte_binary(edited)), pte.plan.name, threads=1)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        unanswered = {
            position: [torch.tensor([True]), *(_argument(_zeros(x), x) for x in stop.outputs)]
            for position, stop in self._stops.items()
        }
        answers = unanswered
        while True:
            outputs = self._method([*arguments, *(x for one in answers.values() for x in one)])
            if (reached := outputs[self._outputs]) == _FINISHED:
                return outputs[: self._outputs]
            stop = self._stops[reached]
            inputs = [
                memory_of(tensor, spec.dim_order).reshape(tensor.shape)
                for tensor, spec in zip(outputs[stop.taps], stop.inputs, strict=True)
            ]
            try:
                results = self._emulators[reached].run(inputs)
            except NotImplementedError as error:
                raise UnverifiableError(str(error)) from None
            answer = (_argument(*pair) for pair in zip(results, stop.outputs, strict=True))
            answers = unanswered | {reached: [torch.tensor([False]), *answer]}


class _Editor:
    """Builds a copy of a plan that stops at the emulated calls, and resumes after them."""

    def __init__(self, pte: Pte, emulators: Mapping[int, Emulator]) -> None:
        plan, sizes = pte.plan, pte.plan.non_const_buffer_sizes or [0]
        self.stops: dict[int, _Stop] = {}
        self.plan = replace(
            plan,
            values=list(plan.values),
            inputs=list(plan.inputs),
            outputs=list(plan.outputs),
            operators=[*map(_on_this_machine, plan.operators)],
            delegates=[],
            non_const_buffer_sizes=[*sizes, 0],
        )
        self.plan.operators.append(schema.Operator("aten::alias_copy", "out"))
        self._reached = self._add(schema.Int(_FINISHED))
        self.plan.outputs.append(self._reached)
        self._saved = {}
        for arena, size in enumerate(sizes[1:], 1):
            whole = _vector(ScalarType.BYTE, size, schema.AllocationDetails(arena, 0, 0))
            self._saved[self._add(whole)] = self._allocate(whole)

        # The first instructions are left for the jumps to where a run resumes.
        self._steps: list[Any] = [None] * len(emulators)
        moved, jumps, end = [], [], len(pte.instructions) + 1
        for position, step in enumerate(pte.instructions):
            moved.append(len(self._steps))
            if position in emulators:
                jumps.append(self._stop_at(position, step, emulators[position].results, end))
                continue
            if isinstance(step, schema.DelegateCall):
                self.plan.delegates.append(plan.delegates[step.delegate_index])
                step = replace(step, delegate_index=len(self.plan.delegates) - 1)
            elif isinstance(step, schema.KernelCall) and _lacks_out_dtype(plan, step):
                step = replace(
                    step, args=[*step.args[:-2], self._add(schema.Null()), *step.args[-2:]]
                )
            self._steps.append(step)
        moved += [len(self._steps), len(self._steps) + 1]
        steps = [
            replace(step, destination_instruction=moved[step.destination_instruction])
            if isinstance(step, schema.JumpFalseCall)
            else step
            for step in self._steps[len(jumps) :]
        ]
        instructions = list(map(schema.Instruction, [*jumps, *steps, self._mark(_FINISHED)]))
        self.plan.chains = [replace(plan.chains[0], instructions=instructions, stacktrace=None)]

    def _stop_at(self, position: int, call: schema.DelegateCall, results: int, end: int) -> Any:
        """Add the steps that stand for `call`, and return the jump that resumes among them."""
        specs = [self.plan.values[index].val for index in call.args]
        if not all(isinstance(spec, schema.Tensor) for spec in specs):
            raise UnverifiableError("a delegate that takes or gives a number cannot be emulated")
        split = len(specs) - results
        taps = slice(len(self.plan.outputs), len(self.plan.outputs) + split)
        self.stops[position] = _Stop(taps, specs[:split], specs[split:])
        copies = [self._allocate(spec) for spec in specs]
        self.plan.outputs += copies[:split]
        self.plan.inputs += [self._allocate(_vector(ScalarType.BOOL, 1)), *copies[split:]]

        self._steps += map(self._copy, call.args[:split], copies)
        self._steps += map(self._copy, self._saved, self._saved.values())
        self._steps += (
            self._mark(position),
            schema.JumpFalseCall(self._add(schema.Bool(False)), end),
        )
        resume = schema.JumpFalseCall(self.plan.inputs[-results - 1], len(self._steps))
        self._steps += map(self._copy, self._saved.values(), self._saved)
        self._steps += map(self._copy, copies[split:], call.args[split:])
        return resume

    def _copy(self, source: int, destination: int) -> schema.KernelCall:
        return schema.KernelCall(len(self.plan.operators) - 1, [source, destination, destination])

    def _mark(self, stop: int) -> schema.MoveCall:
        return schema.MoveCall(self._add(schema.Int(stop)), self._reached)

    def _allocate(self, spec: schema.Tensor) -> int:
        """A tensor like `spec`, in an arena that the original plan does not use."""
        arenas = self.plan.non_const_buffer_sizes
        high, low = divmod(arenas[-1], 2**32)
        place = schema.AllocationDetails(len(arenas) - 1, low, high)
        size = math.prod(spec.sizes) * get_scalar_type(spec.scalar_type).itemsize
        arenas[-1] += _ALIGNMENT * (size // _ALIGNMENT + 1)
        return self._add(
            replace(spec, allocation_info=place, data_buffer_idx=0, extra_tensor_info=None)
        )

    def _add(self, value: Any) -> int:
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1


def _on_this_machine(operator: schema.Operator) -> schema.Operator:
    """Cortex-M's quantize and dequantize kernels become the generic ones that they replaced."""
    return replace(operator, name=operator.name.replace("cortex_m::", "quantized_decomposed::"))


def _lacks_out_dtype(plan: schema.ExecutionPlan, call: schema.KernelCall) -> bool:
    return bool(plan.operators[call.op_index].name == "cortex_m::dequantize_per_tensor")


def _vector(dtype: ScalarType, size: int, place: Any = None) -> schema.Tensor:
    return schema.Tensor(dtype, 0, [size], [0], False, 0, 0, place, _STATIC)


def _zeros(spec: schema.Tensor) -> Tensor:
    return torch.zeros(spec.sizes, dtype=get_scalar_type(spec.scalar_type))


def _argument(result: Tensor, spec: schema.Tensor) -> Tensor:
    """An emulator's result, as the bytes of the tensor that the program declares."""
    dynamic = spec.shape_dynamism != _STATIC
    dtype = get_scalar_type(spec.scalar_type)
    sizes = result.shape if dynamic and result.dim() == len(spec.sizes) else spec.sizes
    expected = math.prod(sizes) * dtype.itemsize
    if result.nbytes != expected:
        raise RuntimeError(f"a delegate gives {result.nbytes} bytes for a tensor of {expected}")
    memory = result.contiguous().flatten().view(torch.uint8).view(dtype)
    return as_argument(memory, sizes, spec.dim_order)
