"""The end of a model: drop what cannot change its answer, and find the scores among its values.

    softmax(x, 1).argmax(1)  ->  x.argmax(1)
    sigmoid(x) > 0.5         ->  x > 9e-8, the last float whose sigmoid rounds to 0.5

A sigmoid before an argmax stays: it makes all large values equal, and the first of those wins.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from core_dimorder.graph import (
    arguments,
    dtype,
    is_cast,
    is_convolution,
    is_tensor,
    name_of,
    only_moves,
    operand,
    operator_of,
    rank,
    reachable,
)
from core_dimorder.graph.axes import symmetries
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite, Rule

aten = torch.ops.aten

_SOFTMAXES = ("softmax", "_softmax", "log_softmax", "_log_softmax")
_THRESHOLDS = (aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar)


def _final_reader(node: Node, axis: int | None) -> tuple[Node, int | None]:
    """The one operator that reads `node` or its moved values, and the axis that `axis` is there."""
    while len(node.users) == 1:
        (reader,) = node.users
        moves = only_moves(reader) or name_of(reader) == "upsample_nearest2d"
        if not moves or len(reader.all_input_nodes) != 1:
            return reader, axis
        together = next((s for s in symmetries(reader) if (node, axis) in s), set())
        axes = [its for value, its in together if value is reader]
        node, axis = reader, axes[0] if len(axes) == 1 == len(together) - 1 else None
    return node, None


def _edge(holds: Callable[[Tensor], Tensor], kind: torch.dtype) -> list[float] | None:
    """The two neighbouring floats between which `holds` changes its answer, by bisection."""
    ends = torch.tensor([-1024, 1024], dtype=kind)
    below, above = holds(ends)
    while (middle := ends.mean()) not in ends:
        ends[int(holds(middle) == above)] = middle
    return None if below == above else ends.tolist()


def _indices(node: Node) -> Node | None:
    """The indices that a `max` or a `min` gives, if its values are not read."""
    items = [item for item in node.users if item.users]
    is_ranking = node.target in (aten.max.dim, aten.min.dim)
    return items[0] if is_ranking and [item.args[1] for item in items] == [1] else None


def _drop_monotonic(node: Node, context: Context) -> Rewrite | None:
    name = name_of(node)
    if indices := _indices(node):
        find = partial(getattr(torch, f"arg{name}"), *arguments(node).values())
        reason = f"rewritten as arg{name}, since only its indices are read"
        return Rewrite(reason, {indices: find}, removed=list(node.users), origin=node)
    if name not in (*_SOFTMAXES, "sigmoid", "tanh", "exp") or not is_tensor(node) or not rank(node):
        return None
    x, along = operand(node), arguments(node).get("dim")
    reader, axis = _final_reader(node, None if along is None else along % rank(node))
    given, replacements = arguments(reader), dict[Node, Replacement]({node: x})
    if name in _SOFTMAXES:
        ranks = name_of(reader) == "argmax" and given.get("dim") is not None
        if not ranks or axis != given["dim"] % max(rank(operand(reader)), 1):
            return None
        # An infinity makes a row NaN, and float16 rounds values to one that lie well apart.
        if dtype(x) != torch.float32 or not is_finite(x, context):
            return None
    elif reader.target in _THRESHOLDS and not isinstance(given["other"], Node):
        compare, function = operator_of(reader), getattr(torch, name)
        if not (edge := _edge(lambda y: compare(function(y), given["other"]), dtype(node))):
            return None
        replacements[reader] = partial(
            compare, given["self"], edge[name_of(reader) in ("ge", "lt")]
        )
    else:
        return None
    reason = f"removed, since it cannot change the answer of the {name_of(reader)} after it"
    return Rewrite(reason, replacements) if dtype(x) == dtype(node) else None


drop_monotonic: Rule = Rule("drop-monotonic", None, _drop_monotonic)


def mixed_ranges(graph: Graph) -> list[Node]:
    """The concats that hold scores beside other values, and the moves after them.

    A score comes from a sigmoid, a softmax or a tanh. One int8 scale for it and for the pixels of
    a box would round it away. A concat with a layer after it is left out: that needs one scale.
    """
    kinds: dict[Node, set[str]] = {}
    for node in graph.nodes:
        parts = arguments(node).get("tensors") or node.all_input_nodes[:1]
        if name_of(node) in ("sigmoid", "softmax", "_softmax", "tanh", "hardsigmoid"):
            kinds[node] = {"score"}
        elif only_moves(node) or is_cast(node) or name_of(node) in ("amax", "dropout"):
            kinds[node] = set().union(*(kinds[part] for part in parts))
        else:
            factors = [kinds.get(each) if isinstance(each, Node) else None for each in node.args]
            kinds[node] = {"score" if name_of(node) == "mul" and factors == [{"score"}] * 2 else ""}

    def feeds_a_layer(node: Node) -> bool:
        onward = reachable([node], lambda each: each.users)
        return any(is_convolution(each) or name_of(each) == "linear" for each in onward)

    return [node for node in graph.nodes if len(kinds[node]) > 1 and not feeds_a_layer(node)]
