"""Spare the copy that a concat makes of a tensor, where all that it adds is a border.

A pad is such a concat. The rows near the border are convolved by themselves, the others straight
from the tensor, and Vela writes the three results into their concat in place:

    conv(cat(top, x, bottom))  ->  cat(conv(cat(top, x[:2])), conv(x), conv(cat(x[-2:], bottom)))
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner, copy_by_convolution
from arm_flip.tosa.ir import CONSTANT, Network, Value, cat, resized
from arm_flip.tosa.layers import NARROW, Layer

_NAMES = {1: "rows", 2: "columns"}
# A smaller copy costs little more than starting an operator does.
_WORTH_A_CONVOLUTION = 4096


def border_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for head in network.values:
        layer = Layer.starting_at(head, network)
        if not layer or not layer.is_plain or not _is_bordered(padded := head.operands[0]):
            continue
        inner = _bulk(padded)[0]
        concats = [padded, inner] if _is_bordered(inner) and inner.axis != padded.axis else [padded]
        parts = [part for each in concats for part in each.operands if part.op == "SLICE"]
        values = frozenset((*layer.steps, *concats, *parts))
        axes = [each.axis for each in concats]
        yield Match("border", padded, values, functools.partial(_candidates, layer, axes, values))


def _is_bordered(value: Value) -> bool:
    return value.op == "CONCAT" and value.axis in _NAMES and 2 * _bulk(value)[0].size > value.size


def _bulk(concat: Value) -> tuple[Value, int]:
    """The largest part of `concat`, and where it starts."""
    return max(_parts(concat), key=lambda pair: pair[0].size)


def _parts(concat: Value) -> Iterator[tuple[Value, int]]:
    parts = concat.args[0]
    return zip(parts, itertools.accumulate((p.shape[concat.axis] for p in parts), initial=0))  # noqa: B905


def _candidates(layer: Layer, axes: list[int], inside: frozenset[Value]) -> Iterator[Candidate]:
    for count in range(1, len(axes) + 1):
        names = " and ".join(_NAMES[axis] for axis in axes[:count])
        result = _in_bands(layer, count, inside if count > 1 else frozenset())
        if result is not layer.result:
            yield Candidate(
                f"the {names} at its border are convolved apart", {layer.result: result}
            )


def _in_bands(layer: Layer, depth: int, through: frozenset[Value]) -> Value:
    """`layer` as a concat of its first rows, its middle and its last rows, on `depth` axes."""
    padded = layer.head.operands[0]
    if not depth or not _is_bordered(padded):
        return layer.result
    axis, (bulk, start) = padded.axis, _bulk(padded)
    extent, stride, before, _ = layer.reach(axis)
    # The outputs from `first` up to `last` read nothing but the bulk.
    first = -(-(start + before) // stride)
    last = (start + before + bulk.shape[axis] - extent) // stride + 1
    if first >= last:
        return layer.result
    bands = []
    for low, high in itertools.pairwise((0, first, last, layer.result.shape[axis])):
        if low == high:
            continue
        begin, end = low * stride - before, (high - 1) * stride + extent - before
        kept = range(max(begin, 0), min(end, padded.shape[axis]))
        if not kept:  # This band would read nothing but the layer's own padding.
            return layer.result
        padding = list(layer.head.args[4])
        padding[2 * axis - 2 : 2 * axis] = kept.start - begin, end - kept.stop
        starts, shape = resized((0,) * 4, axis, kept.start), resized(padded.shape, axis, len(kept))
        band = layer.on(_window(padded, starts, shape, through | {padded}), padding)
        bands.append(_in_bands(band, depth - 1, frozenset()) if low == first else band.result)
    return cat(bands, axis)


def _window(
    x: Value, starts: Sequence[int], shape: Sequence[int], through: frozenset[Value]
) -> Value:
    """A slice of `x`, taken from the parts of each concat in `through`."""
    if x.op == "SLICE" and x in through:
        starts = [a + b for a, b in zip(starts, x.starts, strict=True)]
        return _window(x.operands[0], starts, shape, through)
    if x.op != "CONCAT" or x not in through:
        return x.window(starts, shape)
    axis, pieces = x.axis, []
    for part, offset in _parts(x):
        low = max(starts[axis] - offset, 0)
        high = min(starts[axis] + shape[axis] - offset, part.shape[axis])
        if low < high:
            where = resized(starts, axis, low), resized(shape, axis, high - low)
            pieces.append(_window(part, *where, through))
    return cat(pieces, axis)


def copy_matches(network: Network, planner: Planner) -> Iterator[Match]:
    """Concats with parts that no operator can write in place."""

    def is_copied(part: Value) -> bool:
        in_place = network.only_user(part) and Layer.holding(part, network)
        return part.size >= _WORTH_A_CONVOLUTION and not in_place and part.op != CONSTANT

    for concat in network.values:
        is_image = concat.op == "CONCAT" and len(concat.shape) == 4 and concat.dtype in NARROW
        if is_image and (copied := list(filter(is_copied, concat.operands))):
            values = frozenset((concat, *(part for part in concat.operands if part.op == "SLICE")))
            yield Match("copy", concat, values, functools.partial(_by_convolutions, concat, copied))


def _by_convolutions(concat: Value, copied: list[Value]) -> Iterator[Candidate]:
    new = concat.reading(lambda part: copy_by_convolution(part) if part in copied else part)
    yield Candidate("copies through a 1x1 convolution", {concat: new})
