"""Evaluate serialized MIL with torch, rounding every result to the type that it declares."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from coreml_padfix.mil import proto
from coreml_padfix.mil.kernels import KERNELS
from coreml_padfix.mil.pte import DelegateCall, delegate_calls

# These change no value. Nor does `batch_dims` of 0, and any other gives a shape that is refused.
_HINTS = {"name", "validate_indices", "sort", "output_indices_dtype", "batch_dims"}


def delegates(pte_bytes: bytes, method: str = "forward") -> list["MilProgram"]:
    """The Core ML delegates that `method` calls, in execution order.

    Raises ValueError for a damaged file, an unknown method, or a payload that holds no MIL.
    """
    calls = delegate_calls(pte_bytes)
    if method not in calls:
        raise ValueError(f"The .pte has no method {method!r}. It has: {', '.join(calls)}.")
    return [MilProgram(call) for call in calls[method]]


class MilProgram:
    """One Core ML delegate of a `.pte`. Get it from `delegates`.

    Each operator computes in fp32, and its result is then rounded to its declared type. Apple's
    kernels may round more often. Illegal programs run as well, so use `check` too.
    """

    def __init__(self, call: DelegateCall) -> None:
        self._package = call.unpack()
        self._results = call.arguments[len(self._package.inputs) :]
        self._types = {named.name: named.type for named in self._package.function.inputs}
        self._states = {
            name: torch.zeros(proto.shape_of(declared), dtype=proto.dtype_of(declared))
            for name, declared in self._types.items()
            if declared.HasField("stateType")
        }
        self._constants: dict[str, Any] = {}
        self._latest_shapes: dict[str, Any] = {}

    @property
    def results(self) -> int:
        """How many of the call's arguments, at their end, are its outputs."""
        return len(self._results)

    @property
    def operators(self) -> int:
        """How many operators run, without constants and the casts of inputs and outputs."""
        return len(self._work)

    @functools.cached_property
    def bytes_written(self) -> int:
        """The total size of those operators' results; for dynamic shapes, at the default shape."""
        outputs = [output for operation in self._work for output in operation.outputs]
        shapes: dict[str, Any] = {output.name: proto.shape_of(output.type) for output in outputs}
        if any(None in shape for shape in shapes.values()):
            shapes = self._default_shapes()
        return sum(
            math.prod(shapes[output.name]) * proto.dtype_of(output.type).itemsize
            for output in outputs
        )

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The delegate's outputs for its `inputs`, in the types that the `.pte` declares.

        Mutable buffers start at zero, as Core ML's states do, and keep their values between runs.
        Raises NotImplementedError for an operator that cannot be evaluated, and ValueError for a
        result whose shape is not the one that the MIL or the `.pte` declares.
        """
        outputs = self._run(inputs, self._states)
        return [_as_returned(*pair) for pair in zip(outputs, self._results, strict=True)]

    @functools.cached_property
    def _work(self) -> list[Any]:
        boundary = {*self._package.inputs, *self._package.outputs}

        def is_boundary_cast(operation: Any) -> bool:
            return operation.type == "cast" and not boundary.isdisjoint(
                (operation.inputs["x"].arguments[0].name, operation.outputs[0].name)
            )

        return [
            operation
            for operation in proto.operations(self._package.block)
            if not proto.is_constant(operation) and not is_boundary_cast(operation)
        ]

    def _default_shapes(self) -> dict[str, Any]:
        features = {feature.name: feature.type for feature in self._package.description.input}
        inputs = [
            torch.zeros([max(size, 1) for size in features[name].multiArrayType.shape])
            for name in self._package.inputs
        ]
        self._run(inputs, {name: state.clone() for name, state in self._states.items()})
        return self._latest_shapes

    def _run(self, inputs: Sequence[Tensor], states: dict[str, Tensor]) -> list[Tensor]:
        names = self._package.inputs
        if len(inputs) != len(names):
            raise ValueError(f"The delegate takes {len(names)} inputs, and got {len(inputs)}.")
        scope = {name: self._accept(name, x) for name, x in zip(names, inputs, strict=True)}
        scope |= states
        with torch.no_grad():
            self._fill(scope)
        return [scope[name] for name in self._package.outputs]

    def _accept(self, name: str, given: Tensor) -> Tensor:
        # Core ML has no inputs of rank 0.
        tensor, shape = torch.atleast_1d(given), proto.shape_of(self._types[name])
        if not proto.agree(tensor.shape, shape):
            raise ValueError(f"Input {name} must have shape {shape}, not {list(given.shape)}.")
        accepted: Tensor = tensor.to(proto.dtype_of(self._types[name]))
        return accepted.contiguous()

    def _fill(self, scope: dict[str, Any]) -> None:
        """Run the operations, and keep each result only until its last reader has run."""
        block = self._package.block
        last_readers = {name: i for i, step in enumerate(block.operations) for name in _read(step)}
        for position, operation in enumerate(block.operations):
            names = [output.name for output in operation.outputs]
            if proto.is_constant(operation):
                if names[0] not in self._constants:
                    self._constants[names[0]] = self._evaluate(operation, scope)
                results = self._constants[names[0]]
            else:
                results = self._evaluate(operation, scope)
                self._latest_shapes.update(zip(names, (r.shape for r in results), strict=True))
            scope.update(zip(names, results, strict=True))
            for name in _read(operation).difference(block.outputs):
                if last_readers[name] == position:
                    del scope[name]

    def _evaluate(self, operation: Any, scope: dict[str, Any]) -> list[Any]:
        attributes = operation.attributes.items()
        arguments: dict[str, Any] = {n: proto.decode(v, self._package) for n, v in attributes}
        for name, argument in operation.inputs.items():
            bound = [
                scope[binding.name] if binding.name else proto.decode(binding.value, self._package)
                for binding in argument.arguments
            ]
            arguments[name] = bound if name == "values" else bound[0]
        match operation.type:
            case "const":
                return [arguments["val"]]
            case "read_state":
                return [arguments["input"].clone()]
            case "write_state":
                arguments["input"].copy_(arguments["data"])
                return []
        return _apply_kernel(operation, arguments)


def _apply_kernel(operation: Any, arguments: dict[str, Any]) -> list[Tensor]:
    kernel = KERNELS.get(operation.type)
    if kernel is None:
        raise NotImplementedError(f"The MIL operator {operation.type} cannot be evaluated here.")
    arguments = {name: value for name, value in arguments.items() if name not in _HINTS}
    if not proto.is_constant(operation):
        arguments = {name: _widen(value) for name, value in arguments.items()}
    if unknown := arguments.keys() - inspect.signature(kernel).parameters.keys():
        raise NotImplementedError(
            f"The MIL operator {operation.type} cannot be evaluated with {', '.join(unknown)}."
        )
    result = kernel(**arguments)
    results = [result] if isinstance(result, Tensor) else result
    return [_as_declared(*pair) for pair in zip(results, operation.outputs, strict=True)]


def _as_declared(result: Tensor, output: Any) -> Tensor:
    if not proto.agree(result.shape, shape := proto.shape_of(output.type)):
        raise ValueError(
            f"The MIL declares {output.name} with shape {shape}, "
            f"but its operator gives {list(result.shape)}."
        )
    return result.to(proto.dtype_of(output.type))


def _as_returned(output: Tensor, declared: schema.Tensor) -> Tensor:
    if not proto.fills(output.shape, declared):
        raise ValueError(
            f"The .pte declares an output of shape {list(declared.sizes)}, "
            f"but the delegate gives {list(output.shape)}."
        )
    output = output.reshape(output.shape or [1] if declared.sizes else ())
    dtype = get_scalar_type(declared.scalar_type)
    return output.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _widen(value: Any) -> Any:
    if isinstance(value, list):
        return [_widen(item) for item in value]
    if not isinstance(value, Tensor) or value.dtype == torch.bool:
        return value
    return value.float() if value.is_floating_point() else value.long()


def _read(operation: Any) -> set[str]:
    return {each.name for given in operation.inputs.values() for each in given.arguments} - {""}
