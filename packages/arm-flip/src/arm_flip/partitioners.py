"""Stock's partitioners, with flips rewritten, delegated on every target, and reported."""

import copy
from typing import Any

from executorch.backends.arm import ethosu, vgf
from executorch.backends.arm.operators.node_visitor import NodeVisitor
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.tosa import partitioner as tosa
from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from arm_flip._upstream import arm_pass_manager, arm_passes
from arm_flip.lowering.passes import SUCCESSORS, install
from arm_flip.lowering.target import META_KEY, Target
from arm_flip.nodes import all_nodes, is_flip
from arm_flip.rules import RULES, rewrite
from arm_flip.support import FlipSupport, Rejections, why_on_cpu
from core_dimorder import Finding, require_hooks


class TOSAPartitioner(tosa.TOSAPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `TOSAPartitioner`, and stands wherever it does."""

    def __init__(self, compile_spec: Any, *args: Any, **kwargs: Any) -> None:
        hooks = ("transform_for_pre_decomposition", "_create_operator_support", "partition")
        require_hooks(tosa.TOSAPartitioner, *hooks)
        require_hooks(NodeVisitor, "define_node", "serialize")
        require_hooks(arm_pass_manager, "register_pass_insertions_before")
        require_hooks(arm_passes, *SUCCESSORS.values())
        super().__init__(compile_spec, *args, **kwargs)
        # One entry for each method. Lowering transforms them all, and then partitions them all.
        self._transformed: list[list[Finding]] = []
        self._partitioned: list[list[Finding]] = []
        self._reasons: dict[Node, str] = {}

    @property
    def findings(self) -> list[Finding]:
        """What happened to the flips of the latest model, in all its methods."""
        # Earlier entries are left from a lowering that failed before it was partitioned.
        transformed = self._transformed[-len(self._partitioned) :]
        return [finding for method in (*transformed, *self._partitioned) for finding in method]

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        if self._partitioned:
            self._transformed, self._partitioned = [], []
        program, findings = rewrite(exported_program, RULES, self.tosa_spec)
        self._transformed.append(findings)
        result: ExportedProgram = super().transform_for_pre_decomposition(program)
        return result

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if len(self._partitioned) >= len(self._transformed):  # `to_backend`, which transforms none
            self._transformed, self._partitioned = [], []
        result = super().partition(exported_program)
        flips = filter(is_flip, all_nodes(result.tagged_exported_program.graph_module))
        self._partitioned.append([self._place(flip, result) for flip in flips])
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

    def _create_operator_support(
        self, containing_program: ExportedProgram, reporter: WhyNoPartitionReporter
    ) -> OperatorSupportBase:
        rejections = Rejections(reporter, self._reasons)
        unrestricted = copy.copy(self)
        spec = str(self.tosa_spec).replace("+u55", "")
        unrestricted.tosa_spec = TosaSpecification.create_from_string(spec)
        stock, any_axes = (
            super(TOSAPartitioner, each)._create_operator_support(containing_program, rejections)
            for each in (self, unrestricted)
        )
        return FlipSupport(self.tosa_spec, stock, any_axes, rejections)


class EthosUPartitioner(TOSAPartitioner, ethosu.EthosUPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUPartitioner`, and stands wherever it does."""


class VgfPartitioner(TOSAPartitioner, vgf.VgfPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfPartitioner`, and stands wherever it does."""
