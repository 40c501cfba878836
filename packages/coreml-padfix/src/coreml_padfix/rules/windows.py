"""Spell out the shorthands of pooling and convolution that coremltools misreads.

avg_pool2d(x, [3], padding=[1])  ->  avg_pool2d(x, [3, 3], padding=[1, 1])
conv2d(unbatched, weight)        ->  conv2d(unbatched[None], weight)[0]
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Rewrite, Rule
from coreml_padfix._upstream import OpOverload, aten_target, named_arguments

aten = torch.ops.aten

# Each operator's number of spatial axes.
_POOLS: dict[object, int] = {
    aten.avg_pool1d.default: 1,
    aten.avg_pool2d.default: 2,
    aten.avg_pool3d.default: 3,
    aten.max_pool1d.default: 1,
    aten.max_pool2d.default: 2,
    aten.max_pool3d.default: 3,
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
}
_CONVOLUTIONS: dict[object, int] = {
    aten.conv1d.default: 1,
    aten.conv1d.padding: 1,
    aten.conv2d.default: 2,
    aten.conv2d.padding: 2,
    aten.conv3d.default: 3,
    aten.conv3d.padding: 3,
}
_WINDOWS = _POOLS | _CONVOLUTIONS


def _is_shorthand(argument: object) -> bool:
    return isinstance(argument, list | tuple) and len(argument) == 1


def why_abbreviated(node: Node) -> str | None:
    if (axes := _POOLS.get(aten_target(node))) is None:
        return None
    if axes > 1 and any(map(_is_shorthand, named_arguments(node).values())):
        return "coremltools needs a pooling's padding and window for each axis"
    if "max_pool" in str(aten_target(node)) and len(node.args) < 3:
        return "coremltools needs a max pooling's stride"
    return None


def _expand(node: Node, context: Context) -> Rewrite | None:
    if (cause := why_abbreviated(node)) is None:
        return None
    arguments = {
        name: list(argument) * _POOLS[node.target] if _is_shorthand(argument) else argument
        for name, argument in named_arguments(node).items()
    }
    arguments["stride"] = arguments["stride"] or arguments["kernel_size"]
    replacement = partial(aten_target(node), *arguments.values())
    return Rewrite(f"rewritten with one number for each axis: {cause}", {node: replacement})


def _batched(operator: OpOverload, x: Tensor, *arguments: Any) -> Any:
    result = operator(x.unsqueeze(0), *arguments)
    return result.squeeze(0) if isinstance(result, Tensor) else [part.squeeze(0) for part in result]


def _batch(node: Node, context: Context) -> Rewrite | None:
    x, *arguments = named_arguments(node).values()
    if x.meta["val"].dim() != _WINDOWS[node.target] + 1:
        return None
    reason = "rewritten with a batch of one: Core ML would take the first spatial axis for channels"
    return Rewrite(reason, {node: partial(_batched, aten_target(node), x, *arguments)})


EXPAND_POOLING = Rule("expand-pooling", _POOLS, _expand)
BATCH_WINDOWS = Rule("batch-windows", _WINDOWS, _batch)
