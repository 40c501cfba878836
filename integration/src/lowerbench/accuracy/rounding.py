"""Learn how far rounding alone can move a model's outputs, by rounding in other ways.

A fixed limit must allow for the noisiest network, and then hides faults in all the others.
"""

import copy
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from core_dimorder.graph import name_of
from lowerbench._upstream import is_mutating, pytree
from lowerbench.models.model import Call, Observed, observe

# Factors for the size of every activation's step. Zeros stay zeros and equal values stay equal, as
# on a device, but which way a value rounds is drawn anew.
_STEP_FACTORS = (0.93, 0.965, 1.03, 1.055, 1.08)


def in_int8(
    quantized: GraphModule, calls: Sequence[Call]
) -> tuple[list[Observed] | None, list[list[Observed]]]:
    """A run whose activations are clipped but not rounded, and one for each other step size."""
    runs = _observe_each([_rounding(quantized, factor) for factor in (None, *_STEP_FACTORS)], calls)
    return (runs[0], runs[1:]) if runs else (None, [])


def in_half(module: GraphModule, calls: Sequence[Call]) -> list[list[Observed]]:
    """A run with the operands and the result of every operator rounded to fp16."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if _gives_new_tensors(node):
            node.target = _named(partial(_call_in_half, node.target), node)
    return _observe_each([GraphModule(module, graph)], calls)


def _observe_each(modules: Sequence[GraphModule], calls: Sequence[Call]) -> list[list[Observed]]:
    try:
        return [observe(module, calls) for module in modules]
    except (RuntimeError, IndexError):
        # Another rounding may move an index out of range. The wide limits then stay.
        traceback.print_exc()
        return []


def _rounding(quantized: GraphModule, factor: float | None) -> GraphModule:
    graph = copy.deepcopy(quantized.graph)
    for node in list(graph.nodes):
        users = list(node.users)
        if (
            name_of(node) == "quantize_per_tensor"
            # A device rounds the inputs exactly as the module does.
            and node.all_input_nodes[0].op == "call_function"
            and all(name_of(user) == "dequantize_per_tensor" for user in users)
        ):
            node.target = _named(partial(_quantize, factor), node)
            for user in users:
                user.target = _named(_dequantize, user)
    return GraphModule(quantized, graph)


def _quantize(factor: float | None, x: Tensor, *qparams: Any, **_: Any) -> Tensor:
    scale, zero_point, low, high, *_rest = qparams
    steps = x / scale
    if factor is not None:
        steps = (steps / factor).round() * factor
    return steps.clamp(low - zero_point, high - zero_point)  # type: ignore[no-any-return]


def _dequantize(steps: Tensor, scale: Any, *_: Any, **__: Any) -> Tensor:
    return steps * scale  # type: ignore[no-any-return]


def _gives_new_tensors(node: Node) -> bool:
    """Copying a view's operands, or an in-place operator's, would lose the writes to them."""
    aliases = getattr(node.target, "is_view", True) or is_mutating(node)
    return node.op == "call_function" and not aliases


def _call_in_half(operator: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def rounded(values: Any) -> Any:
        return pytree.tree_map_only(
            Tensor, lambda x: x.half().float() if x.dtype == torch.float32 else x, values
        )

    return rounded(operator(*rounded(arguments), **options))


def _named(function: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """fx writes a call by the function's name."""

    def call(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options)

    call.__name__ = call.__qualname__ = f"rounded_{node.name}"
    return call
