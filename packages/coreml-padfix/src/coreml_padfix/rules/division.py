"""Divisions that coremltools gets wrong.

x // 1  ->  floor(x / 1) - (x - x)
x % 1   ->  x - floor(x / 1) * 1
1 / x   ->  a division, in place of `reciprocal`

coremltools' `noop_elimination` takes `floor_div(x, 1)` for `x`, so the remainder comes out as 0.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import arguments, dtype, is_tensor, name_of
from coreml_padfix.rules.repair import repair

aten = torch.ops.aten

_WITH_MODE = (
    *(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.divide.Tensor_mode, aten.divide.Scalar_mode),
)
# A rule cannot replace these, so a program that has one is made functional first.
IN_PLACE = (
    *(aten.remainder_.Scalar, aten.remainder_.Tensor, aten.div_.Tensor_mode, aten.div_.Scalar_mode),
    *(aten.floor_divide_.Scalar, aten.floor_divide_.Tensor, aten.reciprocal_.default),
)


def _quotient(x: Tensor, one: Any) -> Any:
    # PyTorch's floor division of an infinity is NaN. For any other value this subtracts zero.
    return torch.floor(x / one) - (x - x)


def _remainder(x: Tensor, one: Any) -> Any:
    return x - torch.floor(x / one) * one


def _is_one(divisor: object, context: Context) -> bool:
    if isinstance(divisor, Node):
        # coremltools knows these results, although they take their shape from a tensor or a size.
        if name_of(divisor) in ("full", "full_like", "new_full"):
            return _is_one(arguments(divisor)["fill_value"], context)
        if name_of(divisor) in ("ones", "ones_like", "new_ones"):
            return True
        divisor = context.constant(divisor)
    # The pass runs again after the constants are rounded to fp16.
    return divisor is not None and bool((torch.as_tensor(divisor).half() == 1).all())


@rule("keep-floor", aten.remainder, aten.floor_divide, *_WITH_MODE)
def keep_floor(node: Node, context: Context) -> Rewrite | None:
    x, divisor, *mode = arguments(node).values()
    rounds_a_float = is_tensor(x) and dtype(x).is_floating_point and mode in ([], ["floor"])
    if not (rounds_a_float and _is_one(divisor, context)):
        return None
    form = _remainder if name_of(node) == "remainder" else _quotient
    cause = "coremltools deletes a floor division by one, and with it the rounding"
    return repair(node, "rewritten with floor", cause, partial(form, x, divisor))


@rule("exact-reciprocal", aten.reciprocal.default)
def exact_reciprocal(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    form = partial(lambda divisor: torch.div(divisor.new_ones(()), divisor), x)
    cause = "coremltools adds 0.0001 to the divisor of a reciprocal"
    return None if dtype(x).is_complex else repair(node, "rewritten as a division", cause, form)
