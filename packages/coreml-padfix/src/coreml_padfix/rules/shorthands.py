"""Spell out the shorthands of pooling and convolution that coremltools misreads.

avg_pool2d(x, [3], padding=[1])  ->  avg_pool2d(x, [3, 3], padding=[1, 1])
conv2d(unbatched, weight)        ->  conv2d(unbatched[None], weight)[0]
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import CONVOLUTIONS, arguments, operator_of, rank
from coreml_padfix._upstream import OpOverload
from coreml_padfix.rules.repair import repair

aten = torch.ops.aten

# Each operator's number of spatial axes.
POOLS: dict[object, int] = {
    aten.avg_pool1d.default: 1,
    aten.avg_pool2d.default: 2,
    aten.avg_pool3d.default: 3,
    aten.max_pool1d.default: 1,
    aten.max_pool2d.default: 2,
    aten.max_pool3d.default: 3,
    aten.max_pool1d_with_indices.default: 1,
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
}


def _is_shorthand(argument: object) -> bool:
    return isinstance(argument, list | tuple) and len(argument) == 1


@rule("expand-pooling", *POOLS)
def expand_pooling(node: Node, context: Context) -> Rewrite | None:
    operator, named = operator_of(node), arguments(node)
    axes = POOLS[operator]
    if axes > 1 and any(map(_is_shorthand, named.values())):
        cause = "coremltools needs a pooling's padding and window for each axis"
    elif "dilation" in named and len(node.args) < 3:
        cause = "coremltools needs a max pooling's stride"
    else:
        return None
    named |= {name: list(value) * axes for name, value in named.items() if _is_shorthand(value)}
    named["stride"] = named["stride"] or named["kernel_size"]
    replacement = partial(operator, *named.values())
    return repair(node, "rewritten with one number for each axis", cause, replacement)


def _batched(operator: OpOverload, x: Tensor, *others: Any) -> Any:
    result = operator(x.unsqueeze(0), *others)
    return result.squeeze(0) if isinstance(result, Tensor) else [part.squeeze(0) for part in result]


@rule("batch-windows", *POOLS, *CONVOLUTIONS)
def batch_windows(node: Node, context: Context, *, weight: Node | None) -> Rewrite | None:
    operator, (x, *others) = operator_of(node), arguments(node).values()
    if rank(x) != (rank(weight) - 1 if weight else POOLS[operator] + 1):
        return None
    cause = "Core ML would take the first spatial axis for channels"
    replacement = partial(_batched, operator, x, *others)
    return repair(node, "rewritten with a batch of one", cause, replacement)
