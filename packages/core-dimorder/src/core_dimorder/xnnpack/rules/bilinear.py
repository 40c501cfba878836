"""A bilinear resize to a dynamic size, which XNNPACK lacks, as convolutions."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_static
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import require_finite, require_support, reshape
from core_dimorder.xnnpack.rules.upsampling import whole_factors

BILINEAR = torch.ops.aten.upsample_bilinear2d.vec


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
