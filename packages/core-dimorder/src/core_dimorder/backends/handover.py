"""Let XNNPACK and the Arm backends make the copies at a method's boundary, which is free there.

They convolve in NHWC, so a copy inside a partition cancels against their own transpose:

    x -> copy on the CPU -> [transpose -> conv]      becomes      x -> [conv]

The partitioner is asked first, on the contiguous graph, and the copies then join the partitions
that it chose. So they can neither split a partition nor become one.
"""

from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import lift_constant_tensor_pass
from core_dimorder.backends import xnnpack
from core_dimorder.backends.delegates import TAG, XNNPACK
from core_dimorder.findings import Finding
from core_dimorder.graph import graph_outputs, tensor_of
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.layout.boundary import RULE, Boundary, user_inputs, user_outputs
from core_dimorder.layout.kernels import QUANTIZATION
from core_dimorder.layout.plan import SHAPE_QUERIES, producer_of
from core_dimorder.layout.rewrite import insert_copy
from core_dimorder.layout.strides import Layout, nbytes, restrided

# The backends that honour the dim order of a partition's inputs and outputs, and in which types.
_ARM_TYPES = (torch.float32, torch.int8, torch.int16)
_TRANSPOSES = {
    XNNPACK: (torch.float32, torch.float16),
    "TOSABackend": _ARM_TYPES,
    "EthosUBackend": _ARM_TYPES,
    "VgfBackend": _ARM_TYPES,
}


def can_absorb(partitioner: Partitioner) -> bool:
    return _backend_of(partitioner) in _TRANSPOSES


def _backend_of(partitioner: Partitioner) -> str:
    return str(getattr(getattr(partitioner, "delegation_spec", None), "backend_id", ""))


class AbsorbingPartitioner(Partitioner):  # type: ignore[misc]
    """Stands for one method's partitioner. Call `absorb`, then lower what it returns."""

    def __init__(self, partitioner: Partitioner, *, is_last: bool) -> None:
        super().__init__()
        self._is_last = is_last
        self._partitioner = partitioner
        self._backend = _backend_of(partitioner)
        self._tags: dict[str, Any] = {}
        self._added: set[Node] = set()
        self.findings: list[Finding] = []

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self._partitioner.transform_for_pre_decomposition(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._partitioner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, self._tags)

    def absorb(self, program: ExportedProgram, boundary: Boundary) -> ExportedProgram:
        """Partition the contiguous `program`, and add the copies that its partitions can take.

        Only the values that cross into or out of those partitions become channels_last. Whatever
        a later partitioner may take is still contiguous, and the plan reconciles the two.
        """
        result = self._partitioner(lift_constant_tensor_pass(ProgramDraft(program).finish()))
        self._tags = result.partition_tags
        program = result.tagged_exported_program
        if self._backend == XNNPACK:
            xnnpack.mend_partitions(program)
        for node, layout in zip(user_inputs(program), boundary.inputs, strict=False):
            if layout is Layout.CHANNELS_LAST:
                self._absorb_input(node)
        self._absorb_outputs(program, boundary)
        program.graph_module.recompile()
        return program

    def _absorb_input(self, node: Node) -> None:
        readers = [user for user in node.users if user.target not in SHAPE_QUERIES]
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
        return value is not None and value.dim() == 4 and value.dtype in _TRANSPOSES[self._backend]

    def _gives(self, node: Node) -> bool:
        """Whether a partition computes `node`, and can hand it over in channels_last."""
        if node.op != "call_function" or TAG not in node.meta or node in self._added:
            return False
        fails = self._backend == XNNPACK and xnnpack.dequantizes(node)
        return self._transposes(node) and not fails

    def _copy(self, source: Node, layout: Layout, owner: Node, *, before: Node) -> Node:
        copy = insert_copy(source, layout, before=before)
        copy.meta[TAG] = owner.meta[TAG]
        self._added.add(copy)
        reason = f"copied to {layout.value} inside {self._backend}, along with its own transposes"
        size = nbytes(source.meta["val"])
        self.findings.append(Finding.at(owner, rule=RULE, kind="copy", reason=reason, nbytes=size))
        return copy

    def _quantizes_on_the_cpu(self, node: Node) -> bool:
        """An integer-only NPU leaves these at its two ends. They run in either layout."""
        return self._is_last and node.target in QUANTIZATION and TAG not in node.meta
