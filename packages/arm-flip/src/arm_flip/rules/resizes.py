"""Keep a resize of static sizes on the NPU, where Arm's backend has no RESIZE for it.

A resize is linear, and treats each axis by itself. Resizing an identity matrix gives its weights,
whatever its mode:

    resize(x)                    ->  rows @ x @ columns.T, as two 1x1 convolutions
    resize(x), down by 2 or 3    ->  one depthwise convolution with that stride
"""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from arm_flip.rules.annotations import QUANTIZED
from arm_flip.target import MAX_STRIDE, Target
from core_dimorder import Context, Rewrite, require, rule
from core_dimorder.graph import (
    DEQUANTIZE,
    DEQUANTIZE_PER_CHANNEL,
    QUANTIZE,
    QParams,
    arguments,
    is_static,
    operand,
    operator_of,
    qparams_of,
    shape,
    shared_qparams,
)

aten = torch.ops.aten

_NEAREST, _BILINEAR = aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec
_OTHERS = aten._upsample_nearest_exact2d, aten._upsample_bilinear2d_aa, aten.upsample_bicubic2d
_MIN_BLOCK = 16  # Fewer channels leave most of the NPU's multipliers idle.


def matrix_of(node: Node, axis: int) -> Tensor:
    """The weights, of shape (outputs, inputs), with which `node` resizes axis 2 or 3."""
    given, length = arguments(node), shape(operand(node))[axis]
    given["input"] = torch.eye(length).view(1, length, 1, length)
    if given["scale_factors"]:
        given["scale_factors"] = [1.0, given["scale_factors"][axis - 2]]
    else:
        given["output_size"] = [1, shape(node)[axis]]
    weights: Tensor = operator_of(node)(*given.values())[0, :, 0].T
    return weights


