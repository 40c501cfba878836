"""Operators that only move data, as the slices, concats and reshapes that XNNPACK has.

roll, flip                                      ->  slices and concats
chunk, split                                    ->  slices
unbind, select                                  ->  slices and reshapes
expand, slice or pad that changes nothing       ->  its operand
"""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    Move,
    arguments,
    dtype,
    is_same,
    is_static,
    is_tensor,
    is_unit,
    name_of,
    operand,
    operator_of,
    rank,
    shape,
)
from core_dimorder.movement import pads, slices
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    MAX_CONCAT,
    SHORT_RUN,
    arrives_in_nhwc,
    obstacle,
    require_delegated_neighbour,
    require_slices,
    require_support,
    reshape,
)
from core_dimorder.xnnpack.rules.integers import (
    has_foreign_integers,
    moves_of,
    would_look_quantized,
)

aten = torch.ops.aten


def moved(node: Node, moves: Mapping[Node, Move], reason: str, *, is_thin: bool = False) -> Rewrite:
    """Compute each result of `node` by its move of the first operand.

    If it `is_thin`, cutting out a few channels, NHWC ends first and the new node comes back here.
    """
    x, *others = arguments(node).values()
    if is_thin and is_static(x) and rank(x) == 4 and arrives_in_nhwc(x):
        again = partial(lambda y: operator_of(node)(y.reshape(y.shape), *others), x)
        return Rewrite("given NCHW, where a few channels are one run of memory", {node: again})
    require_delegated_neighbour(node)
    require(not has_foreign_integers(node, moves), "XNNPACK moves quantized values only as int8")
    replacements: dict[Node, Replacement] = {}
    for result, move in moves.items():
        replacements |= moves_of(result, x, move)
    return Rewrite(reason, replacements, origin=node)


def _removed(node: Node) -> Rewrite | None:
    """Remove `node`, which changes nothing, unless that would join what it keeps apart."""
    source = operand(node)
    # A method's result needs memory of its own.
    if any(user.op == "output" for user in node.users):
        return None
    # No operator may come to stand between a dequantize and a quantize with another scale.
    quantizes = [user.target is QUANTIZE for user in node.users]
    if source.target is DEQUANTIZE and not all(quantizes):
        return None
    if would_look_quantized(source) and any(quantizes):
        return None
    return Rewrite("removed, since it changes nothing", {node: source})


