"""Stock's partitioner, with the rules before it, the gate in it, and safe passes after it."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.apple.coreml import partition as stock
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from executorch.exir.backend.utils import tag_constant_data, tag_mutated_buffer
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder import Context, Finding, Rewrite, RulePartitioner, require_hooks
from core_dimorder.graph import dtype, is_tensor, operator_of
from core_dimorder.movement import MODES, Pad
from coreml_padfix import gate
from coreml_padfix._upstream import OpOverload, StockSupport
from coreml_padfix.pipeline import safe_specs
from coreml_padfix.prepare import bound_for_cpu, is_skipped, prepare
from coreml_padfix.rules import RULES
from coreml_padfix.rules.sizes import python_function

_TAG = "delegation_tag"
_REMEDY = (
    "Lower with to_edge_transform_and_lower and coreml_padfix's partitioner, "
    "or apply coreml_padfix.RULES before to_edge"
)
_TIED = (
    "it takes or gives a value that cannot enter or leave a delegate, "
    "such as a number, a byte tensor, an empty one, or one of a computed size"
)


class CoreMLPartitioner(RulePartitioner, stock.CoreMLPartitioner):  # type: ignore[misc]
    """ExecuTorch's `CoreMLPartitioner`, with the same arguments, for which every pad is legal.

    It also takes `rules=`, your own rules, which run before the package's. `findings` tells what
    happened to the latest model. An operator that cannot be made legal stays off Core ML with a
    warning, or with `lower_full_graph=True` raises NotImplementedError, as stock does.
    """

    RULES = RULES

    @functools.wraps(stock.CoreMLPartitioner.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        require_hooks(stock.CoreMLPartitioner, "ops_to_not_decompose")
        super().__init__(**options)

    @property
    def _target(self) -> object:
        specs = self.delegation_spec.compile_specs
        return CoreMLBackend.min_deployment_target_from_compile_specs(specs)

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        return prepare(program, self, self.skip_ops_for_coreml_delegation, self._target)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        operators, node_filter = super().ops_to_not_decompose(ep)
        if ep.dialect == "EDGE":
            # ExecuTorch asks again after lowering, and would object to a size read on the CPU.
            return [], node_filter
        # An operator stays whole at all its calls or at none, and only core ones have kernels.
        on_the_cpu = {operator_of(node) for node in bound_for_cpu(ep, self._gated(ep))}
        kept = [op for op in operators if op not in on_the_cpu or torch.Tag.core in op.tags]
        kept += [op for op in on_the_cpu if op in MODES and torch.Tag.core in op.tags]
        return kept, node_filter

    def place(self, program: ExportedProgram) -> PartitionResult:
        supported = self._supported(program)
        partitions = gate.partitions(program, supported)
        self._report_followers(program, supported.difference(*partitions))
        tags = {}
        for key, nodes in enumerate(partitions):
            tag = f"tag{key}"
            for node in nodes:
                node.meta[_TAG] = tag
            specs, findings = safe_specs(nodes, self.delegation_spec.compile_specs)
            tags[tag] = DelegationSpec(self.delegation_spec.backend_id, specs)
            self.report(findings)
        if self.take_over_constant_data:
            tag_constant_data(program)
        if self.take_over_mutable_buffer:
            self._take_over_state(program)
        return PartitionResult(tagged_exported_program=program, partition_tags=tags)

    def _take_over_state(self, program: ExportedProgram) -> None:
        """Stock's choice of buffers, less those that Core ML would get wrong."""
        tag_mutated_buffer(program)
        signature, specs = program.graph_signature, self.delegation_spec.compile_specs
        for node in program.graph.find_nodes(op="placeholder"):
            name = signature.inputs_to_buffers.get(node.name)
            if name not in signature.buffers_to_mutate.values() or _TAG not in node.meta:
                continue
            start = "Core ML's states start at zero" if name in self.initialized else None
            if why := gate.why_no_state(dtype(node), specs) or start:
                del node.meta[_TAG]
                self.report([gate.finding(node, f"{why}, so ExecuTorch holds {name}", "notice")])

    def _gated(self, program: ExportedProgram) -> dict[Node, Finding]:
        """What the rules object to. They have reported what they refused, and that is pinned."""
        context, gated = Context.of(program, self._target), {}
        for node in program.graph.nodes:
            if gate.is_pinned(node) or is_skipped(node.target, self.skip_ops_for_coreml_delegation):
                continue
            if isinstance(answer := gate.objection(node, context), Rewrite):
                gated[node] = gate.finding(node, f"it needs a rule ({answer.reason}). {_REMEDY}")
            elif answer:
                gated[node] = Finding.at(node, rule="gate", kind="refused", reason=answer.reason)
        return gated

    def _supported(self, program: ExportedProgram) -> set[Node]:
        self.report((gated := self._gated(program)).values())
        skipped = self.skip_ops_for_coreml_delegation
        support = StockSupport(skipped, self.lower_full_graph, log=True)
        # Stock also takes `get_attr`, and so parts control flow from its branches.
        calls = [n for n in program.graph.nodes if n.op == "call_function"]
        allowed = [n for n in calls if n not in gated and not gate.is_pinned(n)]
        return {n for n in allowed if python_function(n) or support.is_node_supported({}, n)}

    def _report_followers(self, program: ExportedProgram, followers: set[Node]) -> None:
        """Report the supported nodes that had to follow others to the CPU."""
        nodes = [node for node in program.graph.nodes if node in followers]
        if stranded := next(filter(python_function, nodes), None):
            place = Finding.at(stranded, rule="gate", kind="refused", reason=_TIED)
            raise NotImplementedError(
                f"This part of a pad's amount can run only on Core ML, but:\n{place}. Export with "
                "static shapes, or replace the operators that Core ML does not support."
            )
        for node in filter(is_tensor, nodes):
            self.report([gate.finding(node, _TIED, "refused" if Pad.of(node) else "notice")])

    def report(self, findings: Iterable[Finding]) -> None:
        optional = {rule.name for rule in self.rules if rule.is_optional}
        for finding in findings:
            super().report([finding])
            if finding.kind != "refused" or finding.rule in optional:
                continue
            if self.lower_full_graph:
                raise NotImplementedError(f"lower_full_graph=True, but:\n{finding}")
            warnings.warn(str(finding), stacklevel=2)
