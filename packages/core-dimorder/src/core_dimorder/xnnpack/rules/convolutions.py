"""Convolutions in the shapes for which XNNPACK has fast kernels.

depthwise, above 25 taps     ->  a sum of dilated depthwise convolutions of at most 25 taps
depthwise, 2 to 4 filters    ->  a depthwise convolution for each filter, and a shuffle
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import shape
from core_dimorder.rewrites.convolutions import Convolution, Pair
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    SHORT_RUN,
    obstacle,
    pixels,
    require_finite,
    require_support,
)

aten = torch.ops.aten

# Above this, a depthwise convolution runs as one matrix product for each channel.
MAX_TAPS = 25
_MAX_PIECES = 16
_MIN_DEPTHWISE_CHANNELS = 4
# With fewer, the shuffle after a depth multiplier costs more than the fast kernels save.
_MIN_TAPS = 9
_MAX_FILTERS = 4


def pieces(rows: range, columns: range) -> list[tuple[range, range]]:
    """Split a kernel's taps into small grids, each centred as the kernel is.

    7 taps split into 0 2 4 6 and 1 3 5, and 6 into 0 5 and 1 2 3 4. A centred grid is a dilated
    kernel with equal padding on both sides, so it reads the input in place.
    """
    if len(rows) * len(columns) <= MAX_TAPS:
        return [(rows, columns)]
    by_rows = max(rows, columns, key=lambda t: (len(t) % 2 and len(t) > 3, len(t))) is rows
    taps = rows if by_rows else columns
    halves = (taps[::2], taps[1::2]) if len(taps) % 2 else (taps[:: len(taps) - 1], taps[1:-1])
    grids = [(half, columns) if by_rows else (rows, half) for half in halves]
    return [piece for grid in grids for piece in pieces(*grid)]


def split_kernel(weight: Tensor) -> list[tuple[Tensor, Pair, Pair]]:
    """Each piece of a kernel, with the place of its first tap and the steps between its taps."""
    return [
        (weight[:, :, rows][..., columns], (rows[0], columns[0]), (rows.step, columns.step))
        for rows, columns in pieces(*map(range, weight.shape[2:]))
    ]


def depthwise_sum(
    x: Tensor,
    kernels: list[tuple[Tensor, Pair, Pair]],
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    """A depthwise `F.conv2d`, given `split_kernel` of its weight."""
    total = None
    for kernel, first, steps in kernels:
        margins = [p - d * tap for p, d, tap in zip(padding, dilation, first, strict=True)]
        part = x
        for axis, margin in enumerate(margins, start=2):
            if margin < 0:
                part = aten.slice.Tensor(part, axis, -margin, part.shape[axis] + margin)
        part = F.conv2d(
            part,
            kernel,
            bias if total is None else None,
            stride,
            [max(margin, 0) for margin in margins],
            [d * step for d, step in zip(dilation, steps, strict=True)],
            groups=kernel.shape[0],
        )
        total = part if total is None else total + part
    assert total is not None
    return total


@rule("large-depthwise", aten.conv2d)
def large_depthwise(node: Node, context: Context, *, weight: Node, groups: int) -> Rewrite | None:
    channels, depth, *window = shape(weight)
    if depth != 1 or channels != groups or math.prod(window) <= MAX_TAPS:
        return None
    fills_a_vector = channels >= _MIN_DEPTHWISE_CHANNELS
    require(fills_a_vector, "so few channels would leave the fast kernels' vectors empty")
    conv: Any = Convolution.of(node, context)
    require(conv, "it needs a batch, constant weights and even padding")
    require_finite(conv.x, context)
    kernels = split_kernel(conv.weight)
    require(len(kernels) <= _MAX_PIECES, f"it would take {len(kernels)} convolutions")
    crops = any(
        p < d * tap
        for _, first, _ in kernels
        for p, d, tap in zip(conv.padding, conv.dilation, first, strict=True)
    )
    replacement = partial(
        depthwise_sum, conv.x, kernels, conv.bias, conv.stride, conv.padding, conv.dilation
    )
    require_support(node, dynamic=not crops)
    return Rewrite(
        f"rewritten as {len(kernels)} dilated convolutions: fast kernels stop at {MAX_TAPS} taps",
        {node: replacement},
    )


def by_filters(x: Tensor, filters: list[Any], settings: tuple[Any, ...]) -> Tensor:
    """A depthwise `F.conv2d` with several `filters` for each channel, each a weight and a bias."""
    parts = [F.conv2d(x, weight, bias, *settings) for weight, bias in filters]
    joined = pixels(torch.cat(parts, 1), from_nhwc=True)
    return joined.reshape(-1, len(parts), x.shape[1]).mT.reshape(joined.shape).permute(0, 3, 1, 2)


@rule("depth-multiplier", aten.conv2d)
def depth_multiplier(node: Node, context: Context, *, weight: Node, groups: int) -> Rewrite | None:
    channels, depth, *window = shape(weight)
    if depth != 1 or groups < SHORT_RUN or not 1 < (count := channels // groups) <= _MAX_FILTERS:
        return None
    conv = Convolution.of(node, context)
    if conv is None or conv.is_quantized or obstacle(node) or math.prod(window) < _MIN_TAPS:
        return None
    require_finite(conv.x, context)
    filters = [
        tuple(t if t is None else t[i::count].contiguous() for t in (conv.weight, conv.bias))
        for i in range(count)
    ]
    settings = conv.stride, conv.padding, conv.dilation, groups
    return Rewrite(
        f"rewritten as {count} convolutions: fast kernels take one filter per channel",
        {node: partial(by_filters, conv.x, filters, settings)},
    )
