"""Which operators a lowered program delegates, and what keeps the others on the CPU."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from executorch.exir import memory
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from core_dimorder import Finding
from lowerbench._upstream import schema_name
from lowerbench.checks.macs import macs, nbytes, tensors
from lowerbench.report.format import Delegation, Fallback, Stretch

# The key in `node.meta` under which a target leaves its partitioner's reason.
REASON = "lowerbench_rejection"


class _Cause(NamedTuple):
    operator: str
    reason: str
    file: str
    line: int | None


def describe(program: ExportedProgram, findings: Sequence[Finding], backend: bool) -> Delegation:
    """Inspect the emitted program. Without a `backend`, the CPU is no fallback."""
    steps = [
        node for node in _walk(program.graph_module) if _is_delegate(node) or _is_operator(node)
    ]
    causes = {node: _cause(node, findings) for node in steps if backend and not _is_delegate(node)}
    groups: dict[_Cause, list[Node]] = defaultdict(list)
    for node, cause in causes.items():
        groups[cause].append(node)
    fallbacks = {cause: _fallback(cause, nodes) for cause, nodes in groups.items()}
    ranked = sorted(
        fallbacks,
        key=lambda c: (-fallbacks[c].boundary_bytes, -fallbacks[c].macs, -fallbacks[c].count),
    )
    rank = {cause: position for position, cause in enumerate(ranked)}

    stretches = []
    for delegated, group in itertools.groupby(steps, _is_delegate):
        run = list(group)
        parts = [_delegated_operators(call) for call in run] if delegated else [run]
        stretches += [
            Stretch(
                delegated=delegated,
                operators=len(nodes),
                macs=sum(map(macs, nodes)),
                fallbacks=tuple(sorted({rank[causes[node]] for node in nodes if node in causes})),
            )
            for nodes in parts
        ]
    delegates = [stretch for stretch in stretches if stretch.delegated]
    return Delegation(
        delegates=len(delegates),
        operators=sum(stretch.operators for stretch in stretches),
        delegated_operators=sum(stretch.operators for stretch in delegates),
        macs=sum(stretch.macs for stretch in stretches),
        delegated_macs=sum(stretch.macs for stretch in delegates),
        stretches=tuple(stretches),
        fallbacks=tuple(fallbacks[cause] for cause in ranked),
    )


def _walk(module: GraphModule) -> Iterator[Node]:
    """Every node, with the branches of control flow in place."""
    for node in module.graph.nodes:
        yield node
        if node.op == "get_attr" and isinstance(branch := _attribute(node), GraphModule):
            yield from _walk(branch)


def _attribute(node: Node) -> object:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _delegated_operators(call: Node) -> list[Node]:
    lowered = _attribute(call.all_input_nodes[0])
    program: ExportedProgram = lowered.original_module  # type: ignore[attr-defined]
    return [node for node in _walk(program.graph_module) if _is_operator(node)]


def _is_delegate(node: Node) -> bool:
    return node.target is executorch_call_delegate


def _is_glue(node: Node) -> bool:
    """Whether the node only hands a value on. Quantizing at the program's edge is no fallback."""
    name = schema_name(node).rpartition("::")[2]
    quantizes = node.op == "call_function" and name.startswith(("quantize_per", "dequantize_per"))
    return quantizes or node.target is operator.getitem


def _is_operator(node: Node) -> bool:
    return (
        node.op == "call_function"
        and node.target is not memory.alloc
        and not _is_glue(node)
        and bool(tensors(node))
    )


def _locate(node: Node) -> Finding:
    return Finding.at(node, rule="", kind="refused", reason="")


def _cause(node: Node, findings: Sequence[Finding]) -> _Cause:
    place = _locate(node)
    name = "aten.view_copy" if node.target is memory.view else schema_name(node).replace("::", ".")
    ours = (
        finding.reason
        for finding in findings
        if finding.kind == "refused"
        and finding.operator.startswith(f"{name}.")
        and (finding.module, finding.file, finding.line) == (place.module, place.file, place.line)
    )
    otherwise = (
        "a layout or type copy, which runs outside the delegate"
        if name.startswith("dim_order_ops.")
        else "the partitioner gave no reason"
    )
    reason = next(ours, "") or node.meta.get(REASON) or otherwise
    return _Cause(name, reason, place.file, place.line)


def _fallback(cause: _Cause, nodes: Sequence[Node]) -> Fallback:
    crossing = {value for node in nodes for value in (*_taken(node), *_given(node))}
    return Fallback(
        **cause._asdict(),
        count=len(nodes),
        modules=tuple(dict.fromkeys(filter(None, (_locate(node).module for node in nodes)))),
        boundary_bytes=sum(map(nbytes, crossing)),
        macs=sum(map(macs, nodes)),
    )


def _taken(node: Node) -> Iterator[Node]:
    """The delegates' outputs that `node` reads."""
    for source in filter(_is_glue, node.all_input_nodes):
        if _is_delegate(source.all_input_nodes[0]):
            yield source
        else:
            yield from _taken(source)


def _given(node: Node) -> Iterator[Node]:
    """The delegates' inputs that come from `node`."""
    for user in node.users:
        if _is_delegate(user):
            yield node
        elif _is_glue(user):
            yield from _given(user)
