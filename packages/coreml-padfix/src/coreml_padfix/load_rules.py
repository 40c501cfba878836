"""What Core ML is known to refuse or to crash on, checked on the MIL that a `.pte` really holds.

docs/coreml-padfix.md gives each rule's source.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from core_dimorder import Finding
from coreml_padfix.limits import ARGUMENT_TYPES, MAX_RANK, NATIVE_AXES, widest
from coreml_padfix.mil import proto
from coreml_padfix.mil.pte import (
    DelegateCall,
    Package,
    UnreadablePayloadError,
    delegate_calls,
    reading_a_payload,
)


class _Breach(NamedTuple):
    """A `violation` where the failure is certain, and a `notice` where it is only likely."""

    rule: str
    reason: str
    kind: Literal["violation", "notice"] = "violation"


@dataclass(frozen=True)
class _Operands:
    """What the load rules can know of one operation's operands."""

    operation: Any
    types: dict[str, Any]
    producers: dict[str, Any]
    package: Package

    def type_of(self, parameter: str) -> Any:
        binding = self.operation.inputs[parameter].arguments[0]
        return self.types[binding.name] if binding.name else binding.value.type

    def shape(self, parameter: str) -> list[int | None]:
        return proto.shape_of(self.type_of(parameter))

    def constant(self, parameter: str) -> Any:
        """The operand's value, or None if it is absent or computed at run time."""
        if parameter not in self.operation.inputs:
            return None
        binding = self.operation.inputs[parameter].arguments[0]
        if not binding.name:
            return proto.decode(binding.value, self.package)
        producer = self.producers.get(binding.name)
        if producer is None or producer.type != "const":
            return None
        return proto.decode(producer.attributes["val"], self.package)


def check(pte_bytes: bytes) -> list[Finding]:
    """A finding for each breach of Core ML's known load rules, in any method of any `.pte`.

    A certain failure has the kind `violation`, and a likely one `notice`. A delegate whose MIL
    cannot be read gives a `notice` too. An empty list is no proof that the program loads: only a
    Mac can give that. Raises ValueError if `pte_bytes` is truncated, or is no `.pte`.
    """
    calls = [call for method in delegate_calls(pte_bytes).values() for call in method]
    return [finding for call in calls for finding in _check_call(call)]


def _check_call(call: DelegateCall) -> list[Finding]:
    try:
        with reading_a_payload():
            package = call.unpack()
            breaches = [*_arguments(call), *_in_the_program(package)]
            # An operation that breaks a rule is the likely cause of a wrong shape after it.
            if not any(breach.kind == "violation" for _, breach in breaches):
                breaches += _outputs(call, package)
    except UnreadablePayloadError as error:
        reason = f"the payload could not be inspected: {error}"
        breaches = [("delegate", _Breach("uninspected", reason, "notice"))]
    where = f"{call.method}, delegate {call.index}"
    return [
        Finding(rule=rule, kind=kind, operator=operator, module=where, reason=reason)
        for operator, (rule, reason, kind) in breaches
    ]


def _arguments(call: DelegateCall) -> Iterator[tuple[str, _Breach]]:
    for position, argument in enumerate(call.arguments):
        if not isinstance(argument, schema.Tensor):
            reason = f"argument {position} is a number: the Core ML runtime passes only tensors"
            yield "delegate", _Breach("tensor-arguments", reason)
        elif (dtype := get_scalar_type(argument.scalar_type)) not in ARGUMENT_TYPES:
            reason = f"argument {position} is of {dtype}: the Core ML runtime has no such type"
            yield "delegate", _Breach("argument-type", reason)


def _outputs(call: DelegateCall, package: Package) -> Iterator[tuple[str, _Breach]]:
    types = {out.name: out.type for step in package.block.operations for out in step.outputs}
    for name, result in zip(package.outputs, call.arguments[len(package.inputs) :], strict=False):
        if name in types and isinstance(result, schema.Tensor):
            shape = proto.shape_of(types[name])
            if not proto.fills(shape, result):
                reason = f"has the shape {shape}, where the .pte expects {list(result.sizes)}"
                yield f"output {name}", _Breach("output-shape", reason)


