"""Read the fake value that a node records, and work it out again."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.fx.node import map_arg

from core_dimorder._upstream import faking


def tensor_of(node: object) -> Tensor | None:
    """The fake value of `node`, if it is a node and that is a dense tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def is_tensor(node: object) -> bool:
    return tensor_of(node) is not None


def shape(node: Node) -> tuple[int, ...]:
    """The sizes of the value of `node`. They may be symbolic unless `is_static(node)`."""
    return tuple(node.meta["val"].shape)


def rank(node: Node) -> int:
    return len(shape(node))


def dtype(node: Node) -> torch.dtype:
    value: Tensor = node.meta["val"]
    return value.dtype


def is_static(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(size, int) for size in shape(node))


def static_size(node: Node) -> int:
    """The number of elements, or 0 unless `node` is a tensor of a static shape."""
    return math.prod(shape(node)) if is_static(node) else 0


def is_unit(node: Node, axis: int) -> bool:
    """Whether `axis` has one element on every run."""
    size = shape(node)[axis]
    return isinstance(size, int) and size == 1


def is_same(first: int | SymInt, second: int | SymInt) -> bool:
    """Whether two sizes are equal on every run."""
    return statically_known_true(first == second)


def example(number: int | SymInt) -> int:
    """A symbolic number's value on the example inputs."""
    return optimization_hint(number, fallback=2)


def evaluate(node: Node, fake_mode: Any, given: Mapping[Node, object] | None = None) -> Any:
    """The fake result of `node`, on its operands' recorded values or on those `given`."""

    def value_of(source: Node) -> Any:
        value = given[source] if given and source in given else source.meta["val"]
        if isinstance(value, Tensor) and getattr(value, "fake_mode", None) is not fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
        return value

    assert callable(node.target)
    with faking(fake_mode):
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        return node.target(*args, **kwargs)
