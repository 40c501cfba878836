"""Carry out one rewrite on a draft: new nodes in, their metadata set, dead nodes out."""

from collections.abc import Iterable
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from core_dimorder._upstream import is_erased, pytree
from core_dimorder.graph import aliasing, is_tensor, provenance
from core_dimorder.graph.drafts import Draft
from core_dimorder.graph.fake_tensors import example
from core_dimorder.graph.restriding import (
    depends_on_strides,
    insert_call,
    pack,
    refresh,
    stride_table,
)
from core_dimorder.rules.rule import Replacement, Rewrite
from core_dimorder.rules.tracing import same_strides, trace

aten = torch.ops.aten

# Marks the driver's own nodes, which a rule on permutes would otherwise rewrite without end.
RESTORES_STRIDES = "core_dimorder.restores_strides"
ALWAYS_VIEWS = (aten.alias.default, aten.slice.Tensor)


def leaves_of(replacement: Replacement) -> list[Any]:
    """The nodes, tensors and other values that `replacement` reads."""
    call = _as_call(replacement)
    return pytree.tree_leaves((call.args, call.keywords))


def splice(draft: Draft, rewrite: Rewrite, *, keep_output_strides: bool) -> list[Node]:
    """Apply `rewrite`, and return the nodes that it added."""
    added: list[Node] = []
    successors: dict[Node, Any] = {}
    restrided: dict[Node, Any] = {}
    stored = {tensor: draft.store(tensor) for tensor in dict.fromkeys(rewrite.constants.values())}
    for (user, operand), tensor in rewrite.constants.items():
        user.replace_input_with(operand, stored[tensor])
    for node, replacement in rewrite.replacements.items():
        users = list(node.users)
        like = None if node in rewrite.reshaped else node.meta["val"]
        traced, operands = _trace(draft, node, like, _as_call(replacement), successors)
        origin = rewrite.origin or node
        successors[node] = result = inline(draft, node, origin, traced, operands, added)
        if isinstance(result, Node):
            swaps = [(node, result, users)]
        else:
            swaps = [(item, result[item.args[1]], list(item.users)) for item in users]
        for old, new, readers in swaps:
            is_alike = readers and like is not None and is_tensor(old)
            if is_alike and not same_strides(new.meta["val"], old.meta["val"]):
                # Strides decide whether `reshape` copies, and so what a later write reaches.
                if aliasing.is_written(old, after=node):
                    successors[old] = new = _restore(new, old.meta["val"], min(readers))
                else:
                    for reader in readers:
                        restrided.setdefault(reader, {})[new] = old.meta["val"]
            for reader in readers:
                reader.replace_input_with(old, new)
            if old is not node:
                old.graph.erase_node(old)
    for new in added if rewrite.custom else ():
        new.meta["custom"] = {**new.meta.get("custom", {}), **rewrite.custom}
    swapped = [operand for _, operand in rewrite.constants]
    _erase_unused(draft, [*rewrite.replacements, *rewrite.removed, *swapped])
    _follow_strides(draft, restrided, keep_output_strides)
    return added


def _follow_strides(
    draft: Draft, pending: dict[Node, dict[Node, Any]], keep_output_strides: bool
) -> None:
    """Adapt each `pending` reader to the operands that no longer have the strides given."""
    while pending:
        reader = min(pending)
        operands = pending.pop(reader)
        if is_erased(reader):
            continue
        if reader.op == "output":
            insists = keep_output_strides or reader.graph is not draft.root.graph
        else:
            insists = depends_on_strides(reader) or _views_are_written(reader)
        if insists and reader.target is not getitem:
            for source in filter(is_tensor, operands.keys() & reader.all_input_nodes):
                reader.replace_input_with(source, _restore(source, operands[source], reader))
        elif reader.op == "call_function" and all("val" in n.meta for n in reader.all_input_nodes):
            value, strides = reader.meta.get("val"), stride_table(reader)
            refresh(reader, draft.fake_mode)
            for user in reader.users if stride_table(reader) != strides else ():
                pending.setdefault(user, {})[reader] = value


def _views_are_written(node: Node) -> bool:
    """Whether a write reaches `node` by way of a view, which other strides could make a copy."""
    has_views = any(aliasing.viewed_by(u) and not aliasing.written_by(u) for u in node.users)
    return has_views and aliasing.is_written(node, after=node)


def _restore(source: Node, like: Tensor, reader: Node) -> Node:
    """A copy of `source` whose memory has the order of axes of `like`."""
    order = sorted(range(like.dim()), key=lambda axis: -example(like.stride()[axis]))
    if order == sorted(order):
        added = [pack(source, before=reader)]
    else:
        back = [order.index(axis) for axis in range(like.dim())]
        added = [insert_call(reader, aten.permute.default, source, order)]
        added.append(pack(added[-1], before=reader))
        added.append(insert_call(reader, aten.permute.default, added[-1], back))
    for node in added:
        node.meta[RESTORES_STRIDES] = True
    return added[-1]


def _as_call(replacement: Replacement) -> partial[Any]:
    return replacement if isinstance(replacement, partial) else partial(lambda x: x, replacement)


def _trace(
    draft: Draft, node: Node, like: object, call: partial[Any], successors: dict[Node, Any]
) -> tuple[GraphModule, list[Node]]:
    # torch.fx holds arguments in immutable containers, which are pytrees as well.
    leaves, structure = pytree.tree_flatten((call.args, call.keywords))
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            # A 1 x 1 kernel can be contiguous and still have strides that ask for channels_last.
            is_plain = type(leaf) is Tensor and leaf.is_contiguous()
            leaves[index] = draft.store(leaf.view(-1).view(leaf.shape) if is_plain else leaf)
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
        like,
        may_alias=_may_alias(draft, node, operands),
        fake_mode=draft.fake_mode,
    )
    return traced, operands


def _may_alias(draft: Draft, node: Node, operands: list[Node]) -> bool:
    """Whether a view of an operand can stand for `node`, which may have had memory of its own."""
    # Control flow does not allow a subgraph to return a view of its input.
    if node.graph is not draft.root.graph and any(map(aliasing.views_an_input, operands)):
        return False
    if node.target in ALWAYS_VIEWS:
        return True
    return not any(aliasing.is_written(value, after=node) for value in (node, *operands))


def inline(
    draft: Draft,
    node: Node,
    origin: Node,
    traced: GraphModule,
    operands: list[Node],
    added: list[Node],
) -> Any:
    """Copy `traced` to the place of `node`, list the copies in `added`, and return its results."""
    graph = node.graph
    position = node.next if node in operands else node
    values = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    for step in traced.graph.nodes:
        if step.op == "get_attr":
            values[step] = draft.store(getattr(traced, step.target))
        elif step.op == "call_function":
            with graph.inserting_before(position):
                values[step] = new = graph.node_copy(step, values.__getitem__)
            new.meta = provenance(origin) | {"val": step.meta.get("val")}
            added.append(new)
    return pytree.tree_map_only(Node, values.__getitem__, traced.graph.output_node().args[0])


def _erase_unused(draft: Draft, replaced: Iterable[Node]) -> None:
    """Erase the replaced nodes, then whatever only they kept alive."""
    pending = list(replaced)
    doomed = set(pending)
    while pending:
        node = pending.pop()
        if node.users or is_erased(node):
            continue
        if node.op != "call_function":
            draft.discard(node)
        elif node in doomed or not aliasing.written_by(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