def repeated_block(matrix: Tensor, least: int) -> Tensor:
    """The smallest block of `least` columns or more that repeats along the diagonal of `matrix`."""
    rows, columns = matrix.shape
    for count in range(min(math.gcd(rows, columns), columns // least), 1, -1):
        if rows % count == columns % count == 0:
            block = matrix[: rows // count, : columns // count]
            if torch.allclose(torch.block_diag(*[block] * count), matrix, atol=1e-4):
                return block
    return matrix


def as_fractions(matrix: Tensor) -> Tensor:
    """int8 rows that, each divided by its sum, are nearest to those of `matrix`.

    [0.25, 0.75] -> [1, 3]. A flat image therefore stays flat, and most ratios are exact.
    """
    taps = matrix.abs().topk(int(matrix.count_nonzero(1).max())).indices
    wanted = matrix.gather(1, taps)
    tried = (wanted / wanted[:, :1].abs() * torch.arange(1, 128).view(-1, 1, 1)).round()
    errors = (tried / tried.sum(2, keepdim=True) - wanted).abs().sum(2).nan_to_num(math.inf)
    best = tried[errors.argmin(0), torch.arange(len(matrix))]
    return torch.zeros_like(matrix).scatter(1, taps, best).to(torch.int8)


def _convolve(
    q: Any, before: QParams, after: QParams, weights: list[Tensor], **options: Any
) -> Any:
    # Arm's backend needs one type on both sides of a convolution.
    wide = max(before, after, key=lambda qparams: qparams.dtype.itemsize)
    x = DEQUANTIZE(q, *before)
    x = x if before.dtype == wide.dtype else DEQUANTIZE(QUANTIZE(x, *wide), *wide)
    x = F.conv2d(x, DEQUANTIZE_PER_CHANNEL(*weights, 0, -127, 127, torch.int8), **options)
    x = x if after.dtype == wide.dtype else DEQUANTIZE(QUANTIZE(x, *wide), *wide)
    return QUANTIZE(x, *after)


def _stored(levels: Tensor, *kernel: int) -> list[Tensor]:
    """A convolution's int8 weight, its scales and its zero points."""
    sums = levels.sum(1)
    return [levels.view(len(levels), -1, *kernel), 1 / sums, torch.zeros_like(sums)]


def _by_products(q: Any, weights: list[list[Tensor]], qparams: list[QParams]) -> Tensor:
    """Each permute brings the next axis to where a convolution has its channels."""
    for step, stored in enumerate(weights):
        batch, channels, _, width = q.shape
        blocks = q.permute(0, 2, 3, 1).reshape(batch, -1, stored[0].shape[1], width * channels)
        q = _convolve(blocks.permute(0, 2, 3, 1), qparams[step], qparams[step + 1], stored)
        q = q.permute(0, 3, 1, 2).reshape(batch, -1, width, channels)
    result: Tensor = q.permute(0, 2, 3, 1)
    return result


def _suits_stock(node: Node, target: Target) -> bool:
    """Whether Arm's backend delegates `node` as a RESIZE that gives eager's result."""
    given, sizes = arguments(node), list(zip(shape(node), shape(operand(node)), strict=True))[2:]
    ratios = [Fraction(*pair) for pair in sizes]
    is_whole = not given["scale_factors"] or list(given["scale_factors"]) == list(
        map(float, ratios)
    )
    if target.tosa_spec.is_U55_subset:
        is_even = is_whole and ratios[0] == ratios[1] in (2, 4, 8)
        return node.target is _NEAREST and shape(node)[0] == 1 and is_even
    if given.get("align_corners"):
        is_whole, ratios = True, [Fraction(*(max(n - 1, 1) for n in pair)) for pair in sizes]
    fits = all(1 / 16 < ratio <= 256 and ratio.numerator <= 1024 for ratio in ratios)  # TOSA's.
    return node.target in (_NEAREST, _BILINEAR) and is_whole and fits


@rule("resize", _NEAREST, _BILINEAR, *(packet.vec for packet in _OTHERS))
def resize_by_convolutions(node: Node, context: Context[Target], *, x: Node) -> Rewrite | None:
    target, before, after = context.target, qparams_of(x), shared_qparams(node.users)
    if not (target and before and after and is_static(x) and is_static(node)):
        return None
    if before.dtype == torch.uint8 or 0 in shape(node) or _suits_stock(node, target):
        return None
    matrices = [matrix_of(node, axis) for axis in (2, 3)]
    rows, columns = (repeated_block(matrix, 1) for matrix in matrices)
    if len(rows) == len(columns) == 1 and max(rows.numel(), columns.numel()) <= MAX_STRIDE:
        channels, stride = shape(x)[1], (rows.numel(), columns.numel())
        blocks = [(rows.T * columns).reshape(1, -1).expand(channels, -1)]
        weights = _stored(as_fractions(blocks[0]), *stride)
        call = partial(
            _convolve, operand(x), before, after, weights, stride=stride, groups=channels
        )
    else:
        blocks = [repeated_block(matrix, _MIN_BLOCK) for matrix in matrices]
        between = _between(blocks, before, target)
        products = [_stored(as_fractions(block), 1, 1) for block in blocks]
        call = partial(_by_products, operand(x), products, [before, between, after])
    if before.dtype != torch.int8:
        require(all(map(_is_exact, blocks)), "8-bit weights are too coarse for 16-bit activations")
    first, *others = node.users
    reason = "rewritten as convolutions: Arm's backend has no RESIZE for it on this target"
    calls: Any = {first: call, **dict.fromkeys(others, first)}
    return Rewrite(reason, calls, origin=node, custom=QUANTIZED, changes_values=True)


def _between(blocks: list[Tensor], given: QParams, target: Target) -> QParams:
    """How to hold the products: in 16 bits, so that the result is rounded to 8 only once."""
    only_picks = any(bool((block.amax(1) == 1).all()) for block in blocks)
    if only_picks or given.dtype == torch.int16 or not target.can_move(torch.int16):
        return given
    levels = max(given.quant_max - given.zero_point, given.zero_point - given.quant_min)
    gain = math.prod(float(block.abs().sum(1).max()) for block in blocks)
    return QParams(given.scale * levels * gain / 32767, 0, -32767, 32767, torch.int16)


def _is_exact(block: Tensor) -> bool:
    levels = as_fractions(block)
    return torch.allclose(levels / levels.sum(1, keepdim=True), block, atol=1e-4)
