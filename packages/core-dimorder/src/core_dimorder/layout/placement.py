"""Give an Edge method its boundary layouts, with the cheapest set of copies inside."""

from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from core_dimorder.findings import Finding
from core_dimorder.graph import graph_modules, graph_outputs, tensor_of
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.layout import delegates, rewrite
from core_dimorder.layout.blame import explain
from core_dimorder.layout.boundary import Boundary
from core_dimorder.layout.plan import Plan, results_of
from core_dimorder.layout.rewrite import CONVERTING
from core_dimorder.layout.strides import Layout, declared_layout, restrided


def without_layouts(program: ExportedProgram) -> ExportedProgram:
    """`program` with contiguous inputs and no layout copy: what a partitioner should see."""
    if not rewrite.has_channels_last(program.graph_module):
        return program
    draft = ProgramDraft(program)
    _store_contiguous(draft)
    rewrite.strip(draft.root)
    return draft.finish()


def place_in_program(
    program: ExportedProgram, boundary: Boundary
) -> tuple[ExportedProgram, list[Finding]]:
    if not (boundary.has_channels_last or rewrite.has_channels_last(program.graph_module)):
        return program, []
    draft = ProgramDraft(program)
    _store_contiguous(draft)
    inputs = _input_layouts(draft.root, boundary)
    # What is mutated is written back from a value in its own layout, so that cannot be left free.
    mutated = {spec.target for spec in draft.outputs}
    inputs = {n: layout for n, layout in inputs.items() if layout or n.name not in mutated}
    by_name = {node.name: layout for node, layout in inputs.items()}
    user_outputs = iter(boundary.outputs)
    outputs = [
        next(user_outputs, None)
        if spec.kind is OutputKind.USER_OUTPUT
        else by_name.get(str(spec.target), Layout.CONTIGUOUS)
        for spec in draft.outputs
    ]
    findings = _place(draft.root, inputs, outputs, draft)
    return draft.finish(), findings


def place_in_graph(
    module: GraphModule, boundary: Boundary, write_backs: int
) -> list[Finding] | None:
    """As `place_in_program`, inside `to_executorch`, where constants can no longer change.

    The first `write_backs` results are not the user's. Returns None if there was nothing to do.
    """
    if not (boundary.has_channels_last or rewrite.has_channels_last(module)):
        return None
    count = len(graph_outputs(module.graph))
    outputs = [*[None] * write_backs, *boundary.outputs, *[None] * count][:count]
    inputs = _input_layouts(module, boundary)
    settled = {n: layout or declared_layout(n.meta["val"]) for n, layout in inputs.items()}
    findings = _place(module, settled, outputs, None)
    for graph_module in graph_modules(module):
        graph_module.recompile()
    return findings


def _input_layouts(module: GraphModule, boundary: Boundary) -> dict[Node, Layout | None]:
    """The placeholders that need not be contiguous, by the boundary or as they stand."""
    placeholders = module.graph.find_nodes(op="placeholder")
    wishes = dict(zip(reversed(placeholders), reversed(boundary.inputs), strict=False))
    layouts: dict[Node, Layout | None] = {}
    for node in filter(_can_be_channels_last, placeholders):
        wish = wishes.get(node, Layout.CONTIGUOUS)
        if wish is not Layout.CONTIGUOUS:
            layouts[node] = wish
        elif declared_layout(node.meta["val"]) is Layout.CHANNELS_LAST:
            layouts[node] = Layout.CHANNELS_LAST
    return layouts


def _can_be_channels_last(node: Node) -> bool:
    """A pass of the user's may have changed the rank since the boundary was recorded."""
    value = tensor_of(node)
    return value is not None and value.dim() in (4, 5)


def _place(
    module: GraphModule,
    inputs: Mapping[Node, Layout | None],
    outputs: Sequence[Layout | None],
    draft: ProgramDraft | None,
) -> list[Finding]:
    def is_movable(node: Node) -> bool:
        # The emitter stores every constant of rank 5 contiguous.
        return draft is not None and draft.stored(node) is not None and node.meta["val"].dim() == 4

    rewrite.strip(module)
    delegates.refuse_foreign_layouts(module)
    results = graph_outputs(module.graph)
    pairs = zip(results, outputs, strict=True)
    outputs = [layout if _can_be_channels_last(node) else None for node, layout in pairs]
    plan = Plan(module, inputs, outputs, is_movable)
    copies = [(node, plan.written(node).other, readers) for node, readers in plan.copies().items()]
    findings = [explain(plan, node, readers) for node, _, readers in copies if not is_movable(node)]

    _restride(plan, [*inputs, *delegates.results(module)])
    for node, layout, readers in copies:
        if draft is not None and is_movable(node):
            copy = _store_as(draft, node, torch.channels_last)
        else:
            copy = rewrite.insert_copy(node, layout, before=min(readers))
        for reader in readers:
            _redirect(reader, node, copy, [wish is layout for wish in outputs])
        if draft is not None and not node.users:
            draft.discard(node)
    return findings


def _restride(plan: Plan, sources: list[Node]) -> None:
    """Give the planned layouts to `sources`, and to the operators that run in channels_last."""
    for node in sources:
        if plan.written(node) is Layout.CHANNELS_LAST:
            node.meta["val"] = restrided(node.meta["val"], Layout.CHANNELS_LAST)
    for node, value in plan.channels_last.items():
        node.meta["val"] = value
        for result in results_of(node):
            result.meta["val"] = value if result is node else value[result.args[1]]
        if node.target in CONVERTING:
            rewrite.set_dim_order(node, Layout.CHANNELS_LAST)


def _redirect(reader: Node, old: Node, new: Node, output_takes_copy: list[bool]) -> None:
    if reader.op != "output":
        reader.replace_input_with(old, new)
        return
    pairs = zip(graph_outputs(reader.graph), output_takes_copy, strict=True)
    reader.args = (tuple(new if value is old and takes else value for value, takes in pairs),)


def _store_contiguous(draft: ProgramDraft) -> None:
    for node in list(draft.inputs):
        state = draft.state(node)
        if state is None or declared_layout(node.meta["val"]) is not Layout.CHANNELS_LAST:
            continue
        if draft.stored(node) is None:
            draft.set_state(node, state.detach().clone(memory_format=torch.contiguous_format))
        else:
            node.replace_all_uses_with(_store_as(draft, node, torch.contiguous_format))
            draft.discard(node)


def _store_as(draft: ProgramDraft, node: Node, memory_format: torch.memory_format) -> Node:
    """The constant under a new name, since another method may read the old one from a `.ptd`."""
    stored = draft.stored(node)
    assert stored is not None
    copy = draft.store(stored.detach().clone(memory_format=memory_format))
    if "custom" in node.meta:  # It holds the tag that sends a constant to a `.ptd`.
        copy.meta["custom"] = dict(node.meta["custom"])
    return copy
