"""Constants that are computed once, and in their operand's type, so that the CPU need not."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_tensor, operator_of
from core_dimorder.layout.xnnpack_faults import stores
from core_dimorder.rewrites import constant_folding
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import obstacle

aten = torch.ops.aten

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def _keeps_a_nan(node: Node, context: Context) -> bool:
    """A computed weight keeps its layer off XNNPACK, whose float16 makes an infinity of a NaN."""
    read = (each for user in node.users if stores(user, node) for each in user.all_input_nodes)
    return dtype(node) == torch.float16 and not all(is_finite(each, context) for each in read)


fold_constants = constant_folding(trainable=True, leaves=_keeps_a_nan)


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
