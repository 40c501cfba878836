"""Hand a contiguous Edge method to its partitioners, with what their backends need.

XNNPACK and the Arm backends convolve in NHWC, so a layout copy at the method's boundary is free
inside a partition, where it cancels against their own transpose:

    x -> copy on the CPU -> [transpose -> conv]      becomes      x -> [conv]

The partitioner is asked first, on the contiguous graph, and the copies then join the partitions
that it chose. So they can neither split a partition nor become one.
"""

import operator
import warnings
from collections.abc import Collection, Sequence
from importlib.metadata import entry_points
from typing import Any

from executorch.exir.backend.canonical_partitioners.config_partitioner import (
    ConfigerationBasedPartitioner,
)
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import TAG, lift_constant_tensor_pass, rejects_copies
from core_dimorder.findings import Finding
from core_dimorder.graph import graph_outputs, operand, tensor_of
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.state import buffers_of
from core_dimorder.layout import xnnpack_faults, xnnpack_gate
from core_dimorder.layout.backends import XNNPACK, backend
from core_dimorder.layout.boundary import RULE, Boundary, user_inputs, user_outputs
from core_dimorder.layout.kernels import QUANTIZATION
from core_dimorder.layout.placement import without_layouts
from core_dimorder.layout.plan import SHAPE_QUERIES, producer_of
from core_dimorder.layout.rewrite import insert_copy
from core_dimorder.layout.strides import Layout, nbytes, restrided
from core_dimorder.rules.bases import FIRST_BACKEND, RulePartitioner, backend_id
from core_dimorder.rules.driver import apply_rules


class Handover:
    """Call `prepare`, and then lower what it returns with `partitioners`.

    `shared` names the buffers that one method writes and another only reads.
    """

    def __init__(self, partitioners: Sequence[Partitioner], shared: Collection[str] = ()) -> None:
        self.partitioners = [_Steered(each, shared) for each in partitioners]
        self._has_xnnpack = XNNPACK in map(backend_id, partitioners)
        self._findings: list[Finding] = []

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._findings, *(f for each in self.partitioners for f in each.findings))

    def before_edge(self, program: ExportedProgram, written: Collection[str]) -> ExportedProgram:
        """Edit our copy of the ATen `program`. `written` names the buffers that a method writes."""
        if not self.partitioners:
            return program
        first = self.partitioners[0]
        program.graph_module.meta[FIRST_BACKEND] = first.backend_id
        if self._has_xnnpack:
            xnnpack_faults.read_on_each_run(program, written)
        if first.needs_gate:
            program, self._findings = apply_rules(program, xnnpack_faults.UNSHARE)
        return program

    def prepare(self, program: ExportedProgram, boundary: Boundary) -> ExportedProgram:
        if not self.partitioners:
            return program
        program = without_layouts(program)
        first, *others = self.partitioners
        transposes = backend(first.backend_id).transposes
        absorbs = boundary.has_channels_last and transposes and not rejects_copies(program)
        program = xnnpack_gate.bypass_clones(program) if self._has_xnnpack else program
        if absorbs:
            program = first.partition_now(program)
            absorption = _Absorption(first.backend_id, is_last=not others)
            self._findings += absorption.run(program, boundary)
        return program


def _with_gate(given: Partitioner) -> Any:
    """For a stock partitioner that an add-on knows, the add-on's, with the same settings."""
    for add_on in entry_points(group="core_dimorder.counterparts"):
        is_known = type(given).__module__.startswith(add_on.name)
        if is_known and (make := add_on.load().get(type(given))):
            vars(ours := make(given)).update(vars(given), only_gates=True)
            return ours
    return given


