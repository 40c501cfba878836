"""Stock's partitioner, with the rules before it, the gate in it, and safe passes after it."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.apple.coreml import partition as stock
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from executorch.exir.backend.utils import tag_constant_data, tag_mutated_buffer
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder import Finding, require_hooks
from coreml_padfix import gate
from coreml_padfix._upstream import OpOverload, StockSupport, aten_target
from coreml_padfix.pads import MODES, Pad
from coreml_padfix.passes import safe_specs
from coreml_padfix.prepare import bound_for_cpu, is_skipped, prepare
from coreml_padfix.rules.padding import DECOMPOSE_PAD, on_cpu
from coreml_padfix.rules.sizes import python_function

_TIED = (
    "it shares with the CPU a value that a delegate cannot take or return, "
    "such as a number, a byte tensor, or a tensor of a computed size"
)


class CoreMLPartitioner(stock.CoreMLPartitioner):  # type: ignore[misc]
    """ExecuTorch's `CoreMLPartitioner`, with the same arguments, for which every pad is legal.

    `findings` tells what happened to the latest model, in all its methods. A pad that cannot be
    made legal runs on the CPU and gives a warning. With `lower_full_graph=True` it raises
    NotImplementedError, as any other unsupported operator does.
    """

    @functools.wraps(stock.CoreMLPartitioner.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        require_hooks(
            stock.CoreMLPartitioner,
            "transform_for_pre_decomposition",
            "ops_to_not_decompose",
            "partition",
        )
        super().__init__(**options)
        self.findings: list[Finding] = []
        self._lowering = object()

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        self._begin()
        program: ExportedProgram = super().transform_for_pre_decomposition(exported_program)
        if program.dialect != "EDGE":
            program, findings = prepare(program, self.skip_ops_for_coreml_delegation)
            self._report(findings)
        return program

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        operators, node_filter = super().ops_to_not_decompose(ep)
        if ep.dialect == "EDGE":
            # ExecuTorch asks again after lowering, and would object to a size read on the CPU.
            return [], node_filter
        # An operator stays whole at all its calls or at none, and only core ones have kernels.
        on_the_cpu = {aten_target(node) for node in bound_for_cpu(ep)}
        kept = [op for op in operators if op not in on_the_cpu or torch.Tag.core in op.tags]
        kept += [op for op in on_the_cpu if op in MODES and torch.Tag.core in op.tags]
        return kept, node_filter

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self._begin()
        supported = self._supported(exported_program)
        partitions = gate.partitions(exported_program, supported)
        self._report_followers(exported_program, supported.difference(*partitions))
        tags = {}
        for key, nodes in enumerate(partitions):
            tag = f"tag{key}"
            for node in nodes:
                node.meta["delegation_tag"] = tag
            specs, findings = safe_specs(nodes, self.delegation_spec.compile_specs)
            tags[tag] = DelegationSpec(self.delegation_spec.backend_id, specs)
            self._report(findings)
        if self.take_over_constant_data:
            tag_constant_data(exported_program)
        if self.take_over_mutable_buffer:
            tag_mutated_buffer(exported_program)
        return PartitionResult(tagged_exported_program=exported_program, partition_tags=tags)

    def _supported(self, program: ExportedProgram) -> set[Node]:
        skipped = self.skip_ops_for_coreml_delegation
        gated = {
            node: why
            for node in program.graph.nodes
            if not is_skipped(node.target, skipped) and (why := gate.why_gated(node))
        }
        # The rules have already reported the pads that they refused.
        known = {
            _place(finding)
            for finding in self.findings
            if finding.kind == "refused" and finding.rule == DECOMPOSE_PAD.name
        }
        refusals = [gate.refusal(node, reason) for node, reason in gated.items()]
        self._report(finding for finding in refusals if _place(finding) not in known)
        support = StockSupport(skipped, self.lower_full_graph, log=True)
        # Stock also takes `get_attr`, and so parts control flow from its branches.
        return {
            node
            for node in program.graph.nodes
            if node.op == "call_function"
            and node not in gated
            and (python_function(node) or support.is_node_supported({}, node))
        }

    def _report_followers(self, program: ExportedProgram, followers: set[Node]) -> None:
        """Report the supported nodes that had to follow others to the CPU."""
        nodes = [node for node in program.graph.nodes if node in followers]
        if stranded := next(filter(python_function, nodes), None):
            reason = f"this part of a pad's amount can run only on Core ML, but {_TIED}"
            raise NotImplementedError(
                f"{gate.refusal(stranded, reason)}. Export with "
                "static shapes, or replace the operators that Core ML does not support."
            )
        pads = [pad for node in nodes if (pad := Pad.of(node))]
        self._report(gate.refusal(pad.node, on_cpu(pad, _TIED)) for pad in pads)
        others = [
            node
            for node in nodes
            if isinstance(node.meta.get("val"), torch.Tensor) and not Pad.of(node)
        ]
        reason = f"runs on the CPU: {_TIED}"
        self._report(Finding.at(node, rule="gate", kind="notice", reason=reason) for node in others)

    def _begin(self) -> None:
        if (lowering := _current_lowering()) is not self._lowering:
            self._lowering, self.findings = lowering, []

    def _report(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            if finding.kind != "refused":
                continue
            if self.lower_full_graph:
                raise NotImplementedError(f"lower_full_graph=True, but:\n{finding}")
            warnings.warn(str(finding), stacklevel=2)


def _place(finding: Finding) -> tuple[object, ...]:
    return finding.module, finding.file, finding.line


def _current_lowering() -> object:
    """An object that is the same for every call that one lowering makes, and new for the next.

    ExecuTorch calls a partitioner once for each method, and never says where a model ends. So
    the object lives among the locals of the outermost call into ExecuTorch, and dies with them.
    """
    frame, scope = inspect.currentframe(), {}
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("executorch.exir."):
            scope = frame.f_locals
        frame = frame.f_back
    return scope.setdefault("coreml_padfix lowering", object())
