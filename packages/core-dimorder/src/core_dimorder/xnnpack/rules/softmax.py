"""A softmax over any axis. XNNPACK has one, over the last axis of its own layout.

over a short axis, with long runs after it  ->  exp(x - max) / sum, with slices for max and sum
over any other axis but the last            ->  permute, softmax, permute
over the last axis, after a convolution     ->  reshape, softmax
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder._upstream import CORE_SOFTMAX
from core_dimorder.graph import dtype, is_static, is_unit, rank, shape
from core_dimorder.graph.fake_tensors import example
from core_dimorder.movement.slices import cut
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    arrives_in_nhwc,
    can_slice,
    obstacle,
    pixels,
    require_delegated_neighbour,
    require_support,
    reshape,
)

aten = torch.ops.aten

_SOFTMAXES = {aten.softmax.int, CORE_SOFTMAX, aten.special_softmax.default}
# XNNPACK's softmax makes three calls for each row, which cost more than a short row's arithmetic.
_SHORT_AXIS = 32
_LONG_RUN = 1024


def by_halves(x: Tensor, axis: int) -> Tensor:
    """`x.softmax(axis)`, in operators that each run along the elements after that axis."""
    is_static = all(isinstance(size, int) for size in x.shape)
    rows = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1) if is_static else x
    axis = 1 if is_static else axis
    powers = (rows - _reduced(rows, axis, torch.maximum)).exp()
    result = powers / _reduced(powers, axis, torch.add)
    return result.reshape(x.shape) if is_static else result


def _reduced(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`axis` of `x` combined into one row, one half with the other."""
    half, odd = divmod(x.shape[axis], 2)
    if half == 0:
        return x
    halves = combine(cut(x, axis, 0, half), cut(x, axis, half, 2 * half))
    result = _reduced(halves, axis, combine)
    return combine(result, cut(x, axis, 2 * half, 2 * half + 1)) if odd else result


def by_permutes(x: Tensor, axis: int, from_nhwc: bool) -> Tensor:
    """`x.softmax(axis)`, as a softmax over the last axis."""
    order = [*(other for other in range(x.dim()) if other != axis), axis]
    if order == [0, 2, 3, 1]:
        result = pixels(x, from_nhwc=from_nhwc).softmax(-1)
    else:
        result = over_last_axis(x.permute(order))
    return result.permute([order.index(other) for other in range(x.dim())])


def over_last_axis(x: Tensor) -> Tensor:
    """In NHWC, XNNPACK would take a softmax over the channels. A reshape ends that layout."""
    return (reshape(x, x.shape) if x.dim() == 4 else x).softmax(-1)


@rule("softmax", *_SOFTMAXES)
def softmax(node: Node, context: Context, *, x: Any, dim: int) -> Rewrite | None:
    if rank(x) == 0 or (axis := dim % rank(x)) == rank(x) - 1:
        return None
    require(dtype(node) == dtype(x), "it also changes the type")
    require(not is_unit(x, axis), "its axis has only one element")
    require_support(node, dynamic=True)
    require_delegated_neighbour(node)
    # With dynamic sizes no reshape can end NHWC, in which the runs are short.
    has_runs = is_static(x) or (can_slice(x, axis) and not arrives_in_nhwc(x))
    run = example(math.prod(shape(x)[axis + 1 :]))
    pays = has_runs and 1 < shape(x)[axis] <= _SHORT_AXIS and run >= _LONG_RUN
    if pays and is_finite(x, context):  # XNNPACK's `exp` of a NaN is 0.
        return Rewrite("rewritten as arithmetic on slices", {node: partial(by_halves, x, axis)})
    return Rewrite(
        "rewritten as a softmax over the last axis, between two permutes",
        {node: partial(by_permutes, x, axis, arrives_in_nhwc(x))},
    )


@rule("softmax-in-nhwc", *_SOFTMAXES)
def softmax_in_nhwc(node: Node, context: Context, *, x: Any, dim: int) -> Rewrite | None:
    if rank(x) != 4 or dim % 4 != 3 or dtype(node) != dtype(x):
        return None
    if obstacle(node, dynamic=True) or not arrives_in_nhwc(x):  # The gate catches the others.
        return None
    reason = "given a reshaped operand: in NHWC, XNNPACK would take it over the channels"
    return Rewrite(reason, {node: partial(over_last_axis, x)})
