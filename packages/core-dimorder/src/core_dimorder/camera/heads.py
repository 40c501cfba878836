"""The end of a model: drop what cannot change its answer, and find the scores among its values.

    softmax(x, 1).argmax(1)  ->  x.argmax(1)
    sigmoid(x) > 0.5         ->  x > 0

An increasing function keeps the order of values, but its rounding can make two of them equal.
Without it, such a tie goes to the value that is truly greater.
"""

import math
from functools import partial

import torch
from torch.fx import Graph, Node

from core_dimorder.graph import (
    aliasing,
    arguments,
    dtype,
    is_convolution,
    is_tensor,
    name_of,
    operand,
    operator_of,
    rank,
    reachable,
)
from core_dimorder.reorder.channel_tracing import may_select
from core_dimorder.reorder.operator_axes import symmetries
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite

aten = torch.ops.aten

_SOFTMAXES = ("softmax", "_softmax", "log_softmax", "_log_softmax")
_INVERSES = {"sigmoid": torch.logit, "tanh": torch.atanh, "exp": torch.log}
_THRESHOLDS = (aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar)


def _final_reader(node: Node, axis: int | None, context: Context) -> tuple[Node, int | None] | None:
    """The one operator that reads `node` or its moved values, and the axis that `axis` is there."""
    while len(node.users) == 1 and not context.is_written(node, after=node):
        (reader,) = node.users
        moves = may_select(reader) or name_of(reader) == "upsample_nearest2d"
        if not moves or "quantize" in name_of(reader) or len(reader.all_input_nodes) != 1:
            return reader, axis
        together = next((s for s in symmetries(reader, any_order=True) if (node, axis) in s), ())
        axes = [its for value, its in together if value is reader]
        node, axis = reader, axes[0] if len(axes) == 1 else None
    return None


def _is_removable(node: Node, context: Context) -> bool:
    """Whether the operand of `node` can stand in its place."""
    x = operand(node)
    if not (is_tensor(x) and dtype(x) == dtype(node) and dtype(x).is_floating_point):
        return False
    is_private = len(x.users) == 1 and x.op == "call_function" and not aliasing.viewed_by(x)
    return is_private if aliasing.written_by(node) else not context.is_written(x, after=node)


def _indices(node: Node) -> Node | None:
    """The indices that a `max` or a `min` gives, if its values are not read."""
    items = [item for item in node.users if item.users]
    is_ranking = node.target in (aten.max.dim, aten.min.dim)
    return items[0] if is_ranking and [item.args[1] for item in items] == [1] else None


@rule("drop-monotonic")
def drop_monotonic(node: Node, context: Context) -> Rewrite | None:
    name = name_of(node)
    if indices := _indices(node):
        find = partial(getattr(torch, f"arg{name}"), *arguments(node).values())
        reason = f"rewritten as arg{name}, since only its indices are read"
        return Rewrite(reason, {indices: find}, removed=list(node.users), origin=node)
    factor = node.args[1] if name in ("mul", "div") and not node.kwargs else None
    scales = isinstance(factor, int | float) and 0 < factor < math.inf
    if not (scales or name in (*_SOFTMAXES, *_INVERSES)) or not is_tensor(node) or not rank(node):
        return None
    along = arguments(node)["dim"] % rank(node) if name in _SOFTMAXES else None
    reader, axis = _final_reader(node, along, context) or (node, None)
    given, replacements = arguments(reader), dict[Node, Replacement]({node: operand(node)})
    if name_of(reader) in ("argmax", "argmin") or _indices(reader):
        ranked = None if given["dim"] is None else given["dim"] % max(rank(operand(reader)), 1)
        if along is not None and (axis is None or axis != ranked):
            return None
    elif (
        reader.target in _THRESHOLDS and name in _INVERSES and not isinstance(given["other"], Node)
    ):
        threshold = _INVERSES[name](torch.tensor(given["other"], dtype=torch.float64)).item()
        if not math.isfinite(threshold):
            return None
        replacements[reader] = partial(operator_of(reader), given["self"], threshold)
    else:
        return None
    reason = f"removed, since it cannot change the answer of the {name_of(reader)} after it"
    return Rewrite(reason, replacements) if _is_removable(node, context) else None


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
        elif may_select(node) or name_of(node) == "amax":
            kinds[node] = set().union(*(kinds[part] for part in parts))
        else:
            factors = [kinds.get(each) if isinstance(each, Node) else None for each in node.args]
            kinds[node] = {"score" if name_of(node) == "mul" and factors == [{"score"}] * 2 else ""}

    def feeds_a_layer(node: Node) -> bool:
        onward = reachable([node], lambda each: each.users)
        return any(is_convolution(each) or name_of(each) == "linear" for each in onward)

    return [node for node in graph.nodes if len(kinds[node]) > 1 and not feeds_a_layer(node)]
