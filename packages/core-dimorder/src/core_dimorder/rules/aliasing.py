"""Which values of a graph share memory, and whether that memory is written in place.

A quantizer sees the graph before functionalization, where `relu_` and `add_` still mutate.
"""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

aten = torch.ops.aten

# In evaluation mode these return their input itself, though their schemas do not say so.
_UNDECLARED_VIEWS = {aten.dropout.default, aten.feature_dropout.default, operator.getitem}
# Export leaves this after every tensor literal. Its schema says that it writes; it does not.
_UNDECLARED_READS = {aten.detach_.default}


def is_written(node: Node) -> bool:
    """Whether any operator writes in place to the memory of `node`, through a view or not."""
    seen, pending = {node}, [node]
    while pending:
        value = pending.pop()
        if any(value in written_by(user) for user in value.users):
            return True
        views = [user for user in value.users if value in _viewed_by(user)]
        fresh = {*_viewed_by(value), *views} - seen
        seen |= fresh
        pending += fresh
    return False


def views_an_input(node: Node) -> bool:
    """Whether `node` is an input of its graph, or a view of one."""
    return node.op == "placeholder" or any(map(views_an_input, _viewed_by(node)))


def written_by(node: Node) -> list[Node]:
    """The operands that `node` writes in place."""
    if node.target in _UNDECLARED_READS:
        return []
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return _written_by_subgraphs(node)
    return [operand for operand, writes in _aliased_operands(node) if writes]


def _written_by_subgraphs(node: Node) -> list[Node]:
    """Every operand, if a subgraph such as an autocast region writes to one of its inputs."""
    owner = node.graph.owning_module
    for operand in node.all_input_nodes:
        body = getattr(owner, str(operand.target), None) if operand.op == "get_attr" else None
        if isinstance(body, torch.fx.GraphModule) and any(
            is_written(value) for value in body.graph.find_nodes(op="placeholder")
        ):
            return node.all_input_nodes
    return []


def _viewed_by(node: Node) -> list[Node]:
    if node.target in _UNDECLARED_VIEWS:
        return node.all_input_nodes[:1]
    return [operand for operand, _ in _aliased_operands(node)]


def _aliased_operands(node: Node) -> Iterator[tuple[Node, bool]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    for index, argument in enumerate(node.target._schema.arguments):
        if argument.alias_info is None:
            continue
        given = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
        for operand in given if isinstance(given, list | tuple) else [given]:
            if isinstance(operand, Node):
                yield operand, argument.alias_info.is_write
