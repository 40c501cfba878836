"""Decide, node by node, what Core ML gets. What it would refuse or get wrong stays off it."""

import operator
from collections.abc import Iterable
from typing import Literal

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from core_dimorder import Context, Finding, Refusal, Rewrite
from core_dimorder.graph import is_tensor, operator_of, rank, reachable
from coreml_padfix._upstream import LAYOUT_CLONE
from coreml_padfix.limits import ARGUMENT_TYPES, BYTES, MAX_RANK, is_empty
from coreml_padfix.rules import FOR_LEGALITY
from coreml_padfix.rules.repair import kept_out
from coreml_padfix.rules.sizes import is_number

aten = torch.ops.aten

_LAYOUT = (aten.view_copy.default, aten.permute_copy.default, aten.clone.default, LAYOUT_CLONE)
_PINNED = "coreml_padfix.pinned"


def finding(node: Node, obstacle: str, kind: Literal["refused", "notice"] = "refused") -> Finding:
    return Finding.at(node, rule="gate", kind=kind, reason=kept_out(node, obstacle))


def pin(node: Node) -> None:
    """Keep `node` on the CPU, and all that it becomes: PyTorch hands `custom` on to the pieces."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _PINNED: True}


def is_pinned(node: Node) -> bool:
    return _PINNED in node.meta.get("custom", {})


def objection(node: Node, context: Context) -> Rewrite | Refusal | None:
    """A rule's repair or refusal of `node`. Core ML must not get such a node as it stands."""
    answers = (rule.check(node, context) for rule in FOR_LEGALITY if rule.matches(node))
    return next(filter(None, answers), None)


def with_followers(program: ExportedProgram, on_the_cpu: Iterable[Node]) -> set[Node]:
    """`on_the_cpu`, and each node that shares with them a value that no delegate can pass."""

    def tied_to(node: Node) -> list[Node]:
        tied = [operand for operand in node.all_input_nodes if not _can_leave(operand)]
        is_stuck = not _can_enter(node, program)
        tied += [user for user in node.users if is_stuck or user.target is operator.getitem]
        return [other for other in tied if other.op == "call_function"]

    return set(reachable(on_the_cpu, tied_to))


def why_no_state(dtype: torch.dtype, specs: list[CompileSpec]) -> str | None:
    """Why a buffer of `dtype` that the model writes cannot be a state of Core ML's."""
    target = CoreMLBackend.min_deployment_target_from_compile_specs(specs)
    if target is None or target < ct.target.iOS18:
        return "Core ML has states only from iOS 18"
    precision = CoreMLBackend.model_compute_precision_from_compile_specs(specs)
    if dtype == torch.float16 or (dtype.is_floating_point and precision == ct.precision.FLOAT16):
        return None
    return f"Core ML's states are fp16, which would round this {dtype}"


def ends(program: ExportedProgram) -> set[Node]:
    """The program's inputs, and those of its outputs that no delegate can return."""
    # Weights go into the delegate as constants, so the limits on inputs do not apply to them.
    inputs = set(program.graph_signature.user_inputs)
    outputs = program.graph.output_node().all_input_nodes
    stuck = {node for node in outputs if not _can_leave(node)}
    return stuck | {node for node in program.graph.nodes if node.name in inputs}


def _can_leave(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return value.dim() <= MAX_RANK and value.dtype in ARGUMENT_TYPES and not is_empty(value)
    return not is_number(node)


def _computes_above_max_rank(node: Node) -> bool:
    """coremltools can remove only views, permutes and clones of such a tensor."""
    is_deep = any(is_tensor(n) and rank(n) > MAX_RANK for n in (node, *node.all_input_nodes))
    return is_deep and operator_of(node) not in _LAYOUT


def _can_enter(node: Node, program: ExportedProgram) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return _can_leave(node)
    # coremltools declares a dynamic size by its range, which only the size of an input has.
    declared = all(
        size.isdigit() or size in map(str, program.range_constraints)
        for size in map(str, value.shape)
    )
    return declared and _can_leave(node) and value.dtype not in BYTES


def partitions(program: ExportedProgram, supported: set[Node]) -> list[list[Node]]:
    """The largest delegates that can be made of `supported`, with only legal values between."""
    calls = {node for node in program.graph.nodes if node.op == "call_function"}
    # Before ExecuTorch 1.6, stock also takes what computes above rank 5, and then fails on it.
    too_deep = {node for node in calls if _computes_above_max_rank(node)}
    excluded = ends(program) | too_deep | (calls - supported)
    while True:
        excluded = with_followers(program, excluded)
        result = _largest_partitions(program, supported - excluded)
        home = {node: key for key, members in enumerate(result) for node in members}
        # Two delegates can be joined by such a value as well.
        cut_off = {
            user
            for node in home
            for user in node.users
            if home.get(user, home[node]) != home[node] and not _can_enter(node, program)
        }
        if cut_off <= excluded:
            return result
        excluded |= cut_off


def _largest_partitions(program: ExportedProgram, supported: set[Node]) -> list[list[Node]]:
    support = create_op_support(lambda submodules, node: node in supported)
    partitioner = CapabilityBasedPartitioner(
        program.graph_module, support, allows_single_node_partition=True
    )
    return [list(partition.nodes) for partition in partitioner.propose_partitions()]
