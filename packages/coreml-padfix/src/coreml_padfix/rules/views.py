"""Operators that only move data, and that Core ML lacks, as reshapes, slices and concats.

pixel_unshuffle(x, 2)     ->  a reshape, a permute and a reshape, before iOS 16
[a b c d e].unfold(3, 2)  ->  [a b | c d | e 0]  ->  [a b c d | c d e 0]  ->  [a b c | c d e]
diagonal(x)               ->  every (width + 1)th element of the flattened x
mask.expand(n, 768)       ->  mask.repeat(1, 768), if n is dynamic
"""

from functools import partial
from typing import Any

import coremltools as ct
import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Refusal, Rewrite, rule
from core_dimorder.graph import arguments, dtype, has_fractional_scale, is_static, rank, shape
from coreml_padfix.decompositions import decompose
from coreml_padfix.limits import MAX_RANK, is_empty
from coreml_padfix.rules.repair import kept_out, repair

aten = torch.ops.aten

_DIAGONALS = (aten.diagonal, aten.diagonal_copy, aten.linalg_diagonal, aten.diag)


def unshuffled(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    rows, columns = height // factor, width // factor
    blocks = x.reshape(-1, rows, factor, columns, factor).permute(0, 2, 4, 1, 3)
    return blocks.reshape(*batch, channels * factor**2, rows, columns)


def unfolded(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """`x.unfold`. The number of operators grows with the logarithm of `size / step`."""
    length, span = x.shape[axis], -(-size // step)
    count = (length - size) // step + span
    row = decompose(x.movedim(axis, -1), [0, count * step - length], "constant")
    windows = _joined(row.unflatten(-1, (count, step)), span)
    return windows[..., :size].movedim(-2, axis % x.dim())


def _joined(blocks: Tensor, span: int) -> Tensor:
    """Each run of `span` rows of `blocks`, as one row."""
    if span == 1:
        return blocks
    half, shift = _joined(blocks, (span + 1) // 2), span // 2
    return torch.cat([half[..., :-shift, : shift * blocks.shape[-1]], half[..., shift:, :]], -1)


def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    """The offset is one of rows: along the last axis, some Neural Engines overflow at 4,094."""
    axes = (second, first) if offset > 0 else (first, second)
    matrix = x.movedim(axes, (-2, -1))[..., abs(offset) :, :]
    rows, columns = matrix.shape[-2:]
    return matrix.flatten(-2)[..., : (min(rows, columns) - 1) * (columns + 1) + 1 : columns + 1]


@rule("spell-out-unshuffle", aten.pixel_unshuffle.default)
def spell_out_unshuffle(node: Node, context: Context[Any], *, x: Any) -> Rewrite | None:
    is_native = (context.target or ct.target.iOS15) >= ct.target.iOS16
    if (is_native and rank(x) == 4 and dtype(x).is_floating_point) or rank(x) > MAX_RANK:
        return None
    form = partial(unshuffled, *arguments(node).values())
    cause = "Core ML has it only from iOS 16, for batches of floats"
    return repair(node, "rewritten with reshapes", cause, form)


@rule("batch-shuffle", aten.pixel_shuffle.default)
def batch_shuffle(node: Node, context: Context, *, x: Any, upscale_factor: int) -> Rewrite | None:
    def batched(y: Tensor) -> Tensor:
        result = torch.pixel_shuffle(y.reshape(-1, *y.shape[-3:]), upscale_factor)
        return result.reshape(*y.shape[:-3], *result.shape[1:])

    how, cause = "rewritten with one batch axis", "coremltools takes neither none nor two"
    return repair(node, how, cause, partial(batched, x)) if rank(x) in (3, MAX_RANK) else None


@rule("spell-out-view", aten.unfold, aten.unfold_copy, *_DIAGONALS)
def spell_out_view(node: Node, context: Context, *, x: Any, dimension: Any) -> Rewrite | None:
    _, *numbers = arguments(node).values()
    form, axes = (diagonal, numbers[1:] or [0, 1]) if dimension is None else (unfolded, [dimension])
    if not len(axes) <= rank(x) <= MAX_RANK or rank(node) > MAX_RANK or is_empty(node.meta["val"]):
        return None
    if not all(isinstance(n, int) for n in (*numbers, *(shape(x)[axis] for axis in axes))):
        return None
    reason = "rewritten with reshapes and slices: coremltools cannot convert it"
    return Rewrite(reason, {node: partial(form, x, *numbers)})


@rule("fix-repetitions", aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def fix_repetitions(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    """With any dynamic size coremltools counts the copies at run time, reported to crash a GPU."""
    if is_static(node):
        return None
    sizes = (1,) * (rank(node) - rank(x)) + shape(x)
    repeats = [
        new if isinstance(old, int) and old == 1 else 1
        for old, new in zip(sizes, shape(node), strict=True)
    ]
    if not all(isinstance(count, int) for count in repeats):
        return None
    is_idle = repeats == [1] * rank(x)
    reason = "rewritten with fixed repetitions: Core ML can crash on those that it gets at run time"
    return Rewrite(reason, {node: x if is_idle else partial(aten.repeat.default, x, repeats)})


@rule("fractional-scale", aten.upsample_bilinear2d.vec)
def refuse_fractional_scale(node: Node, context: Context) -> Refusal | None:
    cause = "coremltools takes no scale_factor that gives no whole size"
    return Refusal(kept_out(node, cause)) if has_fractional_scale(node) else None
