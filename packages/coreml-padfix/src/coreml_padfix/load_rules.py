"""Core ML's load rules, checked on the MIL that a `.pte` really holds."""

from collections.abc import Iterator
from typing import Any

from executorch.exir import schema
from torch import Tensor

from core_dimorder import Finding
from coreml_padfix.limits import MAX_RANK, NATIVE_AXES, widest
from coreml_padfix.mil import values
from coreml_padfix.mil.pte import (
    DelegateCall,
    Package,
    UnreadablePayloadError,
    delegate_calls,
    reading_a_payload,
)

# The rule's name, and how the program breaks it.
Breach = tuple[str, str]


def check(pte_bytes: bytes) -> list[Finding]:
    """A finding for each breach of Core ML's load rules, in any method of any `.pte`.

    A breach has the kind `violation`. A delegate whose MIL cannot be read gives a `notice`, so an
    empty list always means that everything was inspected. Raises ValueError if `pte_bytes` is
    truncated, or is no `.pte`.
    """
    calls = [call for method in delegate_calls(pte_bytes).values() for call in method]
    return [finding for call in calls for finding in _check_call(call)]


def _check_call(call: DelegateCall) -> list[Finding]:
    where = f"{call.method}, delegate {call.index}"
    try:
        with reading_a_payload():
            breaches = list(_breaches(call, call.unpack()))
    except UnreadablePayloadError as error:
        reason = f"the payload could not be inspected: {error}"
        return [
            Finding(
                rule="uninspected", kind="notice", operator="delegate", module=where, reason=reason
            )
        ]
    return [
        Finding(rule=rule, kind="violation", operator=operator, module=where, reason=reason)
        for operator, (rule, reason) in breaches
    ]


def _breaches(call: DelegateCall, package: Package) -> Iterator[tuple[str, Breach]]:
    for position, argument in enumerate(call.arguments):
        if not isinstance(argument, schema.Tensor):
            reason = f"argument {position} is a number: the Core ML runtime passes only tensors"
            yield "delegate", ("tensor-arguments", reason)
    declared = {named.name: named.type for named in package.function.inputs}
    for name, value_type in declared.items():
        yield from ((f"input {name}", breach) for breach in _rank_breaches(value_type))
    producers: dict[str, Any] = {}
    for operation in values.operations(package.block):
        inputs = [named for block in operation.blocks for named in block.inputs]
        declared.update((named.name, named.type) for named in (*inputs, *operation.outputs))
        for output in operation.outputs:
            producers[output.name] = operation
            # Compressed weights are exempt: a lookup table has two axes more than its weight.
            breaches = [] if values.is_constant(operation) else list(_rank_breaches(output.type))
            if operation.type == "pad":
                shape = values.shape_of(declared[operation.inputs["x"].arguments[0].name])
                amounts = _constant(operation, "pad", producers, package)
                mode = _constant(operation, "mode", producers, package) or "constant"
                breaches += _pad_breaches(shape, amounts, mode)
            yield from ((f"{operation.type} {output.name}", breach) for breach in breaches)


def _constant(operation: Any, parameter: str, producers: dict[str, Any], package: Package) -> Any:
    """The operand's value, or None if it is absent or computed at run time."""
    if parameter not in operation.inputs:
        return None
    binding = operation.inputs[parameter].arguments[0]
    if not binding.name:
        return values.decode(binding.value, package)
    producer = producers.get(binding.name)
    if producer is None or producer.type != "const":
        return None
    return values.decode(producer.attributes["val"], package)


def _rank_breaches(value_type: Any) -> Iterator[Breach]:
    if (rank := len(values.shape_of(value_type))) > MAX_RANK:
        yield "rank", f"has rank {rank}: Core ML holds tensors up to rank {MAX_RANK}"


def _pad_breaches(shape: list[int | None], amounts: Tensor | None, mode: str) -> Iterator[Breach]:
    rank = len(shape)
    if amounts is None:
        if rank > 1:
            yield "pad-run-time", f"has run-time amounts at rank {rank}: Core ML allows only rank 1"
        return
    pairs = amounts.reshape(-1, 2).tolist()
    padded = {axis: pair for axis, pair in enumerate(pairs, rank - len(pairs)) if any(pair)}
    if any(min(pair) < 0 for pair in pairs):
        yield "pad-negative", f"has the amounts {amounts.tolist()}: Core ML's pad cannot crop"
    if mode == "constant":
        return
    if early := [str(axis) for axis in padded if axis < rank - NATIVE_AXES]:
        yield (
            "pad-axes",
            (
                f"{mode} padding on axis {', '.join(early)} of {rank}: "
                "Core ML allows it only on the last two axes"
            ),
        )
    for axis, pair in padded.items():
        size = shape[axis]
        if size is not None and max(pair) > widest(mode, size):
            yield (
                "pad-size",
                (
                    f"{mode} padding of {max(pair)} on axis {axis}, of size {size}: "
                    f"Core ML allows at most {widest(mode, size)}"
                ),
            )
