"""Which operators a lowered program delegates, and what keeps the others on the CPU."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from executorch.exir import memory
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from core_dimorder import Finding
from core_dimorder.graph import is_dequantize, is_quantize, operand, reachable
from lowerbench._upstream import schema_name
from lowerbench.inspection.macs import macs, nbytes, tensors
from lowerbench.inspection.places import locate
from lowerbench.inspection.pte import Pte
from lowerbench.inspection.reasons import REASON
from lowerbench.inspection.signature import BUILT_IN
from lowerbench.report.format import Delegation, Fallback, Stretch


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
    on_cpu = [node for node in steps if backend and not _is_delegate(node)]
    causes = {node: _cause(node, findings) for node in on_cpu}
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


def describe_file(pte: Pte) -> Delegation:
    """A file does not tell how many operators a delegate stands for, nor why others stay out."""
    backends = tuple(call.backend for call in pte.delegate_calls.values())
    names = (name for name, _ in pte.kernel_calls.values() if not name.startswith(BUILT_IN))
    counts = Counter(name.replace("::", ".") for name in names if "quantize_per_" not in name)
    fallbacks = (Fallback(operator=name, reason="", count=n) for name, n in counts.most_common())
    return Delegation(
        delegates=len(backends),
        operators=counts.total(),
        delegated_operators=0,
        fallbacks=tuple(fallbacks) if backends else (),
        backends=backends,
    )


def _walk(module: GraphModule) -> Iterator[Node]:
    """Every node, with the branches of control flow in place."""
    for node in module.graph.nodes:
        yield node
        if node.op == "get_attr" and isinstance(branch := _attribute(node), GraphModule):
            yield from _walk(branch)


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _delegated_operators(call: Node) -> list[Node]:
    program = _attribute(call.all_input_nodes[0]).original_module
    return [node for node in _walk(program.graph_module) if _is_operator(node)]


def _is_delegate(node: Node) -> bool:
    return node.target is executorch_call_delegate


def _is_glue(node: Node) -> bool:
    """Whether the node only hands a value on. Quantizing at the program's edge is no fallback."""
    return is_quantize(node) or is_dequantize(node) or node.target is operator.getitem


def _is_operator(node: Node) -> bool:
    return (
        node.op == "call_function"
        and node.target is not memory.alloc
        and not _is_glue(node)
        and bool(tensors(node))
    )


def _cause(node: Node, findings: Sequence[Finding]) -> _Cause:
    place = locate(node)
    name = "aten.view_copy" if node.target is memory.view else schema_name(node).replace("::", ".")
    here = [
        finding
        for finding in findings
        if finding.kind in ("refused", "notice")
        and (finding.module, finding.file, finding.line) == (place.module, place.file, place.line)
    ]
    reasons = (
        *(f.reason for f in here if f.kind == "refused" and f.operator.startswith(f"{name}.")),
        node.meta.get(REASON),
        "a layout or type copy, which runs outside the delegate" * name.startswith("dim_order_ops"),
        "it writes back state or an input, which only the CPU can" * (name == "aten.copy_"),
        # The node may be one of the pieces of an operator that was kept off the delegate.
        *(f.reason for f in here if f.file or f.module or f.operator.startswith(f"{name}.")),
    )
    reason = next(filter(None, reasons), "the partitioner gave no reason")
    return _Cause(name, reason, place.file, place.line)


def _fallback(cause: _Cause, nodes: Sequence[Node]) -> Fallback:
    crossing = {value for node in nodes for value in (*_taken(node), *_given(node))}
    return Fallback(
        **cause._asdict(),
        count=len(nodes),
        modules=tuple(dict.fromkeys(filter(None, (locate(node).module for node in nodes)))),
        boundary_bytes=sum(map(nbytes, crossing)),
        macs=sum(map(macs, nodes)),
    )


def _taken(node: Node) -> Iterator[Node]:
    """The delegates' outputs that `node` reads."""
    sources = reachable([node], lambda one: filter(_is_glue, one.all_input_nodes))
    return (one for one in sources if _is_glue(one) and _is_delegate(operand(one)))


def _given(node: Node) -> Iterator[Node]:
    """The delegates' inputs that come from `node`."""
    results = reachable([node], lambda one: filter(_is_glue, one.users))
    return (one for one in results if any(map(_is_delegate, one.users)))
