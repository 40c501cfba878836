"""Turn an ATen program into the one that export gives for the same model, made contiguous.

    x: channels_last                         x: contiguous
    y = x.to(memory_format=channels_last)    y = x.to(memory_format=contiguous_format)
    z = y.permute(0, 2, 3, 1).view(n, -1)    z = y.permute(0, 2, 3, 1).reshape(n, -1)

The values are the same. Stock then lowers a program of the kind that it is tested on.
"""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from core_dimorder._upstream import is_control_flow, pytree
from core_dimorder.graph import aliasing, all_nodes, graph_modules, tensor_of
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.restriding import (
    ADDRESSES_MEMORY,
    REINTERPRETS,
    pack,
    refresh,
    stride_table,
)
from core_dimorder.layout import memory_reads
from core_dimorder.layout.boundary import is_contiguous_model
from core_dimorder.layout.strides import CHANNELS_LAST_FORMATS, Layout, is_plain, restrided

aten = torch.ops.aten

# Export traces the result of these column by column, and their kernels write it row by row.
TRACED_OTHERWISE = {aten.nonzero.default, aten.argwhere.default}
_EMPTY_WITH_STRIDES = {
    aten.empty_strided.default: aten.empty.memory_format,
    aten.empty_permuted.default: aten.empty.memory_format,
    aten.new_empty_strided.default: aten.new_empty.default,
}


def make_contiguous(program: ExportedProgram) -> ExportedProgram:
    """Return a copy of `program` with contiguous inputs and weights, and no memory format."""
    if not has_a_layout(program):
        return ProgramDraft(program).finish()
    if any(map(_depends_on_aliasing, program.graph.nodes)):
        program = ProgramDraft(program).finish().run_decompositions({})
    draft = ProgramDraft(program)
    for module in graph_modules(draft.root):
        memory_reads.pin(module.graph)
    _sweep(draft, draft.root)
    return draft.finish()


def has_a_layout(program: ExportedProgram) -> bool:
    """Whether `make_contiguous` has anything to change."""
    return not is_contiguous_model(program) or any(
        node.target in TRACED_OTHERWISE
        or memory_reads.is_hazard(node)
        or any(map(_is_channels_last_format, _arguments(node)))
        for node in all_nodes(program.graph_module)
    )


def _depends_on_aliasing(node: Node) -> bool:
    """Whether the program must be functionalized first, while it still has its own strides.

    `x.contiguous().add_(1)` writes to `x` only if `x` is contiguous. This is the slow path.
    """
    if is_control_flow(node) or node.target in ADDRESSES_MEMORY:
        return True
    return getattr(node.target, "is_view", False) and aliasing.is_written(node)


def _sweep(draft: ProgramDraft, module: GraphModule) -> None:
    """Restride the placeholders, and carry the change to every value that follows from them."""
    changed: set[Node] = set()
    for node in list(module.graph.nodes):
        before = stride_table(node)
        if node.op == "placeholder":
            _restride_placeholder(draft, node)
        elif node.op == "get_attr":
            if isinstance(body := getattr(module, str(node.target)), GraphModule):
                _sweep(draft, body)
        elif node.op == "output":
            if module is not draft.root:
                _pack_operands(node)
        elif is_control_flow(node):
            # Control flow insists that strides agree between branches and between iterations.
            _pack_operands(node)
            node.meta["val"] = pytree.tree_map_only(Tensor, _plain, node.meta.get("val"))
        elif _drop_layout_arguments(node) or not changed.isdisjoint(node.all_input_nodes):
            memory_reads.refuse_if_stride_query(node)
            if node.target in REINTERPRETS:
                _pack_operands(node)
            refresh(node, draft.fake_mode)
        if stride_table(node) != before:
            changed.add(node)
        if node.target in TRACED_OTHERWISE:
            readers, packed = list(node.users), pack(node, before=node.next)
            for reader in readers:
                reader.replace_input_with(node, packed)
            changed.add(packed)


def _restride_placeholder(draft: ProgramDraft, node: Node) -> None:
    if (state := draft.state(node)) is not None:
        if not (is_plain(state) and is_plain(node.meta["val"])):
            draft.set_state(node, state.detach().clone(memory_format=torch.contiguous_format))
    elif (value := tensor_of(node)) is not None and not is_plain(value):
        node.meta["val"] = _plain(value).requires_grad_(value.requires_grad)
    node.meta.pop("tensor_meta", None)


def _drop_layout_arguments(node: Node) -> bool:
    if node.target in _EMPTY_WITH_STRIDES:
        node.target, node.args = _EMPTY_WITH_STRIDES[node.target], node.args[:-1]
        return True
    if not any(map(_is_channels_last_format, _arguments(node))):
        return False
    node.args, node.kwargs = map_aggregate(
        (node.args, node.kwargs),
        lambda given: torch.contiguous_format if _is_channels_last_format(given) else given,
    )
    return True


def _pack_operands(node: Node) -> None:
    for operand in node.all_input_nodes:
        if not is_plain(operand.meta.get("val")):
            node.replace_input_with(operand, pack(operand, before=node))


def _plain(value: Tensor) -> Tensor:
    return restrided(value, Layout.CONTIGUOUS)


def _arguments(node: Node) -> list[object]:
    return [*node.args, *node.kwargs.values()]


def _is_channels_last_format(argument: object) -> bool:
    return isinstance(argument, torch.memory_format) and argument in CHANNELS_LAST_FORMATS
