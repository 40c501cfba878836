"""Let XNNPACK make the copies at a method's boundary, where they cost nothing.

XNNPACK convolves in NHWC, so a copy inside its partition cancels against its own transpose:

    x -> copy on the CPU -> [transpose -> conv]      becomes      x -> [conv]

Its partitioner is asked first, on the contiguous graph, and the copies then join the partitions
that it chose. So they can neither split a partition nor become one.
"""

from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import lift_constant_tensor_pass
from core_dimorder.findings import Finding
from core_dimorder.layout.boundary import RULE, Boundary, user_inputs, user_outputs
from core_dimorder.layout.delegates import XNNPACK
from core_dimorder.layout.kernels import CONVERTING
from core_dimorder.layout.plan import SHAPE_QUERIES, producer_of
from core_dimorder.layout.rewrite import insert_copy
from core_dimorder.layout.strides import Layout, nbytes, restrided, tensor_of
from core_dimorder.rules.drafts import ProgramDraft

_TAG = "delegation_tag"


def is_xnnpack(partitioner: Partitioner) -> bool:
    return getattr(getattr(partitioner, "delegation_spec", None), "backend_id", None) == XNNPACK


class AbsorbingPartitioner(Partitioner):
    """Stands for one method's XNNPACK partitioner. Call `absorb`, then lower what it returns."""

    def __init__(self, partitioner: Partitioner) -> None:
        super().__init__(partitioner.spec)
        self._partitioner = partitioner
        self._tags: dict[str, Any] = {}
        self.findings: list[Finding] = []

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self._partitioner.transform_for_pre_decomposition(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._partitioner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, self._tags)

    def absorb(self, program: ExportedProgram, boundary: Boundary) -> ExportedProgram:
        """Partition the contiguous `program`, and add the copies that its partitions can take."""
        result = self._partitioner(lift_constant_tensor_pass(ProgramDraft(program).finish()))
        self._tags = result.partition_tags
        program = result.tagged_exported_program
        _release_pass_through_clones(program)
        for node, layout in zip(user_inputs(program), boundary.inputs, strict=False):
            if layout is Layout.CHANNELS_LAST and _is_float_image(node):
                self._absorb_input(node)
        results = list(program.graph.output_node().args[0])
        first = len(results) - len(user_outputs(program))
        copies: dict[Node, Node] = {}
        for index, layout in zip(range(first, len(results)), boundary.outputs, strict=False):
            node = results[index]
            if layout is Layout.CHANNELS_LAST and _can_absorb_output(node):
                if node not in copies:
                    copies[node] = self._copy(node, layout, producer_of(node), before=node.next)
                results[index] = copies[node]
                program.graph_signature.output_specs[index].arg.name = copies[node].name
        program.graph.output_node().args = (tuple(results),)
        program.graph_module.recompile()
        return program

    def _absorb_input(self, node: Node) -> None:
        readers = [user for user in node.users if user.target not in SHAPE_QUERIES]
        # Any other reader may yet go to another backend, which must see a contiguous tensor.
        if not readers or not all(_TAG in user.meta for user in readers):
            return
        copies: dict[str, Node] = {}
        for user in sorted(readers):
            if (tag := user.meta[_TAG]) not in copies:
                copies[tag] = self._copy(node, Layout.CONTIGUOUS, user, before=user)
            user.replace_input_with(node, copies[tag])
        node.meta["val"] = restrided(node.meta["val"], Layout.CHANNELS_LAST)

    def _copy(self, source: Node, layout: Layout, owner: Node, *, before: Node) -> Node:
        copy = insert_copy(source, layout, before=before)
        copy.meta[_TAG] = owner.meta[_TAG]
        reason = f"copied to {layout.value} inside XNNPACK, which merges this with its transposes"
        size = nbytes(source.meta["val"])
        self.findings.append(Finding.at(owner, rule=RULE, kind="copy", reason=reason, nbytes=size))
        return copy


def _release_pass_through_clones(program: ExportedProgram) -> None:
    """XNNPACK drops a clone, and then fails if that leaves an input of its own as an output."""
    for node in program.graph.nodes:
        if node.target in CONVERTING and _TAG in node.meta:
            enters = node.all_input_nodes[0].meta.get(_TAG) != node.meta[_TAG]
            if enters and any(user.meta.get(_TAG) != node.meta[_TAG] for user in node.users):
                del node.meta[_TAG]


def _is_float_image(node: Node) -> bool:
    value = tensor_of(node)
    return value is not None and value.dim() == 4 and value.dtype == torch.float32


def _can_absorb_output(node: Node) -> bool:
    if not _is_float_image(node) or node.op != "call_function" or _TAG not in node.meta:
        return False
    # XNNPACK takes a copy after a dequantize for an integer one, and fails to load it.
    operands = [tensor_of(operand) for operand in node.all_input_nodes]
    return all(value is None or value.is_floating_point() for value in operands)
