"""Nearest upsampling, which XNNPACK lacks.

conv(pad(upsample(x)))  ->  a convolution of x with a channel for each new pixel, and a shuffle
upsample(x)             ->  concats of copies of x, or for a small image, of its rows and columns
"""

import math
import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder.graph import arguments, is_static, operand, operator_of, shape
from core_dimorder.movement import pads, slices
from core_dimorder.movement.pads import Pad
from core_dimorder.rewrites.convolutions import Convolution, Pair
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack._upstream import NEAREST_EXACT
from core_dimorder.xnnpack.rules.forecasts import (
    arrives_in_nhwc,
    obstacle,
    pixels,
    require_finite,
    require_support,
    reshape,
)
from core_dimorder.xnnpack.rules.moves import moved

aten = torch.ops.aten

UPSAMPLINGS = {aten.upsample_nearest2d.vec, NEAREST_EXACT}
_MAX_FACTOR = 8
_MIN_CHANNELS = 3
# A slice for each row and column pays only if a pixel has this many channels.
_LONG_PIXEL = 64


def by_copies(x: Tensor, factors: Pair, from_nhwc: bool) -> Tensor:
    """`F.interpolate(x, scale_factor=factors)`. In NHWC, each copy moves a whole pixel or row."""
    wider = slices.stretch(pixels(x, from_nhwc=from_nhwc), 2, factors[1])
    return slices.stretch(wider, 1, factors[0]).permute(0, 3, 1, 2)


def by_rows(x: Tensor, sources: list[list[int]]) -> Tensor:
    """The rows and then the columns of `x` that `sources` lists."""
    for axis, indices in enumerate(sources, start=2):
        rows = [slices.cut(x, axis, index, index + 1) for index in indices]
        x = torch.cat(rows, axis) if len(rows) > 1 else rows[0]
    return x


def subpixel_kernel(weight: Tensor, factors: Pair) -> Tensor:
    """For each new pixel of a block, the taps of `weight` summed by the old one that they read."""
    rows, columns = (
        F.one_hot((torch.arange(factor)[:, None] + torch.arange(taps)) // factor).float()
        for factor, taps in zip(factors, weight.shape[2:], strict=True)
    )
    kernel = torch.einsum("oiyx,ayu,bxv->oabiuv", weight.float(), rows, columns)
    return kernel.flatten(0, 2).to(weight.dtype).contiguous()


def by_subpixels(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    factors: Pair,
    window: Pair,
    padding: Pair,
    mode: str,
) -> Tensor:
    """A convolution of `x` upsampled and then padded in `mode`, given its `subpixel_kernel`.

    A transposed convolution would need no shuffle, but with SME it has no fast kernel.
    """
    spare = [(1 - taps) % factor for taps, factor in zip(window, factors, strict=True)]
    rows, columns = margins = [-(-(padding[i] + spare[i]) // factors[i]) for i in range(2)]
    if mode != "constant":
        # A reflection narrower than a block sees only copies of the edge.
        x = F.pad(x, (columns, columns, rows, rows), "replicate" if mode == "reflect" else mode)
    x = F.conv2d(x, kernel, bias, padding=margins if mode == "constant" else 0)
    batch, channels, height, width = x.shape
    channels //= math.prod(factors)
    blocks = reshape(x, (batch, channels, *factors, height, width)).permute(0, 1, 4, 2, 5, 3)
    x = reshape(blocks, (batch, channels, height * factors[0], width * factors[1]))
    for i in range(2):
        extra = margins[i] * factors[i] - padding[i]
        x = pads.crop(x, 2 + i, -extra, spare[i] - extra)
    return x


def whole_factors(node: Node) -> Pair | None:
    """The factors of a resize, if they are the same small whole numbers on every run."""
    x, *_, given = arguments(node).values()
    found = []
    for index, (before, after) in enumerate(zip(shape(x)[2:], shape(node)[2:], strict=True)):
        for factor in range(1, _MAX_FACTOR + 1):
            if given[index] == factor if given else statically_known_true(after == before * factor):
                found.append(factor)
    return (found[0], found[1]) if len(found) == 2 else None


def _only_user(node: Node) -> Node:
    return next(iter(node.users)) if len(node.users) == 1 else node


@rule("fold-upsampling", *UPSAMPLINGS)
def into_convolution(node: Node, context: Context) -> Rewrite | None:
    factors = whole_factors(node)
    if factors is None or factors == (1, 1):
        return None
    reader = _only_user(node)
    if pad := Pad.of(reader):
        reader = _only_user(reader)
    conv = Convolution.of(reader, context)
    if conv is None or not conv.is_plain or obstacle(reader, dynamic=True):
        return None
    padding, mode = conv.padding, "constant"
    if pad:
        left, right, top, bottom, *others = [*pad.amounts, 0, 0]
        if (
            pad.is_symbolic
            or pad.value
            or any((*others, *padding))
            or (left, top) != (right, bottom)
        ):
            return None
        padding, mode = (int(top), int(left)), pad.mode  # type: ignore[arg-type]
    if min(padding) < 0 or (mode == "reflect" and any(map(operator.ge, padding, factors))):
        return None
    kernel, (outputs, inputs, *window) = subpixel_kernel(conv.weight, factors), conv.weight.shape
    # With dynamic sizes the CPU crops the result, in memory that a narrower one has to spare.
    fits = is_static(node) or 2 * outputs <= inputs
    if not fits or 2 * kernel.shape[2:].numel() > math.prod(window):
        return None
    require_finite(operand(node), context)  # inf * (a - b) is not inf * a - inf * b.
    bias = None if conv.bias is None else conv.bias.repeat_interleave(math.prod(factors))
    arranged: Any = operand(node), kernel, bias, factors, window, padding, mode
    replacement = partial(by_subpixels, *arranged)
    return Rewrite("folded into the convolution after it", {reader: replacement})


@rule("upsampling", *UPSAMPLINGS)
def upsampling(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    factors = whole_factors(node)
    if factors == (1, 1):
        return None
    require_support(node)
    if factors is None:
        is_small = max(shape(node)[2:]) <= _MAX_FACTOR and arrives_in_nhwc(x)
        pays = is_small and shape(x)[1] >= _LONG_PIXEL
        require(pays, f"its factors are not whole numbers up to {_MAX_FACTOR}")
        height, width = shape(x)[2:]
        labels = torch.arange(float(height * width)).view(1, 1, height, width)
        picked = operator_of(node)(labels, *node.args[1:], **node.kwargs)[0, 0].long()
        sources = [(picked[:, 0] // width).tolist(), (picked[0] % width).tolist()]
        move = partial(by_rows, sources=sources)
        return moved(node, {node: move}, "rewritten as slices and concats")
    require(shape(x)[1] >= _MIN_CHANNELS, f"the CPU is faster below {_MIN_CHANNELS} channels")
    move = partial(by_copies, factors=factors, from_nhwc=arrives_in_nhwc(x))
    return moved(node, {node: move}, "rewritten as concats of copies")
