"""Count an operator's multiply-accumulates, and a value's bytes, at the example's sizes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from core_dimorder.graph import arguments, is_convolution, name_of
from lowerbench._upstream import pytree

Shape = list[int]


def _product(result: Shape, left: Shape, *rest: Any) -> int:
    return math.prod(result) * left[-1]


def _product_with_bias(result: Shape, bias: Shape, left: Shape, *rest: Any) -> int:
    return _product(result, left)


def _attention(result: Shape, query: Shape, key: Shape, value: Shape, *rest: Any) -> int:
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


# Partitioners keep some operators whole, so the composite ones are here too.
_COUNTERS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _product_with_bias),
    "scaled_dot_product_attention": _attention,
}


def macs(node: Node) -> int:
    values = [arg.meta.get("val") if isinstance(arg, Node) else arg for arg in (node, *node.args)]
    shapes: list[Any] = [_shape(v) if isinstance(v, torch.Tensor) else v for v in values]
    if is_convolution(node):
        result, x, weight = shapes[:3]
        is_transposed = "transpose" in name_of(node) or arguments(node).get("transposed")
        return int(math.prod(x if is_transposed else result) * math.prod(weight[1:]))
    counter = _COUNTERS.get(name_of(node))
    return counter(*shapes) if counter else 0


def tensors(node: Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def nbytes(node: Node) -> int:
    return sum(math.prod(_shape(x)) * x.dtype.itemsize for x in tensors(node))


def _shape(tensor: torch.Tensor) -> Shape:
    sizes: list[Any] = list(tensor.shape)
    # A size that depends on data has no example value.
    return [size if isinstance(size, int) else size.node.hint or 1 for size in sizes]
