"""Find out what a chain of views, slices, concats and indices does to the channels.

Each channel of each source gets a number, and the operators themselves run on those numbers. So
it does not matter how a model spells a shuffle:

    cat([a, b]) -> view(2, 3) -> transpose -> reshape(6)    gives    a0 b0 a1 b1 a2 b2

Here the channels are any axis, or the adjacent axes that it is split into. The axes before and
after them must keep their order, and may have symbolic sizes.
"""

import bisect
import math
import operator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    QParams,
    arguments,
    dtype,
    is_same,
    is_tensor,
    operand,
    operator_of,
    packet_of,
    qparams_of,
    rank,
    shape,
)
from core_dimorder.reorder.operator_axes import is_permute, is_reshape, permuted_axes
from core_dimorder.rules.context import Context

aten = torch.ops.aten

_COPIES = {aten.clone, aten.contiguous, aten.alias, aten.detach}
_ALONG_DIM = {
    *(aten.slice, aten.narrow, aten.select, aten.index_select, aten.flip, aten.roll),
    *(aten.chunk, aten.split, aten.split_with_sizes, aten.tensor_split, aten.unbind),
    *(aten.cat, aten.concat, aten.concatenate, aten.stack),
}
SHUFFLES = {aten.channel_shuffle, aten.native_channel_shuffle}

# Further back than this, a value is taken for a source, so that a long chain takes linear time.
_MAX_DEPTH = 24
_MAX_CHANNELS = 2**16


@dataclass(frozen=True)
class Trace:
    """The number of each channel of a value, or a list of those for a list of values.

    `qparams` are set if the value is a dequantized one, or has been quantized again with them.
    """

    labels: Any
    qparams: QParams | None = None
    is_source: bool = False


@dataclass(frozen=True, eq=False)
class ChannelAxes:
    """Says which axes are the channels, by the product of the sizes `before` and `after` them."""

    before: Any
    after: Any

    @classmethod
    def around(cls, node: Node, axis: int) -> "ChannelAxes":
        return cls(math.prod(shape(node)[:axis]), math.prod(shape(node)[axis + 1 :]))

    def matches(self, other: "ChannelAxes") -> bool:
        return is_same(self.before, other.before) and is_same(self.after, other.after)

    def span(self, node: Node) -> range | None:
        """The axes that hold the channels of `node`, with any of size 1 beside them."""
        if not is_tensor(node):
            return None
        sizes = shape(node)
        cuts = range(len(sizes) + 1)
        start = next((i for i in cuts if is_same(math.prod(sizes[:i]), self.before)), None)
        stop = next((i for i in cuts[::-1] if is_same(math.prod(sizes[i:]), self.after)), None)
        if start is None or stop is None or start > stop:
            return None
        fixed = all(isinstance(size, int) for size in sizes[start:stop])
        fits = fixed and 0 < math.prod(sizes[start:stop]) <= _MAX_CHANNELS
        return range(start, stop) if fits else None

    def of_value(self, node: Node) -> list[int]:
        return [axis for axis in self.span(node) or () if shape(node)[axis] > 1]


