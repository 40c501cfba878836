"""Reflect, replicate and circular pads, which XNNPACK lacks.

on axes of a static size   ->  slices and concats, all in the delegate
on axes of a dynamic size  ->  the same, with the slices on the CPU, which copies only the borders
"""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import rank
from core_dimorder.movement import cut, pads, slices
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import MAX_CONCAT, can_slice, require_support
from core_dimorder.xnnpack.rules.moves import moved

# Each row of a reflected or replicated border is an operand, which takes time to lower and to run.
_MAX_ROWS = 8


def by_borders(x: Tensor, widths: list[tuple[int, int, int]], mode: str) -> Tensor:
    """Pad each (axis, before, after). The CPU cuts all the strips first, in one turn.

    XNNPACK cannot cut the far border: a `.pte` has no way to count an offset from the end.
    """
    if not widths:
        return x
    (axis, before, after), *others = widths

    def side(width: int, *, leading: bool) -> list[Tensor]:
        if mode == "reflect" and width:
            strip = cut(x, axis, 1, 1 + width) if leading else cut(x, axis, -1 - width, -1)
            return [slices.flip(by_borders(strip, others, mode), axis, _MAX_ROWS)]
        pieces = pads.border(x, axis, width, mode, leading=leading)
        padded = {piece: by_borders(piece, others, mode) for piece in dict.fromkeys(pieces)}
        return [padded[piece] for piece in pieces]

    head, tail = side(before, leading=True), side(after, leading=False)
    return torch.cat([*head, by_borders(x, others, mode), *tail], axis)


@rule("pad", *pads.MODES)
def pad(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    pad = pads.Pad.of(node)
    if pad is None or pad.mode == "constant" or not pad.padded_axes:
        return None
    require(not pad.is_symbolic, "its amounts are known only at run time")
    require_support(node, dynamic=True)
    amounts = cast("list[int]", pad.amounts)
    is_narrow = pad.mode == "circular" or max(amounts) <= _MAX_ROWS
    require(is_narrow, f"a border of over {_MAX_ROWS} rows would take too many operators")
    if all(can_slice(x, axis) for axis in pad.padded_axes):
        # A replicated border joined by itself is a concat of one value, which XNNPACK refuses.
        most = None if pad.mode == "replicate" else MAX_CONCAT
        tools = pads.Toolbox(max_concat=most)
        move = partial(pads.by_slices, amounts=amounts, mode=pad.mode, tools=tools)
        return moved(node, {node: move}, f"{pad} rewritten as slices and concats")
    require(min(amounts) >= 0, "it also crops an axis of a dynamic size")
    widths: Any = [(axis, *pad.widths[axis - rank(node)]) for axis in pad.padded_axes]
    reason = f"{pad} rewritten as concats of its borders, which the CPU cuts"
    return Rewrite(reason, {node: partial(by_borders, x, widths, pad.mode)})
