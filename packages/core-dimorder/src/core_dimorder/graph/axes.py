"""Which axes of each operator can be reversed together without changing what it computes.

A *symmetry* is a set of axes of an operator's operands and result. Reverse them all, and the
operator still computes the same thing. For a convolution these are three:

    {input channels, axis 1 of the weight}
    {output channels, axis 0 of the weight, the bias}
    {input rows, output rows, rows of the kernel}, if its windows lie evenly over the rows

An axis that is in no symmetry cannot be reversed there. An unknown operator has none.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from core_dimorder.graph.calls import arguments, operand, operator_of
from core_dimorder.graph.fake_tensors import is_static, is_tensor, is_unit, rank, shape
from core_dimorder.graph.moves import flipped_axes
from core_dimorder.graph.operators import (
    CONVOLUTIONS,
    DEQUANTIZE,
    DEQUANTIZE_PER_CHANNEL,
    QUANTIZE,
    QUANTIZE_PER_CHANNEL,
    packet_of,
)

__all__ = ["Axis", "symmetries"]

aten = torch.ops.aten

Axis = tuple[Node, int]
# As a table's entries yield them: a tensor may be None, and an axis may count from the end.
Symmetries = Iterator[list[tuple[Any, int]]]


def symmetries(node: Node) -> list[set[Axis]]:
    """The symmetries of `node`. They leave out axes of size 1, which takes care of broadcasting."""
    describe = _row(node) or (_aligned if is_pointwise(node) else None)
    return list(map(_resolve, describe(node) if describe else ()))


def _row(node: Node) -> Callable[[Node], Symmetries] | None:
    return _TABLE.get(operator_of(node)) or _TABLE.get(packet_of(node))


def is_reshape(node: Node) -> bool:
    return _row(node) is _reshape


def is_permute(node: Node) -> bool:
    return _row(node) is _permute


def permuted_axes(permute: Node) -> tuple[int, ...]:
    """The axis of the operand that becomes each axis of the result."""
    labelled = torch.empty(tuple(range(rank(permute))), device="meta")
    return tuple(operator_of(permute)(labelled, *permute.args[1:], **permute.kwargs).shape)


def is_pointwise(node: Node) -> bool:
    tags = getattr(operator_of(node), "tags", ())
    random = torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not random and is_tensor(node)


def _resolve(symmetry: Iterable[tuple[Any, int]]) -> set[Axis]:
    return {
        (value, axis % rank(value))
        for value, axis in symmetry
        if isinstance(value, Node) and is_tensor(value) and -rank(value) <= axis < rank(value)
        if not is_unit(value, axis)
    }


def _aligned(node: Node, skip: Iterable[int] = ()) -> Symmetries:
    """All operands and the result go together, axis by axis from the last."""
    for axis in set(range(rank(node))).difference(skip):
        yield [(value, axis - rank(node)) for value in (node, *node.all_input_nodes)]


def _kept(node: Node, skip: Iterable[int]) -> Symmetries:
    """The first operand and the result go together, on every axis that is not in `skip`."""
    for axis in set(range(rank(node))).difference(skip):
        yield [(node, axis), (operand(node), axis)]


def _flip(node: Node) -> Symmetries:
    """On its own axes a flip can lose either side alone, by no longer flipping that axis."""
    yield from _kept(node, skip=flipped_axes(node))
    for axis in flipped_axes(node):
        yield [(node, axis)]
        yield [(operand(node), axis)]


def _ignores_values(node: Node) -> Symmetries:
    for axis in range(rank(operand(node))):
        yield [(operand(node), axis)]


def _dropout(node: Node) -> Symmetries:
    if not arguments(node)["train"]:
        yield from _aligned(node)


def _permute(node: Node) -> Symmetries:
    for axis, label in enumerate(permuted_axes(node)):
        yield [(node, axis), (operand(node), label)]


def _reshape(node: Node) -> Symmetries:
    """Reversing a merged axis is reversing every axis that went into it."""
    if not is_static(node) or not is_static(operand(node)):
        return
    sides = (node, operand(node))
    ends = [{math.prod(shape(side)[: i + 1]) for i in range(rank(side))} for side in sides]
    start = 0
    for end in sorted(ends[0] & ends[1]):
        yield [
            (side, axis)
            for side in sides
            for axis in range(rank(side))
            if start < math.prod(shape(side)[: axis + 1]) <= end
        ]
        start = end


def _along_other_axes(node: Node) -> Symmetries:
    """Slices, concats and scans: any axis but `dim`, which a select drops and a stack adds."""
    given = arguments(node)
    inputs = given.get("tensors") or [operand(node)]
    full = max(rank(node), rank(inputs[0]))
    if full == 0 or len({rank(value) for value in inputs}) > 1:
        return
    dim = given["dim"] % full
    for axis in set(range(full)) - {dim}:
        yield [(value, axis - (axis > dim and rank(value) < full)) for value in (node, *inputs)]


def _reduction(node: Node) -> Symmetries:
    source, dims = operand(node), arguments(node).get("dim")
    if dims == [] or rank(source) == 0:  # Operators differ on what no dims mean.
        dims = None if rank(node) == 0 else []
    dims = range(rank(source)) if dims is None else [dims] if isinstance(dims, int) else dims
    reduced = {dim % rank(source) for dim in dims}
    kept = [axis for axis in range(rank(source)) if axis not in reduced]
    for axis in reduced:
        yield [(source, axis)]
    for position, axis in enumerate(kept if reduced else []):
        yield [(source, axis), (node, axis if rank(node) == rank(source) else position)]


def _per_channel(node: Node) -> Symmetries:
    """Norms, PReLU and per-channel quantization: every further operand is a vector of channels."""
    given, (source, *vectors) = arguments(node), node.all_input_nodes
    # In a program, the statistics that a norm updates must stay the buffers that they are.
    updates = given.get("training") or given.get("use_input_stats")
    if updates and getattr(given["running_mean"], "op", None) == "placeholder":
        return
    if rank(node) > 1 or "axis" in given:
        channels = given.get("axis", 1) % rank(node)
        yield from _kept(node, skip=[channels])
        yield [(node, channels), (source, channels), *((vector, 0) for vector in vectors)]


def _pad(node: Node) -> Symmetries:
    amounts = arguments(node)["pad"]
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True), start=1)
    yield from _kept(node, [rank(node) - i for i, (before, after) in pairs if before != after])


def _has_distinct_operands(node: Node) -> bool:
    """False for `linear(x, x)`, where reversing an axis of x would reverse it in two roles."""
    tensors = [value for value in arguments(node).values() if isinstance(value, Node)]
    return len(tensors) == len(set(tensors))


def _linear(node: Node) -> Symmetries:
    given = arguments(node)
    x, weight = given["input"], given["weight"]
    if _has_distinct_operands(node) and rank(weight) == 2:
        yield [(x, -1), (weight, 1)]
        yield [(node, -1), (weight, 0), (given["bias"], -1)]
        for axis in range(-rank(node), -1):
            yield [(node, axis), (x, axis), (given["bias"], axis)]


def _matmul(node: Node) -> Symmetries:
    if _has_distinct_operands(node) and min(map(rank, node.all_input_nodes)) > 1:
        left, right = node.all_input_nodes
        yield [(left, -1), (right, -2)]
        yield [(left, -2), (node, -2)]
        yield [(right, -1), (node, -1)]
        yield from _aligned(node, skip=[rank(node) - 2, rank(node) - 1])


def _windows_are_even(given: dict[str, Any], axis: int, size: int, kernel: int) -> bool:
    """Whether the last window along `axis` ends where the mirror image of the first one does."""

    def setting(name: str, default: int) -> Any:
        values = given.get(name) or [default]
        return values if isinstance(values, int | str) else values[axis % len(values)]

    stride, padding = setting("stride", kernel), setting("padding", 0)
    if not all(isinstance(value, int | str) for value in (stride, padding, kernel)):
        return False
    span = setting("dilation", 1) * (kernel - 1)
    if padding == "same":
        return bool(span % 2 == 0)
    padded = size + 2 * (0 if padding == "valid" else padding)
    return bool(stride == 1 or (isinstance(size, int) and (padded - span - 1) % stride == 0))


def _convolution(node: Node) -> Symmetries:
    if not _has_distinct_operands(node):
        return
    given = arguments(node)
    x, weight = given["input"], given["weight"]
    transposed = given.get("transposed", "output_padding" in given)
    channels = 1 - rank(weight)
    inputs = [(x, channels), (weight, 0 if transposed else 1)]
    outputs = [(node, channels), (weight, 1 if transposed else 0), (given["bias"], 0)]
    # Reversing channels also reverses the order of the groups, which both sides must follow.
    yield from [inputs, outputs] if given["groups"] == 1 else [inputs + outputs]
    yield [(x, channels - 1), (node, channels - 1)]
    for axis in range(channels + 1, 0):
        if transposed:
            even = given["output_padding"][axis % len(given["output_padding"])] == 0
        else:
            even = _windows_are_even(given, axis, shape(x)[axis], shape(weight)[axis])
        if even:
            yield [(x, axis), (node, axis), (weight, axis)]


def _pool(spatial: int) -> Callable[[Node], Symmetries]:
    def describe(node: Node) -> Symmetries:
        given, sizes = arguments(node), shape(operand(node))
        kernel = given["kernel_size"]
        yield from _kept(node, skip=range(rank(node) - spatial, rank(node)))
        for axis in range(-spatial, 0):
            if _windows_are_even(given, axis, sizes[axis], kernel[axis % len(kernel)]):
                yield [(node, axis), (operand(node), axis)]

    return describe


def _nearest(node: Node) -> Symmetries:
    """Only a whole scale repeats every element equally often."""
    if is_static(node) and is_static(operand(node)):
        ratios = [new / old for new, old in zip(shape(node), shape(operand(node)), strict=True)]
        scales = [1, 1, *(arguments(node)["scale_factors"] or ratios[2:])]
        yield from _kept(node, skip=[axis for axis, scale in enumerate(scales) if scale % 1])


def _entries(describe: Callable[[Node], Symmetries], names: str) -> dict[Any, Any]:
    """Table rows for ATen operators: `view.default` is one overload, and `flatten` is all."""
    rows = {}
    for name in names.split():
        packet, _, overload = name.partition(".")
        operator = getattr(aten, packet)
        rows[getattr(operator, overload) if overload else operator] = describe
    return rows


_TABLE: dict[Any, Callable[[Node], Symmetries]] = {
    QUANTIZE: _aligned,
    DEQUANTIZE: _aligned,
    QUANTIZE_PER_CHANNEL: _per_channel,
    DEQUANTIZE_PER_CHANNEL: _per_channel,
    **_entries(_flip, "flip.default"),
    **_entries(_ignores_values, "_assert_tensor_metadata sym_size"),
    # Elementwise, though torch does not tag them so.
    **_entries(_aligned, "alias contiguous detach detach_ lift_fresh_copy _to_copy to.dtype"),
    **_entries(_aligned, "to.device to.dtype_layout hardswish hardswish_ relu6_ where.ScalarOther"),
    # Not elementwise, but with no notion of first and last along any axis.
    **_entries(_aligned, "expand repeat softmax log_softmax _softmax _log_softmax layer_norm"),
    **_entries(_aligned, "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"),
    **_entries(_dropout, "dropout dropout_ feature_dropout"),
    **_entries(_permute, "permute transpose.int t movedim swapaxes"),
    **_entries(_reshape, "view.default reshape flatten unflatten squeeze unsqueeze _unsafe_view"),
    **_entries(_along_other_axes, "slice.Tensor narrow.default select.int cumsum cat concat stack"),
    **_entries(_reduction, "sum mean prod amax amin max.default min.default any all"),
    **_entries(_reduction, "var std logsumexp linalg_vector_norm"),
    **_entries(_per_channel, "batch_norm group_norm instance_norm prelu"),
    **_entries(_pad, "pad constant_pad_nd"),
    **_entries(_linear, "linear.default"),
    **_entries(_matmul, "matmul.default mm.default bmm.default"),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **_entries(_pool(1), "max_pool1d avg_pool1d"),
    **_entries(_pool(2), "max_pool2d avg_pool2d.default"),
    **_entries(_pool(3), "max_pool3d avg_pool3d.default"),
    **_entries(_nearest, "upsample_nearest2d.vec"),
    # In integers, TOSA's bilinear resize does not round the same from both ends.
    **_entries(lambda node: _kept(node, skip=[2, 3]), "upsample_bilinear2d.vec"),
}
