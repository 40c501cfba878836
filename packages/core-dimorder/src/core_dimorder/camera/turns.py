"""Turn the kernels and a small feature map, in place of the frame.

    conv(relu(conv(rot90(x))))  ->  rot90(conv'(relu(conv'(x))))

A strided convolution may leave pixels unread at its far edge. Its mirror image must skip those at
the near edge, so its kernel gets a zero for each.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, is_static, name_of, operand, operator_of, rank, shape
from core_dimorder.reorder.channel_tracing import named_axes
from core_dimorder.reorder.operator_axes import is_permute, is_pointwise
from core_dimorder.reorder.order_transfer import MIRROR, carry
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite

# Besides pointwise operators, these treat rows as they treat columns, if their settings do.
_ISOTROPIC = """batch_norm prelu hardswish relu6 dropout contiguous cat mean pad
    max_pool2d avg_pool2d adaptive_avg_pool2d upsample_nearest2d"""


@dataclass(frozen=True)
class Turn:
    """One of the eight ways to lay an NCHW image down: `transposed` or not, then `mirrored`."""

    transposed: bool
    mirrored: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        x = x.permute(0, 1, 3, 2) if self.transposed else x
        return x.flip(self.mirrored) if self.mirrored else x

    def before(self, conv: Convolution, sizes: tuple[int, ...]) -> Convolution | None:
        """The convolution whose turned result is that of `conv` on a turned image of `sizes`."""
        zeros = [0, 0]
        for axis in (each - 2 for each in self.mirrored):
            span = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) + 1
            unread = (sizes[2 + axis] + 2 * conv.padding[axis] - span) % conv.stride[axis]
            zeros[axis], rest = divmod(unread, conv.dilation[axis])
            if rest:
                return None
        weight = F.pad(conv.weight, (0, zeros[1], 0, zeros[0])).flip(self.mirrored)
        if not self.transposed:
            return replace(conv, weight=weight)
        pairs: Any = {name: getattr(conv, name)[::-1] for name in ("stride", "padding", "dilation")}
        return replace(conv, weight=weight.transpose(2, 3).contiguous(), **pairs)


def is_turn(node: Node) -> bool:
    moves = name_of(node) in ("flip", "rot90") or is_permute(node)
    return moves and is_static(node) and rank(node) == 4 and set(named_axes(node)) <= {2, 3}


def carry_turn(
    node: Node, context: Context, takes: Callable[[Convolution], bool], macs_per_move: float
) -> Rewrite | None:
    """Move the turns that end at `node` to where they cost least, if that at least halves it."""
    chain = [node]
    while is_turn(x := operand(chain[0])) and len(x.users) == 1:
        chain.insert(0, x)
    if any(context.is_written(each, after=chain[0]) for each in (x, node)):
        return None
    turned = labels = torch.arange(6).view(1, 1, 2, 3)
    for step in chain:
        turned = operator_of(step)(turned, *step.args[1:], **step.kwargs)
    turns = (Turn(t, axes) for t in (False, True) for axes in ((), (2,), (3,), (2, 3)))
    turn = next(each for each in turns if torch.equal(each(labels), turned))
    calls: dict[Node, Any] = {node: x}
    least, extra, best = math.prod(shape(node)) / 2, 0.0, 0
    for reader, live in _onward(node):
        if name_of(reader) != "conv2d":
            calls[reader] = partial(operator_of(reader), *reader.args, **reader.kwargs)
        else:
            conv = Convolution.of(reader, context)
            new = turn.before(conv, shape(conv.x)) if conv and not conv.is_quantized else None
            is_shared = len(arguments(reader)["weight"].users) > 1
            if is_shared or not (conv and new and takes(new)):
                break
            calls[reader], added = new.call(), new.weight.numel() - conv.weight.numel()
            extra += added * math.prod(shape(reader)) / len(conv.weight) / macs_per_move
        cost = extra + sum(math.prod(shape(value)) for value in live)
        if live <= {reader} and cost <= least:
            least, best = cost, len(calls)
    if not best:
        return None
    *inner, last = list(calls)[:best]
    replacements: dict[Node, Replacement] = {each: calls[each] for each in (*inner, last)}
    if _has_pixels(last):
        call = calls[last]
        replacements[last] = partial(
            lambda *a, **k: turn(call.func(*a, **k)), *call.args, **call.keywords
        )
    reason = f"folded into the kernels after it, as far as a value of shape {shape(last)}"
    return Rewrite(reason, replacements, reshaped=inner)


def _has_pixels(node: Node) -> bool:
    return rank(node) == 4 and shape(node)[2:] != (1, 1)


def _onward(start: Node) -> Iterator[tuple[Node, set[Node]]]:
    """The operators that a turn can pass, in order, each with the turned values still needed."""
    turned, passed, pending = {start}, set[Node](), sorted(start.users)
    while pending:
        if (node := pending.pop(0)) in passed:
            continue
        if not (is_static(node) and _passes(node, turned)):
            return
        passed.add(node)
        if _has_pixels(node):
            turned.add(node)
            pending = sorted([*pending, *node.users])
        turned = {value for value in turned if not passed.issuperset(value.users)}
        yield node, turned


def _passes(node: Node, turned: set[Node]) -> bool:
    if name_of(node) == "conv2d":
        return turned.intersection(node.all_input_nodes) == {operand(node)}
    settings = [value for name, value in arguments(node).items() if name not in ("dim", "tensors")]
    if name_of(node) == "pad":  # It may leave out the amounts of the rows.
        settings.append([*arguments(node)["pad"], 0, 0][:4])
    is_square = all(len(set(value)) <= 1 for value in settings if isinstance(value, list))
    if not (is_square and (is_pointwise(node) or name_of(node) in _ISOTROPIC.split())):
        return False
    values = turned.intersection(node.all_input_nodes)
    together = values | {node} if _has_pixels(node) else values
    return all(
        carry(node, (value, axis), MIRROR) == {(each, axis): MIRROR for each in together}
        for value in values
        for axis in (2, 3)
    )
