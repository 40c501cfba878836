"""Turn each way to write a reversal into `flip`, and a roll into slices.

    fliplr(x), flipud(x)   ->  flip(x, [1]), flip(x, [0])
    rot90(x, k, (a, b))    ->  a flip, and a transpose if k is odd
    x[:, [2, 1, 0]]        ->  flip(x, [1]), of a slice if the index leaves elements out
    roll(x, shifts, dims)  ->  two slices and a concat for each axis, flattened without dims
    channel_shuffle(x, g)  ->  a transpose between two reshapes
    flip(x, dims)          ->  the same without its axes of size 1, or x if none is left

torchvision's `hflip` and `vflip` export as `flip`.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from arm_flip.target import Target, element_type
from core_dimorder import Context, Rewrite, require, rule
from core_dimorder.graph import (
    Move,
    arguments,
    dtype,
    flipped_axes,
    is_static,
    is_unit,
    moved_by,
    operand,
    shape,
)
from core_dimorder.movement import roll

aten = torch.ops.aten


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.flip(list(axes)) if axes else x


def rotate(x: Tensor, turns: int, first: int, second: int) -> Tensor:
    """Turn `x` by quarters, from the `first` axis towards the `second`."""
    flipped = flip(x, [[], [second], [first, second], [first]][turns % 4])
    return flipped.transpose(first, second) if turns % 2 else flipped


def reverse_range(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """[a b c d], 0, 3 -> [c b a]."""
    whole = stop - start == x.shape[axis]
    return flip(x if whole else aten.slice(x, axis, start, stop), [axis])


def shuffle(x: Tensor, groups: int) -> Tensor:
    """[a b c | d e f], 2 -> [a d b e c f], along the channels."""
    batch, channels = x.shape[:2]
    return x.reshape(batch, groups, channels // groups, -1).transpose(1, 2).reshape(x.shape)


def _rewrite(node: Node, move: Move, reason: str) -> Rewrite:
    return Rewrite(reason, moved_by(node, operand(node), move), origin=node)


@rule("flip-alias", aten.fliplr.default, aten.flipud.default, aten.rot90.default)
def flip_alias(node: Node, context: Context[Target], *, k: int, dims: list[int]) -> Rewrite:
    if node.target is aten.rot90.default:
        move = partial(rotate, turns=k, first=dims[0], second=dims[1])
    else:
        move = partial(flip, axes=[1 if node.target is aten.fliplr.default else 0])
    return _rewrite(node, move, "rewritten as a flip: Arm's quantizer knows no other spelling")


@rule("reversed-index", aten.index.Tensor, aten.index_select.default)
def reversed_index(node: Node, context: Context[Target]) -> Rewrite | None:
    given = arguments(node)
    if node.target is aten.index_select.default:
        indices = [(given["dim"], given["index"])]
    else:
        indices = [pair for pair in enumerate(given["indices"]) if pair[1] is not None]
    if len(indices) != 1 or not shape(node):
        return None
    axis, index = indices[0][0], context.constant(indices[0][1])
    size = shape(operand(node))[axis]
    if index is None or index.dtype not in (torch.int32, torch.int64) or not isinstance(size, int):
        return None
    if index.dim() != 1 or len(index) < 2 or index.min() < -size or index.max() >= size:
        return None
    positions = (index % size).tolist()
    start, stop = positions[-1], positions[0] + 1
    if positions != list(reversed(range(start, stop))):
        return None
    if context.target and context.target.why_no_flip(element_type(node)):
        return None  # The flip would run on the CPU, and stock may well delegate the index.
    move = partial(reverse_range, axis=axis, start=start, stop=stop)
    return _rewrite(node, move, f"rewritten as a flip: its constant index reverses axis {axis}")


@rule("roll", aten.roll.default)
def roll_as_slices(
    node: Node, context: Context[Target], *, shifts: list[int], dims: list[int]
) -> Rewrite | None:
    if not is_static(node) or 0 in shape(node) or len(node.all_input_nodes) > 1:
        return None
    obstacle = context.target and context.target.why_not_exact(dtype(node))
    require(not obstacle, str(obstacle))
    move = partial(roll, shifts=shifts, axes=dims)
    return _rewrite(node, move, "rewritten as slices and a concat, which every Arm target runs")


@rule("channel-shuffle", aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(node: Node, context: Context[Target], *, groups: int) -> Rewrite | None:
    if not is_static(node) or 0 in shape(node):
        return None
    move = partial(shuffle, groups=groups)
    return _rewrite(node, move, "rewritten as a transpose: Arm's quantizer knows no other spelling")


@rule("idle-flip", aten.flip.default)
def idle_flip(node: Node, context: Context[Target]) -> Rewrite | None:
    empty = is_static(node) and 0 in shape(node)
    axes = [] if empty else [axis for axis in flipped_axes(node) if not is_unit(node, axis)]
    if axes and axes == flipped_axes(node):
        return None
    reason = "its axes of size 1 are dropped" if axes else "removed: it moves no element"
    return _rewrite(node, partial(flip, axes=axes), reason)


SPELLINGS = (flip_alias, reversed_index, roll_as_slices, channel_shuffle, idle_flip)
