"""Keep an argmax and a mask on the NPU.

    argmax(dequantize(q))  ->  int64(int32(argmax(q))), since TOSA's ARGMAX gives int32
    x * (a > b)            ->  x * clamp(a - b, 0, 1), on the integers of a and b

The second needs no bool, which Ethos-U55 lacks and which no Ethos-U multiplies.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from arm_flip._upstream import HAS_ARGMAX
from arm_flip.rules.annotations import QUANTIZED
from arm_flip.target import Target
from core_dimorder import Context, Rewrite, require, rule
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    QParams,
    dtype,
    is_static,
    is_tensor,
    name_of,
    operand,
    qparams_of,
    rank,
    shape,
    shared_qparams,
)

aten = torch.ops.aten

_UNIT = QParams(1.0, 0, -128, 127, torch.int8)
_COMPARISONS = {"gt", "lt", "ge", "le", "eq", "ne"}
# For U55, Vela breaks an argmax with more labels into so many commands that their size counts.
_MAX_LABELS, _BYTES_PER_LABEL = 2**16, 6


def classes_of(argmax: Node) -> int:
    """How many values `argmax` chooses among."""
    return math.prod(shape(operand(argmax))) // max(math.prod(shape(argmax)), 1)


@rule("argmax", aten.argmax.default)
def argmax_of_integers(
    node: Node, context: Context[Target], *, x: Node, dim: int | None
) -> Rewrite | None:
    if not HAS_ARGMAX or x.target is not DEQUANTIZE or not is_static(x) or not rank(x):
        return None
    readers = [user for user in node.users if is_tensor(user) or user.op == "output"]
    if not readers or not context.target or dtype(operand(x)) not in (torch.int8, torch.int16):
        return None
    sizes, is_u55 = shape(node), context.target.tosa_spec.is_U55_subset
    fits = dtype(operand(x)) == torch.int8 and classes_of(node) <= 127
    require(fits or not is_u55, "Ethos-U55 and U65 find the largest of at most 127 int8 values")
    labels = math.prod(sizes)
    commands = labels * _BYTES_PER_LABEL if is_u55 and labels > _MAX_LABELS else 0

    def indices(q: Any, kind: torch.dtype) -> Any:
        q, axis = (q.flatten(), 0) if dim is None else (q, dim)
        if is_u55:  # It searches only the last axis, and takes no batch.
            q = q.movedim(axis, -1)
            q = q.flatten(0, -3) if q.shape[:-3].numel() > 1 or q.dim() > 4 else q
            axis = q.dim() - 1
        found = q.argmax(axis).to(torch.int32)
        found = found if found.shape == sizes else found.reshape(sizes)
        return found if kind == torch.int32 else found.to(kind)

    is_cast = all(name_of(user) in ("to", "_to_dim_order_copy") for user in readers)
    replaced = readers if is_cast else [node]
    calls = {each: partial(indices, operand(x), dtype(each)) for each in replaced}
    reason = "runs on the NPU, on the quantized values"
    return Rewrite(reason, calls, origin=node, extra_bytes=commands)


def mask(a: Tensor, b: Tensor, comparison: str) -> Tensor:
    """1.0 where the `comparison` of the int8 tensors `a` and `b` holds, and 0.0 elsewhere."""

    def rounded(x: Tensor, plus: int = 0) -> Any:
        return DEQUANTIZE(QUANTIZE(x, *_UNIT), *_UNIT._replace(zero_point=-plus))

    a, b = (b, a) if comparison in ("lt", "ge") else (a, b)
    difference = rounded(DEQUANTIZE(a, *_UNIT) - DEQUANTIZE(b, *_UNIT))
    if comparison in ("eq", "ne"):
        difference = rounded(difference.abs())
    exceeds = rounded(difference.clamp(0, 1))
    result: Tensor = rounded(-exceeds, plus=1) if comparison in ("eq", "ge", "le") else exceeds
    return result


@rule("mask", aten.mul.Tensor, aten.to.dtype, aten.type_as)
def mask_as_numbers(node: Node, context: Context[Target]) -> Rewrite | None:
    operands = node.all_input_nodes if node.target is aten.mul.Tensor else [operand(node)]
    test = next((each for each in operands if name_of(each) in _COMPARISONS), None)
    if not test or not (after := shared_qparams(node.users)) or not is_static(node):
        return None
    compared, factors = test.all_input_nodes, [each for each in operands if each is not test]
    if len(compared) != 2 or len(factors) != (node.target is aten.mul.Tensor):
        return None
    if any(each.target is not DEQUANTIZE for each in (*compared, *factors)):
        return None
    if (
        qparams_of(compared[0]) != qparams_of(compared[1])
        or dtype(operand(compared[0])) != torch.int8
    ):
        return None

    def masked(a: Any, b: Any, *factor: Any) -> Any:
        ones = mask(a, b, name_of(test))
        return QUANTIZE(factor[0] * ones if factor else ones, *after)

    calls = dict.fromkeys(node.users, partial(masked, *map(operand, compared), *factors))
    return Rewrite(
        "computed in int8, so that it needs no bool", calls, origin=test, custom=QUANTIZED
    )
