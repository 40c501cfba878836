"""Mirror or rotate the kernels and a small feature map, in place of the frame.

    conv(relu(conv(rot90(x))))  ->  rot90(conv'(relu(conv'(x))))

A strided convolution may leave pixels unread at its far edge. Its mirror image must skip those at
the near edge, so its kernel gets a zero for each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.camera.steps import MAX_CHANNELS
from core_dimorder.graph import arguments, is_static, name_of, operator_of, rank, shape
from core_dimorder.graph.axes import is_permute, is_pointwise
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite

#: How many multiplications cost as much as moving one element.
MACS_PER_MOVE = 64
_PER_CHANNEL = ("batch_norm", "prelu", "hardswish", "relu6", "contiguous")


@dataclass(frozen=True)
class Orientation:
    """One of the eight ways to lay an NCHW image down: `transposed` or not, then `mirrored`."""

    transposed: bool
    mirrored: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        x = x.permute(0, 1, 3, 2) if self.transposed else x
        return x.flip(self.mirrored) if self.mirrored else x

    def before(self, conv: Convolution) -> Convolution | None:
        """The convolution that this can follow, in place of `conv`, which follows it."""
        zeros = [0, 0]
        for axis in (each - 2 for each in self.mirrored):
            span = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) + 1
            unread = (shape(conv.x)[2 + axis] + 2 * conv.padding[axis] - span) % conv.stride[axis]
            zeros[axis], rest = divmod(unread, conv.dilation[axis])
            if rest:
                return None
        weight = F.pad(conv.weight, (0, zeros[1], 0, zeros[0])).flip(self.mirrored)
        if not self.transposed:
            return replace(conv, weight=weight)
        pairs: Any = {name: getattr(conv, name)[::-1] for name in ("stride", "padding", "dilation")}
        return replace(conv, weight=weight.transpose(2, 3).contiguous(), **pairs)


def carry_turn(
    takes: Callable[[Convolution], bool], node: Node, context: Context
) -> Rewrite | None:
    """Move a flip or a rotation down a line of layers, if that at least halves its cost."""
    if not (name_of(node) in ("flip", "rot90") or is_permute(node)) or not is_static(node):
        return None
    if rank(node) != 4 or shape(node)[1] > MAX_CHANNELS:
        return None
    labels = torch.arange(2 * 2 * 2 * 3).view(2, 2, 2, 3)
    turned = operator_of(node)(labels, *node.args[1:], **node.kwargs)
    ways = (Orientation(t, axes) for t in (False, True) for axes in ((), (2,), (3,), (2, 3)))
    if not (turn := next((each for each in ways if torch.equal(each(labels), turned)), None)):
        return None
    calls: dict[Node, Any] = {node: node.args[0]}
    last, least, extra, best = node, math.prod(shape(node)) / 2, 0.0, 0
    while len(last.users) == 1:
        (last,) = last.users
        conv = Convolution.of(last, context)
        if conv and not conv.is_quantized and len(arguments(last)["weight"].users) == 1:
            if not ((new := turn.before(conv)) and takes(new)):
                break
            added = new.weight.numel() - conv.weight.numel()
            if added and not is_finite(conv.x, context):  # A weight of zero would spread a NaN.
                break
            calls[last] = new.call()
            extra += added * math.prod(shape(last)) / len(conv.weight) / MACS_PER_MOVE
        elif name_of(last) in _PER_CHANNEL or (is_pointwise(last) and not last.all_input_nodes[1:]):
            calls[last] = partial(operator_of(last), *last.args, **last.kwargs)
        else:
            break
        if (cost := extra + math.prod(shape(last))) <= least:
            least, best = cost, len(calls)
    if not best:
        return None
    *inner, last = list(calls)[:best]
    call = calls[last]
    calls[last] = partial(lambda *a, **k: turn(call.func(*a, **k)), *call.args, **call.keywords)
    reason = f"folded into the kernels after it, as far as a value of shape {shape(last)}"
    return Rewrite(reason, {each: calls[each] for each in (*inner, last)}, reshaped=inner)
