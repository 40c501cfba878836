"""Nearest upsampling, which XNNPACK lacks.

conv(upsample(x))       ->  a transposed convolution of x, with the taps that meet one pixel summed
conv(pad(upsample(x)))  ->  the same, of a padded x
                            or, for SME, that as a convolution and a pixel shuffle
upsample(x)             ->  concats of copies of x, or for a small image, of its rows and columns
"""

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
from core_dimorder.rewrites import is_finite
from core_dimorder.rewrites.convolutions import Convolution, Pair
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack._upstream import NEAREST_EXACT
from core_dimorder.xnnpack.rules.forecasts import (
    SHORT_RUN,
    Cpu,
    arrives_in_nhwc,
    obstacle,
    pixels,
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
# SME speeds up convolutions and not transposed ones. Above this many weights, that decides.
_MAX_WEIGHTS_FOR_SME = 1536


def by_copies(x: Tensor, factors: Pair, from_nhwc: bool) -> Tensor:
    """`F.interpolate(x, scale_factor=factors)`. In NHWC, each copy moves a whole pixel or row."""
    wider = slices.stretch(pixels(x, from_nhwc=from_nhwc), 2, factors[1])
    return slices.stretch(wider, 1, factors[0]).permute(0, 3, 1, 2)


def by_concats(x: Tensor, factors: Pair) -> Tensor:
    """The same for dynamic sizes, with one reshape at the end. The CPU makes that at no cost."""
    batch, channels, height, width = x.shape
    result = x.permute(0, 2, 3, 1).contiguous()
    for axis, factor in ((3, factors[1]), (2, factors[0])):
        # Each copy is a value of its own, since XNNPACK refuses a concat of only one.
        result = torch.cat([result, *(result.clone() for _ in range(factor - 1))], axis)
    sizes = (batch, height * factors[0], width * factors[1], channels)
    return reshape(result, sizes).permute(0, 3, 1, 2)


def by_rows(x: Tensor, sources: list[list[int]]) -> Tensor:
    """The rows and then the columns of `x` that `sources` lists."""
    for axis, indices in enumerate(sources, start=2):
        rows = [slices.cut(x, axis, index, index + 1) for index in indices]
        x = torch.cat(rows, axis) if len(rows) > 1 else rows[0]
    return x


def transposed_kernel(weight: Tensor, factors: Pair) -> Tensor:
    """The kernel that spreads one pixel as `weight` spreads a block of `factors` equal ones."""
    rows, columns = factors
    mirrored = weight.float().flip(2, 3).transpose(0, 1)
    shifted = [
        F.pad(mirrored, (j, columns - 1 - j, i, rows - 1 - i))
        for i in range(rows)
        for j in range(columns)
    ]
    return torch.stack(shifted).sum(0).to(weight.dtype).contiguous()


def by_transposed_convolution(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    factors: Pair,
    padding: Pair,
    mode: str = "constant",
    window: Pair | None = None,
) -> Tensor:
    """A convolution of `x` upsampled and then padded in `mode`, given its `transposed_kernel`.

    With that kernel's `window`, it is given its `subpixel_kernel` instead.
    """
    crop = [k - f - p for k, f, p in zip(window or kernel.shape[2:], factors, padding, strict=True)]
    if mode != "constant":
        rows, columns = (-(-p // f) for p, f in zip(padding, factors, strict=True))
        # A reflection narrower than a block sees only copies of the edge.
        x = F.pad(x, (columns, columns, rows, rows), "replicate" if mode == "reflect" else mode)
        crop = [crop[0] + rows * factors[0], crop[1] + columns * factors[1]]
    if window is None:
        return F.conv_transpose2d(x, kernel, bias, factors, crop)
    factor, taps = factors[0], kernel.shape[2:]
    skipped = [min(rows // factor, n - 1) for rows, n in zip(crop, taps, strict=True)]
    x = F.conv2d(x, kernel, bias, padding=[n - 1 - k for n, k in zip(taps, skipped, strict=True)])
    x = _pixel_shuffle(x, factor)
    for i in range(2):
        before = crop[i] - skipped[i] * factor
        x = pads.crop(x, 2 + i, -before, -(before + taps[i] * factor - window[i]))
    return x


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """PyTorch's own spells out a dynamic batch in its reshapes, so they leave the delegate."""
    batch, channels, height, width = x.shape
    if isinstance(batch, int):
        return F.pixel_shuffle(x, factor)
    channels //= factor**2
    blocks = reshape(x, (batch, channels, factor, factor, height, width)).permute(0, 1, 4, 2, 5, 3)
    return reshape(blocks, (batch, channels, height * factor, width * factor))


def subpixel_kernel(kernel: Tensor, factor: int) -> Tensor:
    """From a transposed convolution's kernel, one with a channel for each pixel of a block."""
    rows, columns = (-size % factor for size in kernel.shape[2:])
    phases = F.pixel_unshuffle(F.pad(kernel, (0, columns, 0, rows)), factor)
    return phases.transpose(0, 1).flip(2, 3).contiguous()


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
def into_convolution(node: Node, context: Context[Cpu]) -> Rewrite | None:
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
    limits = factors if mode == "reflect" else conv.weight.shape[2:]
    if not all(0 <= p < limit for p, limit in zip(padding, limits, strict=True)):
        return None
    if not all(p < k for p, k in zip(padding, conv.weight.shape[2:], strict=True)):
        return None
    if not is_finite(operand(node), context):  # inf * (a - b) is not inf * a - inf * b.
        return None
    kernel, bias, window = transposed_kernel(conv.weight, factors), conv.bias, None
    if context.target == "arm" and conv.weight.numel() > _MAX_WEIGHTS_FOR_SME:
        # With dynamic sizes the CPU crops the result, in memory that a narrower one has to spare.
        fits = is_static(node) or 2 * len(conv.weight) <= conv.weight.shape[1]
        require(
            factors[0] == factors[1] and fits, 'with SME it is faster so. cpu="arm-neon" folds it'
        )
        kernel, window = subpixel_kernel(kernel, factors[0]), (kernel.shape[2], kernel.shape[3])
        bias = None if bias is None else bias.repeat_interleave(factors[0] ** 2)
    arranged: Any = operand(node), kernel, bias, factors, padding, mode, window
    replacement = partial(by_transposed_convolution, *arranged)
    return Rewrite("folded into the convolution after it", {reader: replacement})


@rule("upsampling", *UPSAMPLINGS)
def upsampling(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    factors = whole_factors(node)
    if factors == (1, 1):
        return None
    if factors is None:
        is_small = is_static(node) and max(shape(node)[2:]) <= _MAX_FACTOR and is_static(x)
        is_wide = is_small and shape(x)[1] >= _LONG_PIXEL and arrives_in_nhwc(x)
        require(is_wide, f"its factors are not whole numbers up to {_MAX_FACTOR}")
        require_support(node)
        height, width = shape(x)[2:]
        labels = torch.arange(float(height * width)).view(1, 1, height, width)
        picked = operator_of(node)(labels, *node.args[1:], **node.kwargs)[0, 0].long()
        sources = [(picked[:, 0] // width).tolist(), (picked[0] % width).tolist()]
        move = partial(by_rows, sources=sources)
        return moved(node, {node: move}, "rewritten as slices and concats")
    least = _MIN_CHANNELS if is_static(node) else SHORT_RUN
    require(
        statically_known_true(shape(x)[1] >= least),
        f"the CPU kernel is faster below {least} channels",
    )
    require_support(node, dynamic=True)
    if not is_static(node):
        return Rewrite("rewritten as concats of copies", {node: partial(by_concats, x, factors)})
    move = partial(by_copies, factors=factors, from_nhwc=arrives_in_nhwc(x))
    return moved(node, {node: move}, "rewritten as concats of copies")
