"""Stock's partitioner, after rules that turn slow CPU kernels into XNNPACK's operators."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from executorch.backends.xnnpack.partition import xnnpack_partitioner as stock
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from core_dimorder.findings import Finding
from core_dimorder.graph import (
    all_nodes,
    arguments,
    is_dequantize,
    is_static,
    operand,
    operator_of,
    qparams_of,
    shape,
    shared_qparams,
    tensor_of,
)
from core_dimorder.layout import xnnpack_gate
from core_dimorder.layout.strides import Layout, declared_layout
from core_dimorder.layout.xnnpack_faults import stores
from core_dimorder.rules.bases import RulePartitioner
from core_dimorder.xnnpack.rules import FOR_NUMBERS, FOR_SPEED
from core_dimorder.xnnpack.rules.forecasts import Cpu, can_slice


class XnnpackPartitioner(RulePartitioner, stock.XnnpackPartitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `XnnpackPartitioner`, and stands wherever it does.

    `cpu` is the kind of CPU to tune for, where a rule helps one kind and hurts another. The default
    is safe on every Arm core, with or without SME. The program runs on any CPU either way.
    `RulePartitioner` has the other options.
    """

    RULES = (*FOR_SPEED, *FOR_NUMBERS)

    def __init__(self, *args: Any, cpu: Cpu = "arm", **kwargs: Any) -> None:
        if cpu not in get_args(Cpu):
            raise ValueError(f"cpu is one of {', '.join(map(repr, get_args(Cpu)))}. Got {cpu!r}.")
        super().__init__(*args, **kwargs)
        self.cpu = cpu

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        reason = self._restriction() or _obstacle(program)
        left_out = FOR_SPEED if reason else ()
        if self.is_fallback:  # The gate stands in for the rules for numbers.
            reason, left_out = "another backend comes first, and would get their work", self.RULES
        rules = [rule for rule in self.rules if rule not in left_out]
        program, findings = self.apply(program, rules, self.cpu)
        if reason is None:
            return program, findings
        reason = f"lowered without the rules for speed: {reason}"
        output = program.graph.output_node()
        return program, [
            *findings,
            Finding.at(output, rule="xnnpack", kind="notice", reason=reason),
        ]

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool]]:
        return xnnpack_gate.ops_to_not_decompose(super().ops_to_not_decompose(ep))

    def place(self, program: ExportedProgram) -> PartitionResult:
        result, findings = xnnpack_gate.partition(self, RulePartitioner.place, program)
        self.report(findings)
        return result

    def get_matched_nodes_from_configs(self, ep: ExportedProgram) -> list[list[Node]]:
        """The groups that stock would delegate, and dynamic slices."""
        groups: list[list[Node]] = super().get_matched_nodes_from_configs(ep)
        taken = {node for group in groups for node in group}
        if self._restriction() is None:
            config = self.target_partitioner_configs["slice_copy.Tensor"]
            for node in filter(_is_dynamic_slice, ep.graph.nodes):
                has_neighbour = not taken.isdisjoint([operand(node), *node.users])
                if has_neighbour and config.check_common_constraints(node, ep):
                    groups.append(config.get_node_and_deps(node, ep))
        return groups

    def _stock_stores(self, buffer: Node) -> bool:
        return all(stores(reader, buffer) for reader in buffer.users)

    def _restriction(self) -> str | None:
        """Why this partitioner might leave the operators that the rules make on the CPU."""
        configs: list[Any] = list(self.target_partitioner_configs.values())
        if self.per_op_mode:
            return "with per_op_mode, each slice would be a delegate of its own"
        if not all(any(isinstance(c, kind) for c in configs) for kind in ALL_PARTITIONER_CONFIGS):
            return "they need operators that `configs` leaves out"
        for config in configs:
            needed = set(config.supported_precision_types()) - {ConfigPrecisionType.DYNAMIC_QUANT}
            if not needed <= set(config.enabled_precision_types):
                return "they need precisions that `config_precisions` leaves out"
            if config.force_non_static_weights_for_f32_linear:
                return "the weights may change after lowering"
        return None


def _is_dynamic_slice(node: Node) -> bool:
    """Whether XNNPACK can run `node`, a slice that stock leaves to the CPU for its other axes."""
    if operator_of(node) is not torch.ops.aten.slice_copy.Tensor or is_static(node):
        return False
    x, axis, _, _, step = arguments(node).values()
    if node.all_input_nodes != [x] or step != 1 or not can_slice(x, axis) or not shape(node)[axis]:
        return False
    after = shared_qparams(node.users)
    return not (is_dequantize(x) and after) or qparams_of(x) == after


def _obstacle(program: ExportedProgram) -> str | None:
    if any(spec.kind is OutputKind.LOSS_OUTPUT for spec in program.graph_signature.output_specs):
        return "the program trains its weights"
    inputs = program.graph.find_nodes(op="placeholder")
    values = [value for node in inputs if (value := tensor_of(node)) is not None]
    formats = {node.kwargs.get("memory_format") for node in all_nodes(program.graph_module)}
    if formats & {torch.channels_last, torch.channels_last_3d} or any(
        declared_layout(value) is Layout.CHANNELS_LAST for value in values
    ):
        return (
            "they could change the dim orders of a channels_last model. "
            "Use core_dimorder.to_edge_transform_and_lower, which keeps those"
        )
    return None