class Tracer:
    """Where each value's channels come from, worked out on demand. A source computes its own."""

    def __init__(self, where: ChannelAxes, context: Context) -> None:
        self.where = where
        self._context = context
        self._known: dict[Node, Trace | None] = {}
        self._sources: list[Node] = []
        self._firsts = [0]

    def moved(self, node: Node) -> Trace | None:
        """Where the channels of `node` come from, or None if it does more than move them."""
        trace = self._of(node, _MAX_DEPTH)
        return None if trace is None or trace.is_source else trace

    def channels(self, node: Node) -> list[tuple[Node, int]]:
        """The source of each channel of a `moved` tensor, and the channel's index there."""
        trace: Any = self._known[node]
        labels = trace.labels.flatten().tolist()
        owners = (bisect.bisect(self._firsts, label) - 1 for label in labels)
        pairs = zip(owners, labels, strict=True)
        return [(self._sources[owner], label - self._firsts[owner]) for owner, label in pairs]

    def _of(self, node: Node, depth: int) -> Trace | None:
        if node not in self._known:
            moved = self._follow(node, depth - 1) if depth else None
            trace = moved or self._as_source(node)
            # Once it is overwritten, a value no longer holds its sources' channels.
            is_stale = trace and self._context.is_written(node, after=node)
            self._known[node] = None if is_stale else trace
        return self._known[node]

    def _sizes(self, node: Node) -> list[int] | None:
        span = self.where.span(node)
        return None if span is None else [n if i in span else 1 for i, n in enumerate(shape(node))]

    def _as_source(self, node: Node) -> Trace | None:
        sizes = self._sizes(node)
        if sizes is None or len(self.where.of_value(node)) > 1:
            return None
        self._sources.append(node)
        self._firsts.append(self._firsts[-1] + math.prod(sizes))
        return Trace(torch.arange(*self._firsts[-2:]).view(sizes), is_source=True)

    def _follow(self, node: Node, depth: int) -> Trace | None:
        if not may_select(node):
            return None
        given = arguments(node) if operator_of(node) else {}
        values = list(given.get("tensors") or node.all_input_nodes[:1])
        parts: list[Any] = [self._of(value, depth) for value in values]
        if not all(parts) or len({part.qparams for part in parts}) != 1:
            return None
        labels, qparams, sizes = parts[0].labels, parts[0].qparams, self._sizes(node)
        if node.target is operator.getitem:
            index = cast("int", node.args[1])
            return Trace(labels[index], qparams) if isinstance(labels, list) else None
        if node.target in (QUANTIZE, DEQUANTIZE):
            own = qparams_of(node)
            fits = qparams == own or (node.target is DEQUANTIZE and qparams is None)
            is_plain = len(node.all_input_nodes) == 1 and not node.kwargs.get("out_dtype")
            return Trace(labels, own) if fits and is_plain else None
        if keeps_order(node):
            return None if sizes is None else Trace(labels.reshape(sizes), qparams)
        if len(set(map(dtype, values))) > 1:  # A concat would convert them.
            return None
        inside = self.where.span(node if node.target is aten.stack.default else values[0])
        if not (axes := named_axes(node)) or not set(axes) <= set(inside or ()):
            return None
        result = self._run(node, dict(zip(values, parts, strict=True)))
        if result is None or (isinstance(result, Tensor) and list(result.shape) != sizes):
            return None
        return Trace(result if isinstance(result, Tensor) else list(result), qparams)

    def _run(self, node: Node, parts: dict[Node, Trace]) -> Any:
        """Call the operator on the labels. Its other operands must be constant indices."""
        indices = {n: self._context.constant(n) for n in node.all_input_nodes if n not in parts}
        if any(index is None or index.dim() != 1 for index in indices.values()):
            return None
        operands = indices | {value: part.labels for value, part in parts.items()}
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        try:
            return operator_of(node)(*args, **kwargs)
        except (IndexError, RuntimeError):  # The index is out of range, which is for eager to say.
            return None


def keeps_order(node: Node) -> bool:
    """Whether `node` gives the elements of its operand one by one, at most in another shape."""
    return node.target in (QUANTIZE, DEQUANTIZE) or packet_of(node) in _COPIES or is_reshape(node)


def may_select(node: Node) -> bool:
    """Whether `node` is of a kind that only moves elements."""
    packet = packet_of(node)
    picks = packet in _ALONG_DIM | SHUFFLES or node.target in (operator.getitem, aten.index.Tensor)
    return picks or keeps_order(node) or is_permute(node)


def named_axes(node: Node) -> list[int]:
    """The axes along which a permute, a slice, a concat, an index or the like works."""
    given = arguments(node)
    if is_permute(node):
        return [axis for axis, source in enumerate(permuted_axes(node)) if axis != source]
    if packet_of(node) in SHUFFLES:
        return [1]
    if node.target is aten.index.Tensor:
        indexed = [axis for axis, index in enumerate(given["indices"]) if index is not None]
        return indexed if len(indexed) == 1 else []
    axes = rank(node if node.target is aten.stack.default else operand(node))
    dims = given["dims"] if "dims" in given else [given["dim"]]
    return [dim % axes for dim in dims] if axes else []
