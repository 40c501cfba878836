"""What an output stands for, as far as the operators that made it tell."""

import functools
import itertools
import re
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder.graph import (
    dtype,
    is_cast,
    is_convolution,
    is_quantize,
    is_static,
    name_of,
    only_moves,
    operand,
    rank,
    reachable,
    tensor_of,
)
from lowerbench._upstream import pytree
from lowerbench.accuracy.outputs import OutputKind
from lowerbench.inspection.places import locate

_SCORING = {"linear", "addmm", "softmax", "_softmax", "log_softmax", "_log_softmax"}
_AFTER_A_HEAD = {
    *("view", "reshape", "flatten", "squeeze", "clone", "contiguous", "dropout"),
    *("mean", "adaptive_avg_pool2d", "relu", "quantize_per_tensor", "dequantize_per_tensor"),
}
_OTHER_HEAD = re.compile("box|regr|proj|embed|pool|feat", re.I)


def output_kinds(program: ExportedProgram) -> list[OutputKind]:
    """One for each flat output."""
    return [_kind(node) for node in _outputs(program)]


def output_origins(program: ExportedProgram) -> list[Tensor | None]:
    """For each flat output of a static shape, which computed tensor each of its values is from."""
    numbers = itertools.count()

    def numbered(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride()).fill_(next(numbers))

    @functools.cache
    def origins(node: Node) -> Any:
        data, *rest = node.args or [None]
        others = pytree.tree_leaves((rest, node.kwargs))
        if only_moves(node) and not any(isinstance(other, Node) for other in others):
            return node.target(map_arg(data, origins), *rest, **node.kwargs)  # type: ignore[operator]
        return pytree.tree_map_only(Tensor, numbered, node.meta["val"])

    is_sized = all(is_static(node) for node in program.graph.nodes if tensor_of(node) is not None)
    return [origins(n) if n and is_sized else None for n in _outputs(program)]


def _outputs(program: ExportedProgram) -> list[Node | None]:
    """None for an output that is no tensor."""
    nodes = {node.name: node for node in program.graph.nodes if tensor_of(node) is not None}
    return [nodes.get(name) for name in program.graph_signature.user_outputs]


def _kind(node: Node | None) -> OutputKind:
    if node is None:
        return "values"
    if _is_integer(node):
        return "quantities" if _is_rounded_float(node) else "values"
    return "class scores" if rank(node) == 2 and _is_scored(node) else "values"


def _is_integer(node: Node) -> bool:
    value = tensor_of(node)
    return value is not None and not (value.is_floating_point() or value.is_complex())


def _is_rounded_float(output: Node) -> bool:
    """Whether the integers come from casting floats, and none from an argmax or a comparison."""

    def sources(node: Node) -> list[Node]:
        found = [s for s in node.all_input_nodes if not isinstance(s.meta.get("val"), int)]
        return found[:1] if is_cast(node) else found

    integers = reachable([output], lambda node: filter(_is_integer, sources(node)))
    are_casts = [
        (is_cast(node) or is_quantize(node)) and not _holds_labels(source)
        for node in integers
        for source in sources(node)
        if not _is_integer(source)
    ]
    return bool(are_casts) and all(are_casts) and dtype(output) != torch.bool


def _holds_labels(node: Node) -> bool:
    """Floats that are labels in another type, as in `argmax(1).float().view(-1)`."""
    while len(node.all_input_nodes) == 1:
        node = operand(node)
        if _is_integer(node):
            return node.target is getitem or name_of(node) in {"argmax", "argmin", "argsort"}
    return False


def _is_scored(node: Node) -> bool:
    """Whether it comes from a softmax or a last layer that is not named for boxes or features."""
    while name_of(node) in _AFTER_A_HEAD:
        node = operand(node)
    is_head = name_of(node) in _SCORING or is_convolution(node)
    return is_head and not _OTHER_HEAD.search(locate(node).module)