@rule(
    "idle",
    aten.expand.default,
    aten.expand_as.default,
    aten.alias.default,
    aten.slice.Tensor,
    *pads.MODES,
)
def idle(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    if rank(x) != rank(node) or obstacle(node, dynamic=True):
        return None
    # With one channel it forces no transpose, and what follows is faster out of NHWC.
    if arrives_in_nhwc(x) and is_unit(x, 1):
        return None
    pad, keeps_shape = pads.Pad.of(node), all(map(is_same, shape(x), shape(node)))
    return _removed(node) if keeps_shape and not (pad and pad.padded_axes) else None


@rule("broadcast", aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
def broadcast(node: Node, context: Context, *, x: Any, other: Any) -> Rewrite | None:
    """Arithmetic broadcasts by itself, as in `F.normalize`, and the CPU's `expand` is a copy."""
    if not (is_tensor(x) and is_tensor(other)) or node.kwargs or obstacle(node, dynamic=True):
        return None
    for full, expanded in ((x, other), (other, x)):
        is_full = rank(full) == rank(node) and all(map(is_same, shape(full), shape(node)))
        if is_full and name_of(expanded) in ("expand", "expand_as") and full is not expanded:
            if dtype(operand(expanded)) != dtype(node) or rank(operand(expanded)) != rank(node):
                return None
            operands = [operand(each) if each is expanded else each for each in (x, other)]
            replacement = partial(operator_of(node), *operands)
            return Rewrite("left to broadcast its operand itself", {node: replacement})
    return None


@rule("roll", aten.roll.default)
def roll(node: Node, context: Context, *, x: Node, shifts: Any, dims: list[int]) -> Rewrite | None:
    require_slices(node, dims or range(rank(node)))
    require(all(isinstance(shift, int) for shift in shifts), "its shift is known only at run time")
    sizes = [shape(node)[axis] for axis in dims] or [node.meta["val"].numel()]
    if not any(shift % size for shift, size in zip(shifts, sizes, strict=True)):
        return _removed(node)
    if is_thin := 1 in (axis % rank(x) for axis in dims) and shape(x)[1] < 2 * SHORT_RUN:
        require(is_static(x) or not arrives_in_nhwc(x), "the CPU is faster on so few channels")
    move = partial(slices.roll, shifts=shifts, axes=dims)
    return moved(node, {node: move}, "rewritten as slices and concats", is_thin=is_thin)


def reverse(x: Tensor, axes: list[int]) -> Tensor:
    """`x.flip(axes)`. A long axis with short runs after it is brought to the front first."""
    for axis in axes:
        if x.shape[axis] > MAX_CONCAT and x.shape[axis + 1 :].numel() < SHORT_RUN and axis > 0:
            order = [axis, *(other for other in range(x.dim()) if other != axis)]
            back = [order.index(other) for other in range(x.dim())]
            x = slices.flip(x.permute(order), 0, MAX_CONCAT).permute(back)
        else:
            x = slices.flip(x, axis, MAX_CONCAT)
    return x


@rule("flip", aten.flip.default, aten.fliplr.default, aten.flipud.default)
def flip(node: Node, context: Context, *, dims: list[int]) -> Rewrite | None:
    require_support(node)
    given = {"fliplr": [1], "flipud": [0]}.get(name_of(node), dims)
    if not (axes := [axis % rank(node) for axis in given if shape(node)[axis] > 1]):
        return _removed(node)
    return moved(node, {node: partial(reverse, axes=axes)}, "rewritten as slices and concats")


def _piece(x: Tensor, axis: int, start: int, stop: int, sizes: list[int]) -> Tensor:
    piece = slices.cut(x, axis, start, stop) if stop - start < x.shape[axis] else x
    return piece if piece is not x and piece.dim() == len(sizes) else reshape(piece, sizes)


@rule(
    "split", aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int
)
def split(node: Node, context: Context, *, x: Node, dim: int) -> Rewrite:
    require_slices(node, [dim])
    axis, values = dim, node.meta["val"]
    drops_axis = node.target is aten.unbind.int
    edges = [0, *accumulate(1 if drops_axis else value.shape[axis] for value in values)]
    is_thin = axis % rank(x) == 1 and any(b - a < SHORT_RUN for a, b in pairwise(edges))
    moves: dict[Node, Move] = {}
    for item in node.users:
        index = cast("int", item.args[1]) % len(values)
        start, stop = edges[index : index + 2]
        sizes = _inferred(item, is_reshaped=drops_axis or len(values) == 1)
        moves[item] = partial(_piece, axis=axis, start=start, stop=stop, sizes=sizes)
    return moved(node, moves, "rewritten as slices", is_thin=is_thin)


@rule("select", aten.select.int)
def select(node: Node, context: Context, *, x: Node, dim: int, index: int) -> Rewrite:
    require_slices(node, [dim])
    require(isinstance(index, int), "its index is known only at run time")
    needs_both = dim % rank(x) == 1 and any(user.target is not node.target for user in x.users)
    require(not (needs_both and arrives_in_nhwc(x)), "its image would be held in both layouts")
    is_thin = dim % rank(x) == 1 and shape(x)[dim] < SHORT_RUN
    start = index % shape(x)[dim]
    move = partial(_piece, axis=dim, start=start, stop=start + 1, sizes=_inferred(node))
    return moved(node, {node: move}, "rewritten as a slice and a reshape", is_thin=is_thin)


def _inferred(node: Node, *, is_reshaped: bool = True) -> list[int]:
    """The sizes of `node`, with -1 for a dynamic one."""
    sizes = [size if isinstance(size, int) else -1 for size in shape(node)]
    require(not is_reshaped or sizes.count(-1) <= 1, "XNNPACK needs static sizes here")
    return sizes