class _Steered(Partitioner):  # type: ignore[misc]
    """Stands for a partitioner, which may be asked early, while the graph can still change."""

    def __init__(self, partitioner: Partitioner, shared: Collection[str]) -> None:
        super().__init__()
        self.partitioner, self._shared = _with_gate(partitioner), shared
        self._is_exchanged = self.partitioner is not partitioner
        self._tags: dict[str, Any] | None = None
        self.backend_id = backend_id(partitioner)
        self.findings: list[Finding] = []
        is_stock = not isinstance(partitioner, RulePartitioner)
        has_configs = isinstance(partitioner, ConfigerationBasedPartitioner)
        self.needs_gate = self.backend_id == XNNPACK and is_stock and has_configs

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self.partitioner.transform_for_pre_decomposition(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        given = self.partitioner.ops_to_not_decompose(ep)
        return xnnpack_gate.ops_to_not_decompose(given) if self.needs_gate else given

    def partition_now(self, program: ExportedProgram) -> Any:
        result = self._ask(lift_constant_tensor_pass(ProgramDraft(program).finish()))
        self._tags = result.partition_tags
        return result.tagged_exported_program

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if self._tags is None:
            return self._ask(exported_program)
        return PartitionResult(exported_program, self._tags)

    def _ask(self, program: ExportedProgram) -> PartitionResult:
        if self.needs_gate:
            result, self.findings = xnnpack_gate.partition(self.partitioner, operator.call, program)
            for finding in self.findings:
                advice = "The rules that mend this run in core_dimorder.xnnpack.XnnpackPartitioner."
                warnings.warn(f"{finding}\n{advice}", stacklevel=2)
        else:
            result = self.partitioner(program)
            self.findings = self.partitioner.findings if self._is_exchanged else []
        # A delegate keeps its own copy of a buffer that is tagged for it.
        for node, name in buffers_of(result.tagged_exported_program).items():
            if name in self._shared:
                node.meta.pop(TAG, None)
        return result


class _Absorption:
    """Adds to a partitioned program the boundary copies that its partitions can take.

    Only the values that cross into or out of those partitions become channels_last. Whatever a
    later partitioner may take is still contiguous, and the plan reconciles the two.
    """

    def __init__(self, name: str, *, is_last: bool) -> None:
        self._name, self._facts, self._is_last = name, backend(name), is_last
        self._added: set[Node] = set()
        self._findings: list[Finding] = []

    def run(self, program: ExportedProgram, boundary: Boundary) -> list[Finding]:
        for node, layout in zip(user_inputs(program), boundary.inputs, strict=False):
            if layout is Layout.CHANNELS_LAST:
                self._absorb_input(node)
        self._absorb_outputs(program, boundary)
        program.graph_module.recompile()
        return self._findings

    def _absorb_input(self, node: Node) -> None:
        readers = [user for user in node.users if user.target not in (*SHAPE_QUERIES, "output")]
        if all(map(self._quantizes_on_the_cpu, readers)):
            for reader in readers:
                self._absorb_input(reader)
        elif self._transposes(node) and all(TAG in user.meta for user in readers):
            copies: dict[str, Node] = {}
            for user in sorted(readers):
                if (tag := user.meta[TAG]) not in copies:
                    copies[tag] = self._copy(node, Layout.CONTIGUOUS, user, before=user)
                user.replace_input_with(node, copies[tag])
            node.meta["val"] = restrided(node.meta["val"], Layout.CHANNELS_LAST)

    def _absorb_outputs(self, program: ExportedProgram, boundary: Boundary) -> None:
        output = program.graph.output_node()
        results = graph_outputs(program.graph)
        first = len(results) - len(user_outputs(program))
        copies: dict[Node, Node] = {}
        for index, layout in zip(range(first, len(results)), boundary.outputs, strict=False):
            node = results[index]
            if layout is not Layout.CHANNELS_LAST or tensor_of(node) is None:
                continue
            source = node.all_input_nodes[0] if self._quantizes_on_the_cpu(node) else node
            if not self._gives(source):
                continue
            if source not in copies:
                owner = producer_of(source)
                copies[source] = self._copy(source, layout, owner, before=source.next)
            if source is node:
                results[index] = copies[source]
                program.graph_signature.output_specs[index].arg.name = copies[source].name
            else:
                node.replace_input_with(source, copies[source])
        output.args = (tuple(results),)

    def _transposes(self, node: Node) -> bool:
        value = tensor_of(node)
        return value is not None and value.dim() == 4 and value.dtype in self._facts.transposes

    def _gives(self, node: Node) -> bool:
        """Whether a partition computes `node`, and can hand it over in channels_last."""
        if node.op != "call_function" or TAG not in node.meta or node in self._added:
            return False
        source = tensor_of(operand(node)) if node.all_input_nodes else None
        from_integers = source is not None and not source.is_floating_point()
        fails = from_integers and not self._facts.transposes_dequantized
        return self._transposes(node) and not fails

    def _copy(self, source: Node, layout: Layout, owner: Node, *, before: Node) -> Node:
        copy = insert_copy(source, layout, before=before)
        copy.meta[TAG] = owner.meta[TAG]
        self._added.add(copy)
        reason = f"copied to {layout.value} inside {self._name}, along with its own transposes"
        size = nbytes(source.meta["val"])
        self._findings.append(Finding.at(owner, rule=RULE, kind="copy", reason=reason, nbytes=size))
        return copy

    def _quantizes_on_the_cpu(self, node: Node) -> bool:
        """An integer-only NPU leaves these at its two ends. They run in either layout."""
        return self._is_last and node.target in QUANTIZATION and TAG not in node.meta
