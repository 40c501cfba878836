"""Linear branches of one tensor as one convolution, so that each pixel is read and written once.

norm(conv3x3(x)) + norm(conv1x1(x)) + norm(x)  ->  conv3x3'(x)
conv(x) * scale + shift                        ->  conv'(x)
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_same, is_tensor, name_of, operand, rank, shape
from core_dimorder.rewrites import is_finite
from core_dimorder.rewrites.batch_norms import scale_and_shift
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite

aten = torch.ops.aten

# A chain is followed back this far. What lies beyond has been merged by an earlier rewrite.
_MAX_DEPTH = 8
# Adding a larger number and taking it off again is a way to round, which merging would undo.
_MAX_CONSTANT = 2**12


def scaled(conv: Convolution, scale: Tensor, shift: Tensor) -> Convolution:
    """`conv(x) * scale + shift`, for one number or one for each channel."""
    bias = torch.zeros(len(conv.weight)) if conv.bias is None else conv.bias
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    return replace(conv, weight=weight.float(), bias=(bias * scale + shift).float())


def summed(first: Convolution, second: Convolution) -> Convolution | None:
    """`first(x) + second(x)`, if the window of one lies within that of the other."""
    large, small = sorted((first, second), key=lambda conv: -conv.weight.numel())
    if large.x is not small.x or large.stride != small.stride:
        return None
    if {large.dilation, small.dilation} != {(1, 1)} or len(large.weight) != len(small.weight):
        return None
    rows, columns = (a - b for a, b in zip(large.padding, small.padding, strict=True))
    weight = F.pad(small.weight, (columns, columns, rows, rows))
    if (depth := large.weight.shape[1]) > 1 and small.groups == len(weight) == large.groups * depth:
        weight = weight * torch.eye(depth).repeat(large.groups, 1)[..., None, None]
    if min(rows, columns) < 0 or weight.shape != large.weight.shape:
        return None
    biases = [conv.bias for conv in (large, small) if conv.bias is not None]
    return replace(large, weight=large.weight + weight, bias=sum(biases, torch.zeros(len(weight))))


def _per_channel(value: Any, context: Context) -> Tensor | None:
    """`value` as a vector, if it is a constant that is the same for every pixel."""
    value = context.constant(value) if isinstance(value, Node) else torch.tensor(value)
    if (
        value is None
        or value.dtype == torch.bool
        or value.numel() != (value.shape[-3] if value.dim() in (3, 4) else 1)
    ):
        return None
    return value.detach().double().flatten() if (value.abs() < _MAX_CONSTANT).all() else None


class _Branches:
    """Reads a value as one convolution, and keeps the nodes that this stands for."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.merged: list[Node] = []

    def read(self, node: Node, depth: int = _MAX_DEPTH) -> Convolution:
        """Failing all else, `node` is a depthwise 1 x 1 convolution of itself."""
        start = len(self.merged)
        is_inner = depth == _MAX_DEPTH or (depth and len(node.users) == 1)
        if is_inner and (conv := self._merge(node, depth - 1)):
            self.merged.append(node)
            return conv
        del self.merged[start:]
        return Convolution(node, torch.ones(shape(node)[1], 1, 1, 1), None, groups=shape(node)[1])

    def _merge(self, node: Node, depth: int) -> Convolution | None:
        name, one, zero = name_of(node), torch.ones(1), torch.zeros(1)
        if name == "conv2d":
            conv = Convolution.of(node, self._context)
            return None if conv is None or conv.is_quantized else conv
        if name == "batch_norm":
            norm = scale_and_shift(node, self._context)
            return norm and scaled(self.read(operand(node), depth), *norm)
        if name not in ("add", "sub", "mul") or len(node.args) != 2 or node.kwargs:
            return None
        terms: list[Convolution] = []
        values: list[Tensor] = []
        operands: Any = node.args
        for each, sign in zip(operands, (one, -one if name == "sub" else one), strict=True):
            if (value := _per_channel(each, self._context)) is not None:
                values.append(value * sign)
            elif _is_image(each) and all(map(is_same, shape(each), shape(node))):
                terms.append(scaled(self.read(each, depth), sign, zero))
        if terms and values:
            return scaled(terms[0], *((values[0], zero) if name == "mul" else (one, values[0])))
        return summed(*terms) if len(terms) == 2 and name != "mul" else None


def _is_image(node: Any) -> bool:
    is_float = is_tensor(node) and dtype(node) == torch.float32
    return is_float and rank(node) == 4 and isinstance(shape(node)[1], int)


@rule("merge-branches", aten.add, aten.add_, aten.sub, aten.sub_, aten.mul, aten.mul_)
def merge_branches(node: Node, context: Context) -> Rewrite | None:
    if not _is_image(node):
        return None
    branches = _Branches(context)
    conv = branches.read(node)
    if "conv2d" not in map(name_of, branches.merged):
        return None
    if not is_finite(conv.x, context):
        return None
    reason = "merged with the convolution before it, and with that one's parallel branches"
    return Rewrite(reason, {node: conv.call()}, removed=branches.merged)
