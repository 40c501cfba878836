"""The bilinear resizes that XNNPACK's own operator does not take, or gets wrong.

It resizes only to a static size. By whole factors, a resize is also a few convolutions.

If a `scale_factor` gives no whole size, PyTorch still steps by 1 / scale_factor, and XNNPACK by the
ratio of the sizes. The two agree on an image that the factor does fit:

    interpolate(7 rows, 1.5)  ->  the first 10 rows of interpolate(7 rows and the last again, 1.5)
"""

from fractions import Fraction
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_static, shape
from core_dimorder.layout.xnnpack_faults import has_other_steps, resize_factors
from core_dimorder.movement import cut
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import require_finite, require_support, reshape
from core_dimorder.xnnpack.rules.upsampling import whole_factors

BILINEAR = torch.ops.aten.upsample_bilinear2d.vec
_MAX_DENOMINATOR = 8


def by_whole_sizes(x: Tensor, factors: list[Fraction], sizes: list[int]) -> Tensor:
    """`F.interpolate(x, scale_factor=factors, mode="bilinear")`, whose result has `sizes`."""
    rows, columns = (-n % f.denominator for n, f in zip(x.shape[2:], factors, strict=True))
    x = F.pad(x, (0, columns, 0, rows), "replicate")
    whole = [int(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    x = F.interpolate(x, whole, mode="bilinear")
    for axis, size in enumerate(sizes, start=2):
        x = cut(x, axis, 0, size) if size < x.shape[axis] else x
    return x


@rule("fractional-scale", BILINEAR)
def fractional_scale(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    if not has_other_steps(node):
        return None
    given = resize_factors(node)
    factors = [Fraction(factor).limit_denominator(_MAX_DENOMINATOR) for factor in given]
    is_simple = all(abs(a - b) < 1e-9 for a, b in zip(factors, given, strict=True))
    require(is_simple, "it runs on the CPU, since XNNPACK would ignore its scale_factor")
    require_support(node)
    require_finite(x, context)
    reason = "padded to sizes that its scale_factor fits, since XNNPACK ignores that factor"
    return Rewrite(reason, {node: partial(by_whole_sizes, x, factors, list(shape(node)[2:]))})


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


@rule("dynamic-resize", BILINEAR)
def dynamic_resize(node: Node, context: Context, *, x: Any, align_corners: bool) -> Rewrite | None:
    if is_static(node):
        return None
    factors: Any = None if align_corners else whole_factors(node)
    require(factors and factors[1] > 1, "XNNPACK resizes only to a static size")
    require_support(node, dynamic=True)
    require_finite(x, context)
    kernels = [kernel.to(dtype(x)) for kernel in tent_kernels(factors)]
    return Rewrite("rewritten as convolutions", {node: partial(by_tents, x, kernels)})
