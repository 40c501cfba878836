"""How an order on one axis carries over to the other axes of an operator.

A value that is kept in `order` holds `value.index_select(axis, order)`. Most symmetries hand the
order on as it is. Three kinds of operator change it, or accept only some orders:

    flatten of (2, 3), with (1, 0) on the first axis    ->  (3, 4, 5, 0, 1, 2) on the result
    convolution with groups                             ->  channels must stay with their group
    group norm                                          ->  the same
"""

import math
from collections.abc import Sequence
from typing import Final

import torch
from torch.fx import Node

from core_dimorder.graph import arguments, is_convolution, operand, rank, shape
from core_dimorder.reorder.operator_axes import Axis, is_reshape, symmetries

Order = tuple[int, ...] | None
#: A reversal as a mirror image. Unlike the same order spelled out, it suits an axis of any size,
#: passes through windows and pads, and reverses all the axes that a reshape merges.
MIRROR: Final = None


def carry(node: Node, axis: Axis, order: Order) -> dict[Axis, Order] | None:
    """The orders that keep `node` right when `axis` takes `order`, or None if there are none."""
    mirrored = [each for each in symmetries(node) if axis in each]
    together = set().union(*mirrored)
    if order is MIRROR:
        return dict.fromkeys(together, MIRROR) or None
    general = symmetries(node, any_order=True)
    if mirrored and all(each in general for each in mirrored):
        return dict.fromkeys(together, order)
    if len(mirrored) != 1:
        return None
    if is_reshape(node):
        return _merged(together, axis, order)
    if is_convolution(node):
        return _through_groups(node, axis, order)
    if node.target is torch.ops.aten.group_norm.default:
        keeps_groups = _group_order(order, arguments(node)["num_groups"]) is not None
        return dict.fromkeys(together, order) if keeps_groups else None
    return None


def _merged(together: set[Axis], axis: Axis, order: tuple[int, ...]) -> dict[Axis, Order] | None:
    parts = sorted(position for value, position in together if value is axis[0])
    merged = [each for each in together if each[0] is not axis[0]]
    if len(merged) != 1:
        return None
    sizes = [shape(axis[0])[position] for position in parts]
    labels = torch.arange(math.prod(sizes)).view(sizes)
    moved = labels.index_select(parts.index(axis[1]), torch.tensor(order))
    return {axis: order, merged[0]: tuple(moved.flatten().tolist())}


def _group_order(order: Sequence[int], groups: int) -> tuple[int, ...] | None:
    """The order of the groups, if `order` keeps each group's channels together."""
    size = len(order) // groups
    owners = [channel // size for channel in order]
    leaders = tuple(owners[::size])
    return leaders if owners == [leader for leader in leaders for _ in range(size)] else None


def _whole_groups(leaders: Sequence[int], channels: int) -> tuple[int, ...]:
    size = channels // len(leaders)
    return tuple(leader * size + offset for leader in leaders for offset in range(size))


def _through_groups(node: Node, axis: Axis, order: tuple[int, ...]) -> dict[Axis, Order] | None:
    """Groups move on both sides at once. Within its group, a channel ends in the weight."""
    given = arguments(node)
    x, weight, bias, groups = operand(node), given["weight"], given["bias"], given["groups"]
    channels = rank(node) + 1 - rank(weight)
    transposed = given.get("transposed", "output_padding" in given)
    if transposed or axis not in ((x, channels), (node, channels)):
        return None
    if (leaders := _group_order(order, groups)) is None:
        return None
    size = shape(weight)[1]
    if axis[0] is node:
        inputs, outputs = _whole_groups(leaders, size * groups), order
    else:
        inputs, outputs = order, _whole_groups(leaders, shape(node)[channels])
    within = tuple(channel % size for channel in inputs)
    if within != within[:size] * groups:  # All groups share the weight's input axis.
        return None
    orders = {(x, channels): inputs, (weight, 1): within[:size]}
    orders |= {(node, channels): outputs, (weight, 0): outputs, (bias, 0): outputs}
    return {
        each: its_order
        for each, its_order in orders.items()
        if each[0] is not None and its_order != tuple(sorted(its_order))
    }
