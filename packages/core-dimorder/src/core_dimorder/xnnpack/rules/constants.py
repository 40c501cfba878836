"""Constants: folded, and kept from forcing XNNPACK out of NHWC.

XNNPACK never transposes a stored constant. It transposes the other operand instead, and back again
for the next convolution. A constant that comes out of a reshape is transposed like any value:

    conv(conv(x) * 0.1)  ->  conv(conv(x) * tensor([0.1]).view(1, 1, 1, 1))
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder.graph import (
    dtype,
    is_tensor,
    is_unit,
    name_of,
    operand,
    operator_of,
    rank,
    shape,
)
from core_dimorder.rewrites.constants import constant_folding
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    SHORT_RUN,
    arrives_in_nhwc,
    is_wanted_in_nhwc,
    obstacle,
)

aten = torch.ops.aten


def _is_reshaped_for_arithmetic(node: Node, context: Context) -> bool:
    return (
        name_of(node) in ("view", "reshape")
        and rank(node) == 4
        and context.stored(operand(node)) is not None
        and all(name_of(user) in ("add", "sub", "mul", "div") for user in node.users)
    )


def _with_reshaped(
    operator: Callable[..., Tensor], x: Any, flat: Tensor, sizes: list[int], is_first: bool
) -> Tensor:
    return operator(flat.view(sizes), x) if is_first else operator(x, flat.view(sizes))


@rule("broadcast-in-nhwc", aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
def broadcast(node: Node, context: Context) -> Rewrite | None:
    if len(node.args) != 2 or node.kwargs or not is_tensor(node) or rank(node) != 4:
        return None
    is_first = context.is_constant(node.args[0])
    x, other = node.args[::-1] if is_first else node.args
    value = context.stored(other) if isinstance(other, Node) else other
    if not isinstance(x, Node) or not isinstance(value, Tensor | int | float):
        return None
    if obstacle(node, dynamic=True, operands=[x]) or dtype(x) != dtype(node):
        return None
    is_an_image = not (is_unit(x, 2) and is_unit(x, 3))
    if not (is_an_image and arrives_in_nhwc(x) and is_wanted_in_nhwc(node)):
        return None
    constant = torch.as_tensor(value, dtype=dtype(node)).detach()
    if constant.numel() > 1 and not statically_known_true(shape(node)[1] >= SHORT_RUN):
        return None
    sizes = [*[1] * (4 - constant.dim()), *constant.shape]
    flat = constant.flatten().clone()
    return Rewrite(
        "its constant is given as a reshape, so that XNNPACK stays in NHWC",
        {node: partial(_with_reshaped, operator_of(node), x, flat, sizes, is_first)},
    )


FOLD = constant_folding(trainable=True, leaves=_is_reshaped_for_arithmetic)
FOLD_FROZEN = constant_folding(trainable=False, leaves=_is_reshaped_for_arithmetic)
