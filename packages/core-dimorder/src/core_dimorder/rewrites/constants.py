"""Compute once, while lowering, what a model computes from constants on every call.

    x + interpolate(position_embedding)        ->  x + constant
    conv2d(x, exp(-arange(5) ** 2).outer(..))  ->  conv2d(x, constant)
    conv2d(x, dequantize(int8_weight))         ->  as it is, so the weight stays quantized

Where the whole subgraph would exceed the rules' budget, the part of it that fits is folded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from core_dimorder._upstream import ASSERT_METADATA
from core_dimorder.graph import dtype, is_static, is_tensor, operator_of, packet_of, reachable
from core_dimorder.rules.budget import unused_after
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Replacement, Rewrite, Rule

aten = torch.ops.aten

# These read only the type of the argument at this position.
_TYPE_READERS = {aten.new_zeros: 0, aten.new_ones: 0, aten.new_full: 0, aten.type_as: 1}


def constant_folding(
    *, trainable: bool, leaves: Callable[[Node, Context], bool] = lambda node, context: False
) -> Rule:
    """The rule that folds constants, except at the nodes that it `leaves`.

    With `trainable`, parameters that require a gradient count as constants. That suits a program
    for inference, and not a model that may yet be trained.
    """
    return Rule("fold-constants", None, _Folding(trainable, leaves).check)


@dataclass(frozen=True, eq=False)
class _Folding:
    trainable: bool
    leaves: Callable[[Node, Context], bool]

    def check(self, node: Node, context: Context) -> Rewrite | Refusal | None:
        if packet_of(node) in _TYPE_READERS:
            model: Any = node.args[_TYPE_READERS[packet_of(node)]]
            if [each for each in node.all_input_nodes if not context.is_constant(each)] == [model]:
                stand_in = {(node, model): torch.zeros((), dtype=dtype(model))}
                is_apart = node.args.count(model) == 1 and not context.is_written(node)
                return Rewrite("it reads only a type", {}, stand_in) if is_apart else None
        if not context.is_constant(node):
            reasons = [
                context.why_variable(n) for n in node.all_input_nodes if not context.is_constant(n)
            ]
            return (
                Refusal(f"computed on every call: {reasons[0]}")
                if reasons and all(reasons)
                else None
            )
        if (self, node.graph) not in context.memo:
            context.memo[self, node.graph] = self._plan(node.graph, context)
        growth = context.memo[self, node.graph].get(node)
        if growth is None or self.leaves(node, context):
            return None
        if reason := context.budget.why_not(growth):
            return Refusal(f"computed on every call: as a constant {reason}")
        return _store(node, context.constant(node))

    def _may_read(self, node: Node, context: Context) -> bool:
        """Whether `node` is a stored tensor that nobody needs to find again under its name."""
        stored = context.stored(node)
        if stored is None or stored.is_meta or (stored.requires_grad and not self.trainable):
            return False
        return "delegate_constant_tag" not in node.meta.get("custom", {})

    def _plan(self, graph: Graph, context: Context) -> dict[Node, int]:
        """The last constant nodes of each subgraph, and how many bytes each would add."""
        known: dict[Node, None] = {}
        for node in filter(context.is_constant, graph.nodes):
            is_computable = _may_run(node) and all(each in known for each in node.all_input_nodes)
            if is_computable or self._may_read(node, context):
                known[node] = None

        plan: dict[Node, int] = {}
        vanishes: set[Node] = set()
        for node in reversed(known):
            if node.op != "call_function":
                continue
            if vanishes.issuperset(node.users):
                vanishes.add(node)
            elif _can_be_stored(node):
                unused = unused_after([node, *_idle_readers_above(node)])
                freed = [each for each in unused if each.op != "call_function"]
                plan[node] = _nbytes(node) - sum(map(_nbytes, freed))
                if not context.budget.why_not(plan[node]):
                    vanishes.add(node)
        return plan


def _may_run(node: Node) -> bool:
    """Whether `node` may be computed now. Backends match quantized weights as they are written."""
    if node.op != "call_function":
        return False
    if (operator := operator_of(node)) is None or operator is ASSERT_METADATA:
        return True
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or "quantize" in name or "empty" in name:
        return False
    widens = is_tensor(node) and dtype(node).itemsize > 1
    return not (widens and any(map(_is_quantized, node.all_input_nodes)))


def _is_quantized(node: Node) -> bool:
    return is_tensor(node) and dtype(node).itemsize == 1 and dtype(node) != torch.bool


def _can_be_stored(node: Node) -> bool:
    """Delegates have no empty tensors, and a method's result needs memory of its own."""
    return is_static(node) and _nbytes(node) > 0 and all(u.op != "output" for u in node.users)


def _nbytes(node: Node) -> int:
    value: Tensor = node.meta["val"]
    return value.numel() * value.element_size()


def _store(node: Node, value: Tensor | None) -> Rewrite:
    assert value is not None
    # The driver erases whatever is replaced and has no reader, so these go as well.
    replacements: dict[Node, Replacement] = {
        idle: partial(lambda: None) if idle.target is ASSERT_METADATA else idle
        for idle in _idle_readers_above(node)
    }
    replacements[node] = value.detach().clone(memory_format=torch.contiguous_format)
    return Rewrite("computed once, since it depends only on constants", replacements)


def _idle_readers_above(node: Node) -> list[Node]:
    """The assertions and unused results that would keep the folded subgraph alive."""
    above = reachable([node], lambda n: n.all_input_nodes)
    readers = (user for step in above for user in step.users)
    return [
        user for user in readers if user.target in (ASSERT_METADATA, getitem) and not user.users
    ]
