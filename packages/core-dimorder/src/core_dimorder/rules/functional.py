"""Take out of place the writes that quantization would lose.

    y[:, :2] = 0; conv(y)   ->   conv(y.slice_scatter(zeros, 1, 0, 2))
    state.mul_(0.9)         ->   new = state * 0.9; ...; state.copy_(new)

Each quantized operator reads a dequantized copy of its operand. So a write reaches the readers of
its own result, but no other view of that memory, and no buffer. Other writes stay as they are.
"""

from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from core_dimorder._upstream import faking, is_control_flow
from core_dimorder.findings import Finding
from core_dimorder.graph import aliasing, dtype, is_tensor, reachable
from core_dimorder.graph.drafts import ModuleDraft, ProgramDraft
from core_dimorder.graph.restriding import insert_call
from core_dimorder.rules.splicing import inline
from core_dimorder.rules.tracing import fresh

aten = torch.ops.aten

_REASON = "written out of place, since quantization would lose the write"
# No quantizer knows the functional forms of these writes.
_PLAIN: Any = {
    aten.copy.default: lambda x, new, *_: new.to(x.dtype).expand_as(x).clone(),
    aten.fill.Tensor: lambda x, new: new.to(x.dtype).expand_as(x).clone(),
    aten.fill.Scalar: torch.full_like,
    aten.zero.default: lambda x: torch.full_like(x, 0),
}


def functionalize(model: GraphModule) -> tuple[GraphModule, list[Finding]]:
    """`model`, or a copy of it if any write is at risk."""
    if not any(map(_is_at_risk, model.graph.nodes)):
        return model, []
    draft, findings = ModuleDraft(model), []
    for write in filter(_is_at_risk, list(draft.root.graph.nodes)):
        findings.append(Finding.at(write, rule="functionalize", kind="rewritten", reason=_REASON))
        _take_out_of_place(draft, write)
    return draft.finish(), findings


def with_declared_views(program: ExportedProgram) -> ExportedProgram:
    """Spell out each einsum that is a written view, which functionalization takes for a copy."""
    if not any(map(_is_missed, program.graph.nodes)):
        return program
    draft = ProgramDraft(program)
    for node in filter(_is_missed, list(draft.root.graph.nodes)):
        (x,) = node.all_input_nodes
        with faking(draft.fake_mode):
            traced = make_fx(partial(torch.einsum, node.args[0]))(fresh(x.meta["val"]))
        node.replace_all_uses_with(inline(draft, node, node, traced, [x], []))
        node.graph.erase_node(node)
    return draft.finish()


def _is_missed(node: Node) -> bool:
    """Whether `node` is an einsum with a write on one side of it, and a reader on the other."""
    if node.target is not aten.einsum.default or not aliasing.viewed_by(node):
        return False
    views = set(reachable([node], aliasing.views_of))
    return any(
        (write in views) != (value in views)
        for write in aliasing.writers(node)
        for value in _family(write)
        if write > node and (value.op != "call_function" or _read_after(write, [value]))
    )


def _base(node: Node) -> list[Node]:
    """The value that `node` is a view of, if any."""
    if node.target is getitem:
        return node.all_input_nodes if _base(node.all_input_nodes[0]) else []
    is_opaque = is_control_flow(node) or "unbacked_bindings" in node.meta
    return [] if is_opaque or aliasing.written_by(node) else aliasing.viewed_by(node)[:1]


def _family(write: Node) -> list[Node]:
    """The tensor whose memory `write` changes, and then its views up to there."""
    *_, root = reachable(aliasing.written_by(write), _base)
    return sorted(reachable([root], lambda n: [u for u in n.users if u < write and n in _base(u)]))


def _read_after(write: Node, values: list[Node]) -> list[Node]:
    return [each for each in values if is_tensor(each) and any(u > write for u in each.users)]


def _is_at_risk(write: Node) -> bool:
    if is_control_flow(write) or len(aliasing.written_by(write)) != 1 or not is_tensor(write):
        return False
    root, *views = family = _family(write)
    # This is the one way to write a buffer that torchao and the quantizers know.
    is_usual = write.target is aten.copy_.default and not views
    loses_state = root.op == "get_attr" and not (is_usual and aliasing.writers(root) == [write])
    return dtype(write).is_floating_point and bool(loses_state or _read_after(write, family))


def _take_out_of_place(draft: ModuleDraft, write: Node) -> None:
    """Trace the write with its views, and have all later readers read what that gives."""
    root, *views = _family(write)
    steps = [*views, write]
    stale = list(dict.fromkeys([root, *_read_after(write, steps)]))
    operands = list(dict.fromkeys(n for s in steps for n in s.all_input_nodes if n not in steps))

    def replay(*given: Any) -> list[Tensor]:
        values = dict(zip(operands, given, strict=True))
        for step in steps:
            assert callable(step.target)
            args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)
        return [values[each] for each in stale]

    with faking(draft.fake_mode):
        examples = [fresh(each.meta["val"]) for each in operands]
        traced = make_fx(torch.func.functionalize(replay), _PLAIN)(*examples)
    for write_back in traced.graph.find_nodes(op="call_function", target=aten.copy_.default):
        traced.graph.erase_node(write_back)
    traced.graph.eliminate_dead_code()
    results = inline(draft, write, write, traced, operands, [])
    for old, new in zip(stale, results, strict=True):
        old.replace_all_uses_with(new, lambda user: user > write)
    if root.op != "call_function":
        insert_call(write.graph.output_node(), aten.copy_.default, root, results[0])
    for step in reversed(steps):
        if not step.users:
            step.graph.erase_node(step)
