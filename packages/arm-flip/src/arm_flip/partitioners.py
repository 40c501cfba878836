"""Stock's partitioners, with flips rewritten, delegated on every target, and reported."""

import copy
from typing import Any

from executorch.backends.arm import ethosu, vgf
from executorch.backends.arm.operators.node_visitor import NodeVisitor
from executorch.backends.arm.tosa import TosaSpecification
from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from arm_flip._upstream import SupportHook, arm_pass_manager, arm_passes
from arm_flip.edge_activations import mark_activations
from arm_flip.lowering.passes import SUCCESSORS, install
from arm_flip.lowering.target import META_KEY, Target
from arm_flip.rules import RULES
from arm_flip.support import FlipSupport, Rejections, why_on_cpu
from core_dimorder import Finding, RulePartitioner, apply_rules, require_hooks
from core_dimorder.graph import all_nodes
from core_dimorder.movement.flips import is_flip


class TOSAPartitioner(RulePartitioner, SupportHook):
    """Takes the arguments of ExecuTorch's `TOSAPartitioner` and `rules=`, and stands in for it."""

    RULES = RULES

    def __init__(self, compile_spec: Any, *args: Any, **kwargs: Any) -> None:
        require_hooks(NodeVisitor, "define_node", "serialize")
        require_hooks(arm_pass_manager, "register_pass_insertions_before")
        require_hooks(arm_passes, *SUCCESSORS.values())
        super().__init__(compile_spec, *args, **kwargs)
        self._reasons: dict[Node, str] = {}

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        return apply_rules(program, self.rules, target=self.tosa_spec, keep_output_strides=False)

    def place(self, program: ExportedProgram) -> PartitionResult:
        result = super().place(program)
        flips = filter(is_flip, all_nodes(result.tagged_exported_program.graph_module))
        self.report([self._place(flip, result) for flip in flips])
        self.report(mark_activations(result))
        self._reasons.clear()
        return result

    def _place(self, flip: Node, result: PartitionResult) -> Finding:
        """Mark `flip` for our passes if it is delegated, and say where it runs."""
        if flip.meta.get("delegation_tag") not in result.partition_tags:
            reason = why_on_cpu(flip, self.tosa_spec, self._reasons.get(flip))
            return Finding.at(flip, rule="delegate-flip", kind="refused", reason=reason)
        install()
        flip.meta[META_KEY] = Target(self.tosa_spec.is_U55_subset, self._vela_flags())
        reason = "delegated as TOSA REVERSE, in the layout that costs least"
        return Finding.at(flip, rule="delegate-flip", kind="rewritten", reason=reason)

    def _vela_flags(self) -> tuple[str, ...]:
        is_ethos_u = isinstance(self.compile_spec, ethosu.EthosUCompileSpec)
        return tuple(self.compile_spec.compiler_flags) if is_ethos_u else ()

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
        return FlipSupport(self.tosa_spec, stock, any_axes, rejections)


class EthosUPartitioner(TOSAPartitioner, ethosu.EthosUPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUPartitioner`, and stands wherever it does."""


class VgfPartitioner(TOSAPartitioner, vgf.VgfPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfPartitioner`, and stands wherever it does."""
