"""Pad above rank 5 on merged axes, as StyleGAN's upsampling needs.

pad(x.view(n, c, h, 1, w, 1), [0, 1, 0, 0, 0, 1]).view(n, c, 2 * h, 2 * w)
    ->  pad(x.view(n * c, h, 1, w, 1), [0, 1, 0, 0, 0, 1]).view(n, c, 2 * h, 2 * w)

One rule pads between two reshapes, and the other joins those to the model's own.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import is_static, operand, operator_of, rank, shape
from core_dimorder.movement import MODES, Pad, Size, by_axis
from coreml_padfix._upstream import UNSAFE_VIEW
from coreml_padfix.decompositions import decompose
from coreml_padfix.limits import MAX_RANK
from coreml_padfix.rules.obstacles import why_unholdable
from coreml_padfix.rules.repair import repair

aten = torch.ops.aten

# Their second argument is the new shape.
_RESHAPES = (aten.view.default, aten.reshape.default, UNSAFE_VIEW)
_VIEWS = (
    *(*_RESHAPES, aten.unsqueeze.default, aten.unflatten.int, aten.flatten.using_ints),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.contiguous.default, aten.clone.default),
)
# coremltools can carry these through a higher rank as well.
_LAYOUT = {*_VIEWS, *MODES, aten.permute.default, aten.transpose.int, aten.view_copy.default}


def _runs(count: int, padded: Sequence[int]) -> list[list[int]]:
    """Each padded axis by itself, and the axes between them together."""
    runs = itertools.groupby(range(count), lambda axis: axis if axis in padded else None)
    return [list(axes) for _, axes in runs]


def on_merged_axes(x: Tensor, amounts: Sequence[Size], mode: str, value: float = 0) -> Tensor:
    """`F.pad` at any rank. Each step pads as many axes as rank 5 has room for."""
    widths = {x.dim() + axis: pair for axis, pair in by_axis(amounts).items() if any(pair)}
    sizes: list[Any] = list(x.shape)
    while widths:
        batch = list(widths)
        while len(runs := _runs(len(sizes), batch)) > MAX_RANK:
            batch.pop()
        x = x.reshape([math.prod(sizes[axis] for axis in run) for run in runs])
        step = {axis: widths.pop(axis) for axis in batch}
        x = decompose(x, [n for run in runs[::-1] for n in step.get(run[0], (0, 0))], mode, value)
        sizes = [size + sum(step.get(axis, ())) for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def _comes_from_a_low_rank(node: Node) -> bool:
    while rank(node) > MAX_RANK and operator_of(node) in _LAYOUT:
        node = operand(node)
    return rank(node) <= MAX_RANK


def _goes_to_a_low_rank(node: Node) -> bool:
    return rank(node) <= MAX_RANK or any(
        operator_of(user) in _LAYOUT and _goes_to_a_low_rank(user) for user in node.users
    )


@rule("merge-axes", *MODES)
def merge_axes(node: Node, context: Context) -> Rewrite | None:
    pad = Pad.of(node)
    assert pad is not None
    if rank(node) <= MAX_RANK or pad.is_symbolic or why_unholdable(pad, any_rank=True):
        return None
    # With the CPU on both sides, a delegate for the pad alone would only add copies.
    if not (_comes_from_a_low_rank(pad.x) or _goes_to_a_low_rank(node)):
        return None
    cause = f"Core ML holds tensors only up to rank {MAX_RANK}"
    return repair(node, f"{pad} rewritten on merged axes", cause, pad.through(on_merged_axes))


@rule("join-reshapes", *_VIEWS)
def join_reshapes(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    source = x
    while rank(source) > MAX_RANK and operator_of(source) in _VIEWS:
        source = operand(source)
    if source is x or max(rank(source), rank(node)) > MAX_RANK:
        return None
    if not is_static(node) and node.target not in _RESHAPES:
        return None
    sizes = shape(node) if is_static(node) else node.args[1]
    reason = f"joined with the reshape before it, so that no tensor is above rank {MAX_RANK}"
    return Rewrite(reason, {node: partial(aten.reshape.default, source, sizes)})