def _in_the_program(package: Package) -> Iterator[tuple[str, _Breach]]:
    types = {named.name: named.type for named in package.function.inputs}
    for name, value_type in types.items():
        yield from ((f"input {name}", breach) for breach in _tensor(value_type))
    producers: dict[str, Any] = {}
    for operation in proto.operations(package.block):
        inputs = [named for block in operation.blocks for named in block.inputs]
        types.update((named.name, named.type) for named in (*inputs, *operation.outputs))
        for output in operation.outputs:
            producers[output.name] = operation
            # Compressed weights are exempt: a lookup table has two axes more than its weight.
            breaches = [] if proto.is_constant(operation) else list(_tensor(output.type))
            breaches += _operation(_Operands(operation, types, producers, package))
            yield from ((f"{operation.type} {output.name}", breach) for breach in breaches)


def _tensor(value_type: Any) -> Iterator[_Breach]:
    shape = proto.shape_of(value_type)
    if len(shape) > MAX_RANK:
        yield _Breach("rank", f"has rank {len(shape)}: Core ML holds tensors up to rank {MAX_RANK}")
    if 0 in shape:
        reason = f"has the shape {shape}: Core ML is reported to fail on empty tensors"
        yield _Breach("empty-tensor", reason, "notice")


def _operation(operands: _Operands) -> Iterator[_Breach]:
    match operands.operation.type:
        case "pad":
            yield from _pad(operands)
        case "conv" if len(operands.shape("weight")) == 3:
            yield from _conv1d(operands)
        case "linear" if not proto.dtype_of(operands.type_of("x")).is_floating_point:
            yield _Breach("integer-linear", "multiplies integers: Core ML loads it only for floats")
        case "matmul" if len(operands.shape("x")) == 1 and len(operands.shape("y")) > 2:
            reason = "multiplies a vector by a batch: its shape is wrong, and Core ML crashes"
            yield _Breach("vector-matmul", reason)
        case "tile" if operands.constant("reps") is None:
            reason = "gets its repetitions at run time: that can crash the GPU and Neural Engine"
            yield _Breach("run-time-tile", reason, "notice")
        case "batch_norm" | "instance_norm" if len(operands.shape("x")) == MAX_RANK:
            reason = f"has rank {MAX_RANK}: that is reported to crash on the GPU"
            yield _Breach("norm-rank", reason, "notice")


def _pad(operands: _Operands) -> Iterator[_Breach]:
    shape, amounts = operands.shape("x"), operands.constant("pad")
    rank, mode = len(shape), operands.constant("mode") or "constant"
    if amounts is None:
        if rank > 1:
            reason = f"has run-time amounts at rank {rank}: Core ML allows only rank 1"
            yield _Breach("pad-run-time", reason)
        return
    pairs = amounts.reshape(-1, 2).tolist()
    padded = {axis: pair for axis, pair in enumerate(pairs, rank - len(pairs)) if any(pair)}
    if any(min(pair) < 0 for pair in pairs):
        reason = f"has the amounts {amounts.tolist()}: Core ML's pad cannot crop"
        yield _Breach("pad-negative", reason)
    if mode == "constant":
        return
    if early := [str(axis) for axis in padded if axis < rank - NATIVE_AXES]:
        yield _Breach(
            "pad-axes",
            f"{mode} padding on axis {', '.join(early)} of {rank}: "
            "Core ML allows it only on the last two axes",
        )
    for axis, pair in padded.items():
        size = shape[axis]
        if size is not None and max(pair) > widest(mode, size):
            yield _Breach(
                "pad-size",
                f"{mode} padding of {max(pair)} on axis {axis}, of size {size}: "
                f"Core ML allows at most {widest(mode, size)}",
            )


def _conv1d(operands: _Operands) -> Iterator[_Breach]:
    if any(operands.constant(name) in (None, 1) for name in ("groups", "dilations")):
        return
    reason = "is 1-D, with both groups and dilation: Core ML crashes on that"
    if is_depthwise := operands.shape("weight")[1] == 1:
        reason += ", though no report names a depthwise one like this"
    yield _Breach("grouped-dilated-conv1d", reason, "notice" if is_depthwise else "violation")
