"""Read shapes, arguments and flipped axes off a node, in the ATen and the Edge dialect alike."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from arm_flip._upstream import OpOverload

aten = torch.ops.aten


def operator_of(node: Node) -> Any:
    """The ATen overload that `node` calls, or None if it calls none."""
    if isinstance(node.target, OpOverload):
        return node.target
    wrapped = getattr(node.target, "_op", None)  # An Edge operator
    return wrapped if isinstance(wrapped, OpOverload) else None


def is_flip(node: Node) -> bool:
    return operator_of(node) is aten.flip.default


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of `node` under its name in the schema, with the defaults filled in."""
    schema = operator_of(node)._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def operand(node: Node) -> Node:
    """The first tensor that `node` reads."""
    return node.all_input_nodes[0]


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def shape(node: Node) -> tuple[int, ...]:
    """The sizes of the value of `node`. They are symbolic unless `is_static(node)`."""
    return tuple(node.meta["val"].shape)


def rank(node: Node) -> int:
    return len(shape(node))


def dtype(node: Node) -> torch.dtype:
    value: Tensor = node.meta["val"]
    return value.dtype


def is_static(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(size, int) for size in shape(node))


def is_unit(node: Node, axis: int) -> bool:
    """Whether `axis` always has one element, so that reversing it changes nothing."""
    size = shape(node)[axis]
    return isinstance(size, int) and size == 1


def flipped_axes(flip: Node) -> list[int]:
    """The axes that `flip` names, non-negative and ascending. A scalar has none."""
    return sorted(dim % rank(flip) for dim in arguments(flip)["dims"]) if rank(flip) else []


def all_nodes(root: GraphModule) -> Iterator[Node]:
    """The nodes of `root` and of its control flow."""
    for module in root.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes
