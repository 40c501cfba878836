"""Carry out one rewrite on a draft: new nodes in, their metadata set, dead nodes out."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from core_dimorder._upstream import pytree
from core_dimorder.rules import aliasing
from core_dimorder.rules.drafts import Draft
from core_dimorder.rules.rule import Replacement, Rewrite
from core_dimorder.rules.tracing import trace

# Findings, per-module quantization configs and backend annotations all read these.
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def adds_constants(rewrite: Rewrite) -> bool:
    calls = map(_as_call, rewrite.replacements.values())
    leaves = pytree.tree_leaves([(call.args, call.keywords) for call in calls])
    return bool(rewrite.constants) or any(isinstance(leaf, Tensor) for leaf in leaves)


def splice(draft: Draft, rewrite: Rewrite) -> list[Node]:
    """Apply `rewrite`, and return the nodes that it added."""
    added: list[Node] = []
    successors: dict[Node, Any] = {}
    stored = {tensor: draft.store(tensor) for tensor in dict.fromkeys(rewrite.constants.values())}
    for (user, operand), tensor in rewrite.constants.items():
        user.replace_input_with(operand, stored[tensor])
    for node, replacement in rewrite.replacements.items():
        users = list(node.users)
        traced, operands = _trace(draft, node, _as_call(replacement), successors)
        origin = rewrite.origin or node
        successors[node] = result = _inline(draft, node, origin, traced, operands, added)
        for user in users:
            if isinstance(result, Node):
                user.replace_input_with(node, result)
            else:
                user.replace_all_uses_with(result[user.args[1]])
                user.graph.erase_node(user)
    _erase_unused(draft, [*rewrite.replacements, *(operand for _, operand in rewrite.constants)])
    return added


def _as_call(replacement: Replacement) -> partial[Any]:
    return replacement if isinstance(replacement, partial) else partial(lambda x: x, replacement)


def _trace(
    draft: Draft, node: Node, call: partial[Any], successors: dict[Node, Any]
) -> tuple[GraphModule, list[Node]]:
    # torch.fx holds arguments in immutable containers, which are pytrees as well.
    leaves, structure = pytree.tree_flatten((call.args, call.keywords))
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[index] = draft.store(leaf)
        elif isinstance(leaf, Node):
            leaves[index] = successors.get(leaf, leaf)
    operands = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Node)))

    def function(*values: object) -> object:
        bound = dict(zip(operands, values, strict=True))
        filled = [bound[leaf] if isinstance(leaf, Node) else leaf for leaf in leaves]
        args, keywords = pytree.tree_unflatten(filled, structure)
        return call.func(*args, **keywords)

    traced = trace(
        function,
        [operand.meta["val"] for operand in operands],
        node.meta["val"],
        may_alias=_may_alias(draft, node, operands),
        fake_mode=draft.fake_mode,
    )
    return traced, operands


def _may_alias(draft: Draft, node: Node, operands: list[Node]) -> bool:
    """Whether a view of an operand can stand for `node`, which had memory of its own."""
    # Control flow does not allow a subgraph to return a view of its input.
    if node.graph is not draft.root.graph and any(map(aliasing.views_an_input, operands)):
        return False
    return not any(map(aliasing.is_written, (node, *operands)))


def _inline(
    draft: Draft,
    node: Node,
    origin: Node,
    traced: GraphModule,
    operands: list[Node],
    added: list[Node],
) -> Any:
    graph = node.graph
    position = node.next if node in operands else node
    values = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    for step in traced.graph.nodes:
        if step.op == "get_attr":
            values[step] = draft.store(getattr(traced, step.target))
        elif step.op == "call_function":
            with graph.inserting_before(position):
                values[step] = new = graph.node_copy(step, values.__getitem__)
            new.meta = {k: copy.copy(origin.meta[k]) for k in _PROVENANCE if k in origin.meta}
            new.meta["val"] = step.meta.get("val")
            added.append(new)
    return pytree.tree_map_only(Node, values.__getitem__, traced.graph.output_node().args[0])


def _erase_unused(draft: Draft, replaced: Iterable[Node]) -> None:
    """Erase the replaced nodes, then whatever only they kept alive."""
    pending = list(replaced)
    doomed = set(pending)
    while pending:
        node = pending.pop()
        if node.users or node._erased:
            continue
        if node.op != "call_function":
            draft.discard(node)
        elif node in doomed or not aliasing.written_by(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
