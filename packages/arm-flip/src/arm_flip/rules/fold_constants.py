"""Compute once what a model computes from constants, such as the kernel of a Gaussian blur.

Arm's backend needs a convolution's weight to be stored. The core's rule folds floating-point
subgraphs, and stops at quantized operators. If stock's quantizer has already put those all through
the subgraph, the last quantize in it is folded instead.
"""

from collections.abc import Iterable

import torch
from torch.fx import Node

from arm_flip.activations import is_layer
from core_dimorder import Context, Rewrite, Rule
from core_dimorder.graph import (
    QUANTIZE,
    QUANTIZE_PER_CHANNEL,
    is_dequantize,
    is_quantize,
    is_static,
    operand,
)
from core_dimorder.rewrites import constant_folding

# These leave a value as it is. Export puts them after each `torch.tensor(...)`.
_IDLE = {torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.detach_.default}


def _is_left_to_arm(node: Node, context: Context) -> bool:
    """Arm's own passes fold one operator on stored tensors, unless the result is a weight."""
    for value in (node, *filter(is_dequantize, node.users)):
        if any(is_layer(user) and value in user.args[1:] for user in value.users):
            return False
    steps = _computed([node])
    return not any(_computed(step.all_input_nodes) for step in steps)


def _computed(nodes: Iterable[Node]) -> list[Node]:
    """The nearest operators at or above `nodes` that compute something."""
    found = []
    for node in nodes:
        while node.target in _IDLE or is_quantize(node) or is_dequantize(node):
            node = operand(node)
        found += [node] * (node.op == "call_function")
    return found


def _fold_quantize(node: Node, context: Context) -> Rewrite | None:
    if not context.is_constant(node) or not is_static(node):
        return None
    if context.stored(operand(node)) is None and _is_left_to_arm(node, context):
        return None
    readers = [reader for user in node.users for reader in user.users]
    if all(map(context.is_constant, readers)) or any(each.op == "output" for each in readers):
        return None
    value = context.constant(node)
    assert value is not None
    return Rewrite("computed once, since it depends only on constants", {node: value.contiguous()})


# A model that is about to be quantized may yet be trained.
FOLD_FIXED_CONSTANTS = constant_folding(trainable=False, leaves=_is_left_to_arm)
FOLD_CONSTANTS = constant_folding(trainable=True, leaves=_is_left_to_arm)
FOLD_QUANTIZED_CONSTANTS = Rule("fold-constants", {QUANTIZE, QUANTIZE_PER_CHANNEL}, _fold_quantize)
