"""Keep off XNNPACK what it would get wrong, on the routes where no rule has mended it."""

import copy
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import (
    EDGE_BATCH_NORM,
    LAYOUT_CLONE,
    LAYOUT_COPY,
    TAG,
    xnnpack_quantizes_pads,
)
from core_dimorder.findings import Finding
from core_dimorder.graph import (
    arguments,
    has_fractional_scale,
    is_dequantize,
    is_quantize,
    name_of,
    operand,
    operator_of,
    rank,
)
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.layout import xnnpack_faults

aten = torch.ops.aten


def ops_to_not_decompose(given: tuple[Any, Any]) -> tuple[Any, Callable[[Node], bool]]:
    """Stock's answer, less what the gate refuses. ExecuTorch insists that the rest is delegated."""
    operators, is_kept = given
    return operators, lambda node: is_kept(node) and not _fault_alone(node)


def _fault_alone(node: Node) -> str | None:
    """What XNNPACK does wrong with this node, whatever its neighbours are."""
    if name_of(node) in ("avg_pool2d", "max_pool2d") and rank(node) < 4:
        return "cannot lower a pooling without a batch axis"
    return "would ignore its scale_factor" if has_fractional_scale(node) else None


def partition(
    partitioner: Any,
    place: Callable[[Any, ExportedProgram], PartitionResult],
    program: ExportedProgram,
) -> tuple[PartitionResult, list[Finding]]:
    """`place(partitioner, program)`, again and again until it delegates nothing wrong."""
    refused: dict[Node, str] = {}
    configs = partitioner.target_partitioner_configs
    while True:
        # A copy of the partitioner would lose what a user's subclass records.
        partitioner.target_partitioner_configs = {n: _without(refused, configs[n]) for n in configs}
        try:
            result = place(partitioner, program)
        finally:
            partitioner.target_partitioner_configs = configs
        tagged = [node for node in program.graph.nodes if TAG in node.meta]
        found = dict(_faults(tagged)) | xnnpack_faults.wrong_among(program, tagged)
        if found.keys() <= refused.keys():
            break
        refused |= found
        for node in tagged:
            del node.meta[TAG]
    return result, [
        Finding.at(node, rule="gate", kind="refused", reason=f"stays off XNNPACK, which {why}")
        for node, why in refused.items()
        if why
    ]


def _without(refused: Container[Node], config: Any) -> Any:
    result = copy.copy(config)
    result.check_constraints = lambda n, ep: n not in refused and config.check_constraints(n, ep)
    return result


def _faults(tagged: list[Node]) -> Iterator[tuple[Node, str]]:
    """Each delegated node that is at fault, and why. A clone costs little, and gets no finding."""
    for node in tagged:
        given = arguments(node)
        if why := _fault_alone(node):
            yield node, why
        elif node.target == EDGE_BATCH_NORM and _is_grouped_and_transposed(operand(node)):
            yield node, "cannot fold it into a grouped transposed convolution"
        elif name_of(node) == "constant_pad_nd" and is_dequantize(operand(node)):
            leaves_integers = not any(map(is_quantize, node.users))
            if leaves_integers and not given["value"] and xnnpack_quantizes_pads():
                yield node, "does not load a pad between an int8 operator and a float one"
    yield from ((clone, "") for clone in _lost_clones(tagged))


def _is_grouped_and_transposed(node: Node) -> bool:
    given = arguments(node)
    is_convolution = operator_of(node) is aten.convolution.default
    return is_convolution and given["transposed"] and given["groups"] > 1


def _lost_clones(tagged: list[Node]) -> Iterator[Node]:
    """XNNPACK drops clones, and fails if a delegate then returns its input, or one value twice."""
    results: dict[tuple[Node, str], list[Node]] = {}
    for node in tagged:
        tag, source = node.meta[TAG], node
        if all(user.meta.get(TAG) == tag for user in node.users):
            continue
        while _is_dropped(source) and source.meta.get(TAG) == tag:
            source = operand(source)
        results.setdefault((source, tag), []).append(node)
    for (source, tag), same in results.items():
        if len(same) > 1 or source.meta.get(TAG) != tag:
            yield from (clone for clone in same if clone is not source)


def bypass_clones(program: ExportedProgram) -> ExportedProgram:
    """Leave each clone its last reader alone, so that refusing the clone splits no delegate."""
    if not any(_is_dropped(node) and len(node.users) > 1 for node in program.graph.nodes):
        return program
    draft = ProgramDraft(program)
    for clone in filter(_is_dropped, draft.root.graph.nodes):
        for reader in sorted(clone.users)[:-1]:
            reader.replace_input_with(clone, operand(clone))
    return draft.finish()


def _is_dropped(node: Node) -> bool:
    if node.target not in (LAYOUT_CLONE, LAYOUT_COPY):
        return False
    new, old = node.meta["val"], operand(node).meta["val"]
    return bool(new.dtype == old.dtype and new.dim_order() == old.dim_order())
