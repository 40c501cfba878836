"""Stock's partitioners, with the movement of data rewritten, delegated and reported."""

import copy
import math
import numbers
from dataclasses import replace
from typing import Any

from executorch.backends.arm import ethosu, vgf
from executorch.backends.arm.operators.node_visitor import NodeVisitor
from executorch.backends.arm.tosa import TosaSpecification
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from arm_flip._upstream import SupportHook, exir_ops
from arm_flip.activations import KEPT, needed_qparams
from arm_flip.defaults import spell_out_defaults
from arm_flip.passes import install, require_places
from arm_flip.rules import RULES
from arm_flip.support import Rejections, Support, is_conv3d, why_on_cpu, why_wrong
from arm_flip.target import MAX_SRAM_GROWTH, Target
from arm_flip.tosa.marks import claim, leave_mark
from core_dimorder import Context, Finding, RulePartitioner, require_hooks
from core_dimorder.graph import all_nodes, is_flip, operator_of

# On a program's output node, where it survives `to_edge`: delegate no more than stock would.
_TAKES_NO_MORE = "arm_flip.takes_no_more"


class TOSAPartitioner(RulePartitioner, SupportHook):
    """Takes the arguments of ExecuTorch's `TOSAPartitioner` and `rules=`, and stands in for it.

    On an Ethos-U, a faster rewrite may raise a delegate's SRAM by the share `max_sram_growth`.
    """

    RULES = RULES

    def __init__(
        self, compile_spec: Any, *args: Any, max_sram_growth: float = MAX_SRAM_GROWTH, **kwargs: Any
    ) -> None:
        if not isinstance(max_sram_growth, numbers.Real) or not max_sram_growth >= 0:
            raise ValueError(
                "max_sram_growth is a share of at least 0, such as 0.5 for half as much again, "
                f"or math.inf for no limit. Got {max_sram_growth!r}."
            )
        require_hooks(NodeVisitor, "define_node", "serialize")
        require_places()
        super().__init__(compile_spec, *args, **kwargs)
        self.max_sram_growth: float = float(max_sram_growth)
        self._reasons: dict[Node, str] = {}
        self._spare: float = 0

    @property
    def _target(self) -> Target:
        return Target.of(self.compile_spec, self.max_sram_growth)

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        rewritten, findings = self.apply(program, self.rules, self._target)
        self._spare = self.spare_bytes(rewritten)
        if not self._may_break_the_scratch_limit(rewritten, findings) or self._lowers(rewritten):
            return rewritten, findings
        users_own = self.rules[: len(self.rules) - len(self.RULES)]
        rewritten, findings = self.apply(program, users_own, self._target)
        output = rewritten.graph.output_node()
        output.meta["custom"] = {**output.meta.get("custom", {}), _TAKES_NO_MORE: True}
        reason = "delegated as on stock: with arm-flip's rules it does not fit max_scratch_size"
        refusal = Finding.at(output, rule="memory-limit", kind="refused", reason=reason)
        return rewritten, [*findings, refusal]

    def _may_break_the_scratch_limit(
        self, program: ExportedProgram, findings: list[Finding]
    ) -> bool:
        """Work that leaves the CPU needs scratch, and no pass can give it back afterwards."""
        if math.isinf(self._target.max_scratch):
            return False
        nodes = all_nodes(program.graph_module) if self.tosa_spec.is_U55_subset else ()
        takes_more = any(is_flip(node) or is_conv3d(node) for node in nodes)
        return takes_more or any(finding.kind == "rewritten" for finding in findings)

    def _lowers(self, program: ExportedProgram) -> bool:
        trial = _Trial(
            self.compile_spec, self.additional_checks, max_sram_growth=self.max_sram_growth
        )
        try:
            config = EdgeCompileConfig(_check_ir_validity=False)
            to_edge_transform_and_lower(program, partitioner=[trial], compile_config=config)
        except RuntimeError:
            return False
        return True

    def place(self, program: ExportedProgram) -> PartitionResult:
        nodes = list(all_nodes(program.graph_module))
        given = {node: (node.target, node.args) for node in nodes}
        spell_out_defaults(nodes)
        # Stock refuses a layer whose ReLU6 it cannot drop, but not one with a ReLU. We keep both.
        for node in filter(needed_qparams, nodes):
            node.target, node.args = exir_ops.edge.aten.relu.default, node.args[:1]
        result = super().place(program)
        spare = self._spare if self.rules_ran else self.spare_bytes(program)
        target = replace(self._target, max_flash_growth=spare / (len(result.partition_tags) or 1))
        for node in nodes:  # A partitioner may not change the graph.
            node.target, node.args = given[node]
        for node in all_nodes(result.tagged_exported_program.graph_module):
            is_delegated = node.meta.get("delegation_tag") in result.partition_tags
            if is_flip(node) and not self.only_gates:
                self.report([self._placement(node, is_delegated=is_delegated)])
            elif fault := why_wrong(node, target):
                reason = f"stays on the CPU: {fault}"
                self.report([Finding.at(node, rule="gate", kind="refused", reason=reason)])
            elif is_delegated and is_conv3d(node) and self.tosa_spec.is_U55_subset:
                reason = "delegated as 2-D convolutions"
                self.report([Finding.at(node, rule="conv3d", kind="rewritten", reason=reason)])
            elif is_delegated and needed_qparams(node):
                kept = Finding.at(node, rule="keep-activation", kind="rewritten", reason=KEPT)
                self.report([kept])
            if is_delegated and self.only_gates:
                claim(node)
            elif is_delegated and operator_of(node):
                leave_mark(node, target, self.findings)
        if result.partition_tags:
            install()
        self._reasons.clear()
        return result

    def _placement(self, flip: Node, *, is_delegated: bool) -> Finding:
        if not is_delegated:
            reason = why_on_cpu(flip, self.tosa_spec, self._reasons.get(flip))
            return Finding.at(flip, rule="delegate-flip", kind="refused", reason=reason)
        reason = "delegated as TOSA REVERSE"
        return Finding.at(flip, rule="delegate-flip", kind="rewritten", reason=reason)

    def operator_support(
        self, program: ExportedProgram, reporter: WhyNoPartitionReporter
    ) -> OperatorSupportBase:
        rejections = Rejections(reporter, self._reasons)
        unrestricted = copy.copy(self)
        spec = str(self.tosa_spec).replace("+u55", "")
        unrestricted.tosa_spec = TosaSpecification.create_from_string(spec)
        stock, any_axes = (
            SupportHook.operator_support(each, program, rejections) for each in (self, unrestricted)
        )
        if self.only_gates or _TAKES_NO_MORE in program.graph.output_node().meta.get("custom", {}):
            any_axes = stock
        return Support(self._target, Context.of(program), stock, any_axes, rejections)


class EthosUPartitioner(TOSAPartitioner, ethosu.EthosUPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUPartitioner`, and stands wherever it does."""


class VgfPartitioner(TOSAPartitioner, vgf.VgfPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfPartitioner`, and stands wherever it does."""


class _Trial(EthosUPartitioner):
    """Lowers a copy of a program whose rules have been applied, to see whether it fits."""

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        self._spare = self.spare_bytes(program)
        return self.apply(program, ())
