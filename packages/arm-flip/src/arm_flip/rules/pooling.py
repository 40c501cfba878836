"""Keep a max pooling on the NPU that has both a dilation and a stride, which Arm's backend refuses.

    pool(x, stride=2, dilation=2)  ->  pool(x[::2])
    pool(x, stride=2, dilation=3)  ->  maximum(x[0:], x[3:], x[6:])[::2]

A pooling of one pixel takes every nth, in one pass.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from arm_flip.rules.annotations import QUANTIZED
from arm_flip.target import MAX_STRIDE, Target
from core_dimorder import Context, Rewrite, require, rule
from core_dimorder.graph import DEQUANTIZE, QUANTIZE, QParams, is_static, qparams_of, shape

Window = tuple[int, int, int, int]  # On one axis: the taps, stride, padding and dilation.


def undilated(x: Any, sizes: Sequence[int], windows: list[Window], qparams: QParams | None) -> Any:
    """A max pooling of `x` to `sizes`. With `qparams`, each step is quantized."""

    def step(function: Callable[..., Any], *operands: Any) -> Any:
        y = function(*operands)
        return DEQUANTIZE(QUANTIZE(y, *qparams), *qparams) if qparams else y

    lowest = qparams.scale * (qparams.quant_min - qparams.zero_point) if qparams else -math.inf
    amounts, kernel = list[int](), list[int]()
    for length, size, (taps, stride, padding, gap) in zip(
        x.shape[-2:], sizes, windows, strict=True
    ):
        amounts[:0] = padding, max((size - 1) * stride + (taps - 1) * gap + 1 - padding - length, 0)
    x = step(partial(F.pad, pad=amounts, value=lowest), x) if any(amounts) else x
    common = [math.gcd(stride, gap) for _, stride, _, gap in windows]
    x = step(F.max_pool2d, x, 1, common) if max(common) > 1 else x
    for axis, (taps, _, _, gap), factor in zip((-2, -1), windows, common, strict=True):
        kernel.append(taps if gap == factor else 1)
        if gap > factor and taps > 1:
            starts = range(0, taps * gap // factor, gap // factor)
            parts = [step(x.narrow, axis, start, x.shape[axis] - starts[-1]) for start in starts]
            x = functools.reduce(partial(step, torch.maximum), parts)
    strides = [window[1] // factor for window, factor in zip(windows, common, strict=True)]
    return step(F.max_pool2d, x, kernel, strides)


@rule("dilated-pool", torch.ops.aten.max_pool2d.default)
def dilated_pool(
    node: Node,
    context: Context[Target],
    *,
    x: Node,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Rewrite | None:
    given = kernel_size, stride or kernel_size, padding, dilation
    windows: list[Any] = [tuple(each[axis] for each in given) for axis in (0, -1)]
    target, qparams = context.target, qparams_of(x)
    if not target or not is_static(x) or not any(s > 1 and d > 1 for _, s, _, d in windows):
        return None
    if not (qparams or target.tosa_spec.support_float()):
        return None
    longest = max(max(math.gcd(s, d), s // math.gcd(s, d)) for _, s, _, d in windows)
    require(longest <= MAX_STRIDE or not target.tosa_spec.is_U55_subset, "its stride is too long")
    call = partial(undilated, x, shape(node)[-2:], windows, qparams)
    reason = "rewritten without a dilation: Arm's backend takes none with a stride"
    return Rewrite(reason, {node: call}, custom=QUANTIZED if qparams else {})
