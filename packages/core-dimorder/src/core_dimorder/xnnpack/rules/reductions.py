"""Sums, means and lengths. XNNPACK has one of them: the mean of an image that keeps its axes.

mean over an image's rows and columns  ->  that mean, and a reshape
over an image's channels               ->  a 1 x 1 convolution
over any other axes                    ->  a linear layer, after a permute that brings them last
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_static, name_of, rank, shape
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    arrives_in_nhwc,
    obstacle,
    require_delegated_neighbour,
    require_finite,
    require_support,
    reshape,
)

aten = torch.ops.aten

# The kernel adds one element after another, and a longer sum in float32 loses digits.
_MAX_TERMS = 4096
# On fewer elements the CPU's kernel is done before a delegate's extra operators have started.
_MIN_ELEMENTS = 1024


def image_mean(x: Tensor) -> Tensor:
    return reshape(x.mean((2, 3), keepdim=True), x.shape[:2])


def reduce(x: Tensor, ones: Tensor, axes: list[int], kind: str, keepdim: bool) -> Tensor:
    """A sum, a mean or a length over `axes`. `ones` is one row, or for channels a 1 x 1 kernel.

    A mean divides last, as PyTorch's does, so that the mean of equal whole numbers is that number.
    """
    others = [axis for axis in range(x.dim()) if axis not in axes]
    terms = x * x if kind == "linalg_vector_norm" else x
    if ones.dim() == 4:
        total = F.conv2d(terms, ones)
    else:
        rows = terms if axes[0] == len(others) else terms.permute(*others, *axes)
        total = F.linear(reshape(rows, (-1, ones.numel())), ones)
    total = total / float(ones.numel()) if kind == "mean" else total if terms is x else total.sqrt()
    if keepdim and ones.dim() == 4:
        return total
    sizes = [size if axis in others else 1 for axis, size in enumerate(x.shape)]
    return reshape(total, sizes if keepdim else [sizes[axis] for axis in others])


@rule("reduction", aten.mean.dim, aten.sum.dim_IntList, aten.linalg_vector_norm.default)
def reduction(
    node: Node, context: Context, *, x: Any, dim: Any, keepdim: bool, ord: float | None
) -> Rewrite | None:
    if ord not in (None, 2) or not dim or not rank(x) or dtype(x) != dtype(node):
        return None
    axes, kind = sorted(axis % rank(x) for axis in dim), name_of(node)
    if kind == "mean" and rank(x) == 4 and axes == [2, 3] and (keepdim or arrives_in_nhwc(x)):
        reason = "rewritten as a mean that keeps its axes, and a reshape"
        is_left = keepdim or obstacle(node, dynamic=True)
        return None if is_left else Rewrite(reason, {node: partial(image_mean, x)})
    if dtype(x) != torch.float32 or (is_static(x) and math.prod(shape(x)) < _MIN_ELEMENTS):
        return None
    count = math.prod(shape(x)[axis] for axis in axes)
    kept = [size for axis, size in enumerate(shape(x)) if axis not in axes]
    require(isinstance(count, int), "XNNPACK needs static sizes here")
    require(count > 1, "it has only one term")
    require(count <= _MAX_TERMS, f"XNNPACK would lose digits in a sum of over {_MAX_TERMS:,} terms")
    require_support(node, dynamic=True)
    require_delegated_neighbour(node)
    require_finite(x, context)
    is_image = axes == [1] and arrives_in_nhwc(x)
    ones = torch.ones((1, count, 1, 1) if is_image else (1, count))
    is_inferred = sum(not isinstance(size, int) for size in kept) <= 1
    require(is_inferred or (is_image and keepdim), "XNNPACK reshapes only one dynamic size")
    replacement = partial(reduce, x, ones, axes, kind, keepdim)
    return Rewrite("rewritten as a layer that XNNPACK has", {node: replacement})
