"""The upsamplings that XNNPACK lacks.

nearest                      ->  concats of copies
bilinear, to a dynamic size  ->  convolutions
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder._upstream import NEAREST_EXACT
from core_dimorder.graph import arguments, dtype, is_static, shape
from core_dimorder.movement import slices
from core_dimorder.rewrites.convolutions import Pair
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    arrives_in_nhwc,
    pixels,
    require_finite,
    require_support,
    reshape,
)
from core_dimorder.xnnpack.rules.moves import moved

aten = torch.ops.aten

_MAX_FACTOR = 8
_MIN_CHANNELS = 3


def by_copies(x: Tensor, factors: Pair, from_nhwc: bool) -> Tensor:
    """`F.interpolate(x, scale_factor=factors)`. In NHWC, each copy moves a whole pixel or row."""
    wider = slices.stretch(pixels(x, from_nhwc=from_nhwc), 2, factors[1])
    return slices.stretch(wider, 1, factors[0]).permute(0, 3, 1, 2)


def whole_factors(node: Node) -> Pair | None:
    """The factors of a resize, if they are the same small whole numbers on every run."""
    x, *_, given = arguments(node).values()
    found = []
    for index, (before, after) in enumerate(zip(shape(x)[2:], shape(node)[2:], strict=True)):
        for factor in range(1, _MAX_FACTOR + 1):
            if given[index] == factor if given else statically_known_true(after == before * factor):
                found.append(factor)
    return (found[0], found[1]) if len(found) == 2 else None


@rule("upsampling", aten.upsample_nearest2d.vec, NEAREST_EXACT)
def upsampling(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    factors: Any = whole_factors(node)
    if factors == (1, 1):
        return None
    require_support(node)
    require(factors, f"its factors are not whole numbers up to {_MAX_FACTOR}")
    require(shape(x)[1] >= _MIN_CHANNELS, f"the CPU is faster below {_MIN_CHANNELS} channels")
    move = partial(by_copies, factors=factors, from_nhwc=arrives_in_nhwc(x))
    return moved(node, {node: move}, "rewritten as concats of copies")


def tent_kernels(factors: tuple[int, int]) -> list[Tensor]:
    """For each row of the block that replaces a pixel, a 3 x 3 kernel with a channel per column."""
    places = [(torch.arange(factor) + 0.5) / factor - 0.5 for factor in factors]
    rows, columns = ((1 - (p[:, None] - torch.arange(-1, 2)).abs()).relu() for p in places)
    return [row[:, None] * columns[:, None, None] for row in rows]


def by_tents(x: Tensor, kernels: list[Tensor]) -> Tensor:
    """`F.interpolate(x, scale_factor=factors, mode="bilinear")`, given their `tent_kernels`.

    Each channel is an image of its own. In NHWC, a convolution's result is then whole new rows.
    """
    batch, channels, height, width = x.shape
    planes = F.pad(reshape(x, (batch * channels, 1, height, width)), (1, 1, 1, 1), "replicate")
    rows = [F.conv2d(planes, kernel) for kernel in kernels]
    blocks = (torch.cat(rows, 3) if len(rows) > 1 else rows[0]).permute(0, 2, 3, 1)
    return reshape(blocks, (batch, channels, height * len(kernels), width * len(kernels[0])))


@rule("dynamic-resize", aten.upsample_bilinear2d.vec)
def dynamic_resize(node: Node, context: Context, *, x: Any, align_corners: bool) -> Rewrite | None:
    if is_static(node):
        return None
    factors: Any = None if align_corners else whole_factors(node)
    require(factors and factors[1] > 1, "XNNPACK resizes only to a static size")
    require_support(node, dynamic=True)
    require_finite(x, context)
    kernels = [kernel.to(dtype(x)) for kernel in tent_kernels(factors)]
    return Rewrite("rewritten as convolutions", {node: partial(by_tents, x, kernels)})
