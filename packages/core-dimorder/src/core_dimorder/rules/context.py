"""What a rule may ask about the model around a node."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder.rules import aliasing
from core_dimorder.rules.drafts import Draft


class Context:
    """The driver's second argument to a rule. `target` is what `apply_rules` was given."""

    def __init__(self, draft: Draft, target: object) -> None:
        self._draft = draft
        self.target = target

    def is_written(self, node: Node) -> bool:
        """Whether `node`'s memory is written in place, so that reading it later is not safe."""
        return aliasing.is_written(node)

    def constant(self, node: object) -> Tensor | None:
        """The value of `node` if it is the same on every run, or None. Do not write to it.

        Weights, buffers that are never mutated, and whatever is computed from those and from
        literals alone are constant. Inside a subgraph, its operands are not.
        """
        if not isinstance(node, Node) or not self._is_constant(node):
            return None
        with torch.no_grad():
            value = self._evaluate(node)
        return value if isinstance(value, Tensor) else None

    def _is_constant(self, node: Node) -> bool:
        seen, pending = {node}, [node]
        while pending:
            value = pending.pop()
            if not (_is_deterministic(value) or self._draft.stored(value) is not None):
                return False
            fresh = [operand for operand in value.all_input_nodes if operand not in seen]
            seen.update(fresh)
            pending += fresh
        return not any(map(aliasing.is_written, seen))

    def _evaluate(self, node: Node) -> Any:
        if not callable(node.target):
            return self._draft.stored(node)
        args, kwargs = map_arg((node.args, node.kwargs), self._evaluate)
        return node.target(*args, **kwargs)


def _is_deterministic(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return torch.Tag.nondeterministic_seeded not in node.target.tags
    return node.target is operator.getitem
