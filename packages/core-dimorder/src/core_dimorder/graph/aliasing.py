"""Which values of a graph share memory, and whether that memory is written in place.

A quantizer sees the graph before functionalization, where `relu_` and `add_` still mutate.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from core_dimorder._upstream import is_control_flow, parameters_of, pytree
from core_dimorder.graph.calls import arguments, operator_of
from core_dimorder.graph.fake_tensors import dtype, example, is_tensor, tensor_of
from core_dimorder.graph.operators import packet_of
from core_dimorder.graph.walk import reachable


def is_written(node: Node, after: Node | None = None) -> bool:
    """Whether an operator writes in place to the memory of `node`, through a view or not.

    With `after`, only the operators that follow that node count.
    """
    return any(after is None or writer > after for writer in writers(node))


def writers(node: Node) -> list[Node]:
    """The operators that write in place to the memory of `node`."""
    return [user for value in sharers(node) for user in value.users if value in written_by(user)]


def sharers(node: Node) -> set[Node]:
    """`node`, and every value that may share its memory."""
    return set(reachable([node], lambda value: [*viewed_by(value), *views_of(value)]))


def views_of(node: Node) -> list[Node]:
    """The readers of `node` whose results may share its memory."""
    return [user for user in node.users if node in viewed_by(user)]


def views_an_input(node: Node) -> bool:
    """Whether `node` is an input of its graph, or a view of one."""
    return node.op == "placeholder" or any(map(views_an_input, viewed_by(node)))


def written_by(node: Node) -> list[Node]:
    """The operands that `node` writes in place."""
    # Export leaves this after every tensor literal. Its schema says that it writes; it does not.
    if node.target is torch.ops.aten.detach_.default:
        return []
    if is_control_flow(node):
        return _written_by_subgraphs(node)
    return [operand for operand, writes in _declared_aliases(node) if writes]


def viewed_by(node: Node) -> list[Node]:
    """The operands whose memory the result of `node` may share.

    A schema does not say that `type_as`, `einsum` or `dropout` can return their operand, and the
    recorded values lose their storage when a program is saved. So the call is made again, on
    tensors that have no data.
    """
    if node.target is operator.getitem or is_control_flow(node):
        return node.all_input_nodes
    declared = [operand for operand, _ in _declared_aliases(node)]
    operands = node.all_input_nodes
    if packet_of(node) is torch.ops.aten.to and is_tensor(node) and is_tensor(operands[0]):
        return declared if dtype(node) == dtype(operands[0]) else []
    if declared or not operands or operator_of(node) is None:
        return declared
    # A dropout that is training now will return its operand once the model is evaluated.
    kwargs = node.kwargs | ({"train": False} if "train" in node.kwargs else {})
    given = zip(node.args, arguments(node), strict=False)
    args = tuple(False if name == "train" else value for value, name in given)
    call: Any = map_arg((args, kwargs), lambda source: _blank(source, operands.index(source)))
    return [operands[index] for index in _shared_with_result(operator_of(node), call)]


@dataclass(frozen=True)
class _Blank:
    """The tensor operand at `index`, without its data."""

    index: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def make(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def _blank(node: Node, index: int) -> Any:
    if (value := tensor_of(node)) is None:
        number = node.meta.get("val")
        return example(number) if isinstance(number, int | torch.SymInt) else 1.0
    shape, strides = (tuple(map(example, sizes)) for sizes in (value.shape, value.stride()))
    return _Blank(index, shape, strides, value.dtype)


@functools.lru_cache(maxsize=4096)
def _shared_with_result(target: Any, call: Any) -> tuple[int, ...]:
    blanks = {leaf: leaf.make() for leaf in pytree.tree_leaves(call) if isinstance(leaf, _Blank)}
    args, kwargs = pytree.tree_map_only(_Blank, blanks.__getitem__, call)
    try:
        results = [v for v in pytree.tree_leaves(target(*args, **kwargs)) if isinstance(v, Tensor)]
        storages = {id(result.untyped_storage()) for result in results}
    except Exception:  # It needs data, so nothing is proven.
        return tuple(blank.index for blank in blanks)
    return tuple(b.index for b, value in blanks.items() if id(value.untyped_storage()) in storages)


def _written_by_subgraphs(node: Node) -> list[Node]:
    """Every operand, if a subgraph such as an autocast region writes to one of its inputs."""
    owner = node.graph.owning_module
    for operand in node.all_input_nodes:
        body = getattr(owner, str(operand.target), None) if operand.op == "get_attr" else None
        if isinstance(body, GraphModule) and any(
            is_written(value) for value in body.graph.find_nodes(op="placeholder")
        ):
            return node.all_input_nodes
    return []


def _declared_aliases(node: Node) -> Iterator[tuple[Node, bool]]:
    for parameter in parameters_of(node):
        if parameter.alias_info is not None:
            for operand in pytree.tree_leaves(arguments(node)[parameter.name]):
                if isinstance(operand, Node):
                    yield operand, parameter.alias_info.is_write
