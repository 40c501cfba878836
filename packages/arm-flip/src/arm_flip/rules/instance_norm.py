"""Instance norm on the NPU, in 16-bit arithmetic that needs no calibration.

Arm's quantizer leaves an instance norm in floating point, between a dequantize and a quantize, so
it runs on the CPU. Its statistics differ from image to image, and calibrated 8-bit ranges would
lose or clip them. But its input has only 256 levels, which bounds every value on the way. So the
partitioner rewrites it with scales that hold for any input:

    quantize(instance_norm(dequantize(q)))  ->  quantize((q - mean) * factor + bias)
"""

import math
from functools import partial
from typing import Any, cast

import torch
from executorch.backends.arm.tosa import TosaSpecification
from torch import Tensor
from torch.fx import Node

from arm_flip.rules.annotations import QUANTIZED
from arm_flip.target import MAX_LENGTH, Target
from core_dimorder import Context, Refusal, Rewrite, rule
from core_dimorder.graph import DEQUANTIZE, QUANTIZE, arguments, dtype, is_static, operand, shape
from core_dimorder.rewrites import INSTANCE_NORM

_LIMIT = 32767
_RANGE = (0, -_LIMIT, _LIMIT, torch.int16)
# A 16-bit table has 256 straight pieces above zero, and rsqrt is too steep in the first few. So
# the lowest part of the range has a table of its own.
_LOW_PART, _PIECES = 1 / 64, 256


def in_levels(
    q: Tensor, weight: Tensor, bias: Tensor, eps: float, bounds: tuple[float, float, float]
) -> Tensor:
    """Instance norm of the int8 image `q`, taken as plain integers. `eps` is in their units.

    `weight` and `bias` are int16. `bounds` are their largest magnitudes, and the result's.
    """
    largest_weight, largest_bias, largest_result = bounds
    height, width = q.shape[2:]
    x = DEQUANTIZE(q, 1.0, 0, -128, 127, torch.int8)
    mean = _scaled(x.sum((2, 3), keepdim=True), 128 * height * width, 128)
    centred = _rounded(_rounded(x, 256) - mean, 256)
    rows = _scaled(_rounded(centred * centred, 256**2).sum(3, keepdim=True), 256**2 * width, 256**2)
    variance = _scaled(rows.sum(2, keepdim=True), 128**2 * height, 128**2)
    top = 128**2 + eps
    full_scale = torch.full((1, 1, 1, 1), _LIMIT, dtype=torch.int16)
    variance = _rounded(variance + _widened(full_scale, eps), top)
    knee = top * _LOW_PART
    floor = knee / _PIECES
    # rsqrt(v) is rsqrt(max(v, knee)) * rsqrt(min(v, knee)) * sqrt(knee). Saturation takes the min.
    high = _scaled(_rounded(variance.clamp(min=knee), top).rsqrt(), knee**-0.5, 1)
    low = _rounded(_rounded(_rounded(variance, knee).clamp(min=floor), knee).rsqrt(), floor**-0.5)
    factor = _rounded(high * low, floor**-0.5)
    factor = _rounded(factor * _widened(weight, largest_weight), largest_weight * floor**-0.5)
    product = _rounded(centred * factor, largest_result + largest_bias)
    return _rounded(product + _widened(bias, largest_bias), largest_result)


def _widened(levels: Tensor, bound: float) -> Tensor:
    x: Tensor = DEQUANTIZE(levels, bound / _LIMIT, *_RANGE)
    return x


def _scaled(x: Tensor, bound: float, new_bound: float) -> Tensor:
    """`x * new_bound / bound` in 16 bits, if `abs(x) <= bound`. The product costs nothing."""
    return _widened(QUANTIZE(x, bound / _LIMIT, *_RANGE), new_bound)


def _rounded(x: Tensor, bound: float) -> Tensor:
    return _scaled(x, bound, bound)


def narrowed(parameter: Tensor) -> tuple[Tensor, float]:
    parameter = parameter.detach()
    bound = float(parameter.abs().max()) or 1.0
    return (parameter * (_LIMIT / bound)).round().to(torch.int16).reshape(1, -1, 1, 1), bound


@rule("instance-norm", torch.ops.aten.instance_norm.default)
def norm_in_16_bits(node: Node, context: Context[Target]) -> Rewrite | Refusal | None:
    spec = context.target.tosa_spec if context.target else None
    given = arguments(node)
    source, users = given["input"], list(node.users)
    if not spec or not given["use_input_stats"] or context.is_constant(node):
        return None
    is_quantized = source.target is DEQUANTIZE and all(user.target is QUANTIZE for user in users)
    if not (is_quantized and users and spec.support_integer()):
        return INSTANCE_NORM.check(node, context) if spec.support_float() else None
    if obstacle := _obstacle(node, context, spec):
        return Refusal(f"stays on the CPU: {obstacle}")
    channels = shape(node)[1]
    weight, bias = (
        cast(Tensor, context.constant(given[name]))
        if given[name]
        else torch.full((channels,), default)
        for name, default in (("weight", 1.0), ("bias", 0.0))
    )
    (weight, largest_weight), (bias, largest_bias) = narrowed(weight), narrowed(bias)
    qparams: Any = users[0].args[1:]
    scale, zero_point, lowest, highest, _ = qparams
    bounds = largest_weight, largest_bias, scale * max(highest - zero_point, zero_point - lowest)
    eps = max(given["eps"] / source.args[1] ** 2, 1e-6)

    def replacement(q: Any, weight: Tensor, bias: Tensor) -> Tensor:
        image = q if q.dim() == 4 else q.reshape(_as_image(q.shape))
        result: Tensor = QUANTIZE(in_levels(image, weight, bias, eps, bounds), *qparams)
        return result if q.dim() == 4 else result.reshape(q.shape)

    replacements = {user: partial(replacement, operand(source), weight, bias) for user in users}
    reason = "taken off the CPU, as 16-bit sums and products"
    return Rewrite(reason, replacements, origin=node, custom=QUANTIZED, changes_values=True)


def _as_image(sizes: Any) -> tuple[int, int, int, int]:
    return sizes[0], sizes[1], math.prod(sizes[2:-1]), sizes[-1]


def _obstacle(node: Node, context: Context, spec: TosaSpecification) -> str | None:
    given, users = arguments(node), list(node.users)
    if given["running_mean"] is not None or given["running_var"] is not None:
        return "it updates its running statistics"
    if not is_static(node) or not all(map(context.is_constant, node.all_input_nodes[1:])):
        return "its size, weight or bias is not constant"
    if {dtype(operand(given["input"])), *map(dtype, users)} != {torch.int8}:
        return "16-bit arithmetic is precise enough only for int8"
    if any(user.args[1:] != users[0].args[1:] for user in users):
        return "its result is quantized in more than one way"
    if not spec.support_extension("int16"):
        return f"{spec} lacks the int16 extension"
    batch, channels, height, width = _as_image(shape(node))
    if max(batch * channels * height if spec.is_U55_subset else height, width) > MAX_LENGTH:
        return f"it would sum more than {MAX_LENGTH:,} rows, or rows longer than that"
    return None
