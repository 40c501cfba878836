"""Whether a value may be taken for finite, by the rules whose result differs on an inf or a NaN.

relu(conv(x)) + conv(y)  ->  yes: a layer that overflows is a broken model, and not a mask
conv(x) + mask_of_inf    ->  no
x, 1 / conv(x)           ->  no: an input may have holes, and a quotient poles
"""

from typing import Any

import torch
from torch.fx import Node

from core_dimorder.graph import (
    arguments,
    is_cast,
    is_convolution,
    is_dequantize,
    name_of,
    only_moves,
    operand,
    reachable,
    tensor_of,
)
from core_dimorder.rules.context import Context

#: For `Rewrite.custom`. A norm that is taken apart still counts as one.
FROM_A_NORM = {"from_a_norm": True}

_LAYERS = "linear addmm batch_norm instance_norm group_norm layer_norm rms_norm"
# Each result of these is within a small multiple of their largest operand.
_BOUNDED = """dropout mT permute_copy pad constant_pad_nd embedding where masked_fill
    upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d
    max_pool2d avg_pool2d adaptive_avg_pool2d mean amax amin maximum minimum add sub rsub neg abs
    relu relu6 leaky_relu prelu elu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh clamp
    clamp_min clamp_max softmax _softmax sin cos round floor ceil scaled_dot_product_attention"""
# These overflow float16 on values of an ordinary size.
_GROWING = "mul div sum matmul mm bmm linear conv2d"
LAYERS, BOUNDED, GROWING = (set(names.split()) for names in (_LAYERS, _BOUNDED, _GROWING))


def is_finite(node: Node, context: Context[Any]) -> bool:
    """Whether `node` comes from layers, norms, integers and constants, and stays finite since."""

    def onward(step: Node) -> list[Node]:
        return [] if _is_source(step) or context.is_constant(step) else step.all_input_nodes

    return all(_holds(step, context) for step in reachable([node], onward))


def _is_source(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex()):
        return True
    is_layer = is_convolution(node) or name_of(node) in LAYERS or is_dequantize(node)
    is_norm = FROM_A_NORM.items() <= node.meta.get("custom", {}).items()
    return is_layer or is_norm or isinstance(value, int | torch.SymInt)


def _holds(node: Node, context: Context[Any]) -> bool:
    """Whether `node` is finite if its operands are."""
    # With one reader, any write goes through that reader, which is checked in its turn.
    if len(node.users) > 1 and context.is_written(node, after=node):
        return False
    if _is_source(node):
        return True
    if (value := tensor_of(node)) is None:
        return only_moves(node)
    if context.is_constant(node):
        return _is_moderate(context.constant(node), value.dtype)
    name, given = name_of(node), arguments(node)
    numbers = [each for each in given.values() if isinstance(each, int | float)]
    if not _is_moderate(torch.tensor(numbers, dtype=torch.float64), value.dtype):
        return False
    if is_cast(node):
        return _largest(operand(node).meta["val"].dtype) <= _largest(value.dtype)
    if name == "div":
        divisor = given["other"]
        divisor = context.constant(divisor) if isinstance(divisor, Node) else torch.tensor(divisor)
        if divisor is None or not _is_moderate(1 / divisor, value.dtype):
            return False
    may_grow = name in GROWING and value.dtype != torch.float16
    return may_grow or name in BOUNDED or only_moves(node)


def _is_moderate(value: torch.Tensor | None, kind: torch.dtype) -> bool:
    """A mask such as `finfo.min` is finite, and stops being so at the next sum or product."""
    return value is not None and bool((value.abs() <= _largest(kind) ** 0.5).all())


def _largest(kind: torch.dtype) -> float:
    if kind == torch.bool:
        return 1
    return (torch.finfo if kind.is_floating_point or kind.is_complex else torch.iinfo)(kind).max
