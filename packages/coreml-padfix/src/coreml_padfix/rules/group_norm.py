"""Bring a GroupNorm on 5-D input, which video models pair with their pads, within rank 5.

group_norm(x)  ->  group_norm(x.flatten(3)).reshape(x.shape)

coremltools splits the channel axis in two, which makes rank 6 of rank 5.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Rewrite, Rule
from core_dimorder.graph import arguments, operator_of, rank, shape
from coreml_padfix._upstream import OpOverload
from coreml_padfix.limits import MAX_RANK
from coreml_padfix.rules.repair import repair

aten = torch.ops.aten

_OPERATORS = (aten.group_norm.default, aten.native_group_norm.default)
_CAUSE = f"coremltools reshapes a {MAX_RANK}-D GroupNorm to a rank that Core ML cannot hold"


def _flattened(norm: OpOverload, x: Tensor, *others: Any) -> Any:
    result = norm(x.flatten(MAX_RANK - 2), *others)
    if isinstance(result, Tensor):
        return result.reshape(x.shape)
    normalized, *statistics = result
    return [normalized.reshape(x.shape), *statistics]


def _by_instance(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any
) -> Tensor:
    """For a dynamic batch, which coremltools' GroupNorm does not take at any rank."""
    grouped = x.reshape(x.shape[0], groups, -1, x.shape[-1])
    result = F.instance_norm(grouped, eps=eps).reshape(x.shape)
    result = result if weight is None else result * weight.reshape(-1, 1, 1, 1)
    return result if bias is None else result + bias.reshape(-1, 1, 1, 1)


def _check(node: Node, context: Context) -> Rewrite | None:
    x, *others = arguments(node).values()
    if rank(x) != MAX_RANK:
        return None
    if node.target is aten.group_norm.default and not isinstance(shape(x)[0], int):
        replacement = partial(_by_instance, x, *others)
    else:
        replacement = partial(_flattened, operator_of(node), x, *others)
    return repair(node, "rewritten at rank 4", _CAUSE, replacement)


FLATTEN_GROUP_NORM = Rule("flatten-group-norm", _OPERATORS, _check)
