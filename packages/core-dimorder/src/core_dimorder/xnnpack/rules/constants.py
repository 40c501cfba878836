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

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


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


def _with_a_constant(node: Node, context: Context) -> tuple[Node, Any, bool] | None:
    """The operand of arithmetic that XNNPACK takes, its constant, and whether that comes first."""
    if len(node.args) != 2 or node.kwargs or not is_tensor(node):
        return None
    is_first = context.is_constant(node.args[0])
    x, other = node.args[::-1] if is_first else node.args
    value = context.stored(other) if isinstance(other, Node) else other
    if not (isinstance(x, Node) and is_tensor(x) and isinstance(value, Tensor | int | float)):
        return None
    is_taken = dtype(x) == dtype(node) and not obstacle(node, dynamic=True, operands=[x])
    return (x, value, is_first) if is_taken else None


@rule("broadcast-in-nhwc", *_ARITHMETIC)
def broadcast(node: Node, context: Context) -> Rewrite | None:
    if not (operands := _with_a_constant(node, context)) or rank(operands[0]) != 4:
        return None
    x, value, is_first = operands
    is_an_image = not (is_unit(x, 2) and is_unit(x, 3))
    if not (is_an_image and arrives_in_nhwc(x) and is_wanted_in_nhwc(node)):
        return None
    constant = torch.as_tensor(value, dtype=dtype(node)).detach()
    # With few channels, NCHW is the faster layout for most of what may follow.
    if not statically_known_true(shape(node)[1] >= (SHORT_RUN if constant.numel() > 1 else 8)):
        return None
    sizes = [*[1] * (4 - constant.dim()), *constant.shape]
    flat = constant.flatten().clone()
    return Rewrite(
        "its constant is given as a reshape, so that XNNPACK stays in NHWC",
        {node: partial(_with_reshaped, operator_of(node), x, flat, sizes, is_first)},
    )


@rule("cast-constant", *_ARITHMETIC, aten.rsub.Scalar)
def cast_constant(node: Node, context: Context) -> Rewrite | None:
    """Stock keeps the 2 of `x / 2` as an integer, which the CPU then casts on every call."""
    if not (operands := _with_a_constant(node, context)):
        return None
    x, value, is_first = operands
    if torch.as_tensor(value).dtype == dtype(node):
        return None
    constant = torch.as_tensor(value, dtype=dtype(node)).detach()
    is_rsub = node.target is aten.rsub.Scalar
    operator = torch.sub if is_rsub else operator_of(node)
    replacement = partial(operator, *((constant, x) if is_first or is_rsub else (x, constant)))
    return Rewrite(f"its constant is stored as {dtype(node)}", {node: replacement})


@rule("hardsigmoid", aten.hardsigmoid.default)
def hardsigmoid(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    """Stock decomposes it in the same way, but too late for `cast-constant`."""
    replacement = partial(lambda y: (y + 3).clamp(0, 6) / 6, x)
    reason = "rewritten as arithmetic, so that its constants need no cast"
    return None if obstacle(node, dynamic=True) else Rewrite(reason, {node: replacement})


FOLD = constant_folding(trainable=True, leaves=_is_reshaped_for_arithmetic)
FOLD_FROZEN = constant_folding(trainable=False, leaves=_is_reshaped_for_arithmetic)
