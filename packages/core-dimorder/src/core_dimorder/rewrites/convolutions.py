"""A convolution as a value, for the rules that give it other weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, is_dequantize, packet_of, rank, shape
from core_dimorder.rules.context import Context

aten = torch.ops.aten

Pair = tuple[int, int]


@dataclass(frozen=True)
class Convolution:
    """A 2-D convolution of a batch, with constant weights and the same padding on both sides."""

    x: Any  # A node, which a replacement passes for a tensor.
    weight: Tensor
    bias: Tensor | None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    is_quantized: bool = False

    @classmethod
    def of(cls, node: Node, context: Context) -> Self | None:
        if packet_of(node) is not aten.conv2d or rank(node) != 4:
            return None
        x, weight, bias, stride, _, dilation, groups = arguments(node).values()
        tensors = [each for each in (weight, bias) if each is not None]
        if not all(may_be_replaced(each, context) for each in tensors):
            return None
        padding = even_padding(node)
        if padding is None or not all(isinstance(each, int) for each in (*stride, groups)):
            return None
        values = [context.constant(each) for each in (weight, bias)]
        kernel, offset = (None if value is None else value.detach() for value in values)
        assert kernel is not None
        is_quantized = is_dequantize(weight)
        geometry = _pair(stride), _pair(padding), _pair(dilation)
        return cls(x, kernel, offset, *geometry, groups, is_quantized)

    def call(self) -> partial[Tensor]:
        """The replacement that computes this convolution."""
        settings = self.stride, self.padding, self.dilation, self.groups
        return partial(F.conv2d, self.x, self.weight, self.bias, *settings)

    def after(self, first: "Convolution") -> Iterator[Self]:
        """This convolution of the result of `first`, as one: dilated, then with zeros for the gaps.

        Neither has groups, and `first` has no padding. Its bias would be lost in our padding.
        """
        gaps, weight = _times(self.dilation, first.stride), self.weight.double()
        bias = self.bias
        if first.bias is not None:
            added = (weight.sum((2, 3)) @ first.bias.double()).float()
            bias = added if bias is None else bias + added
        stride, padding = _times(self.stride, first.stride), _times(self.padding, first.stride)
        forms = [((1, 1), gaps)] * (first.weight.shape[2:] == (1, 1)) + [(gaps, (1, 1))]
        for spread, dilation in forms:
            kernel = F.conv_transpose2d(weight, first.weight.double(), stride=spread).float()
            yield type(self)(self.x, kernel.contiguous(), bias, stride, padding, dilation)


def even_padding(conv: Node) -> list[int] | None:
    """A convolution's padding as fixed numbers, if it is the same on both sides of each axis."""
    _, weight, _, _, padding, dilation, _ = arguments(conv).values()
    if not isinstance(padding, str):
        return padding if all(isinstance(each, int) for each in padding) else None
    reach = [d * (k - 1) * (padding == "same") for d, k in zip(cycle(dilation), shape(weight)[2:])]
    return None if any(each % 2 for each in reach) else [each // 2 for each in reach]


def _times(first: Pair, second: Pair) -> Pair:
    return first[0] * second[0], first[1] * second[1]


def may_be_replaced(weight: Node, context: Context) -> bool:
    """A weight that is tagged for a file of its own must stay the tensor that it is."""
    is_tagged = "delegate_constant_tag" in weight.meta.get("custom", {})
    return context.is_constant(weight) and not is_tagged


def _pair(numbers: list[int]) -> Pair:
    return numbers[0], numbers[-1]
