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

from core_dimorder._upstream import edge, lift_constant_tensor_pass
from core_dimorder.findings import Finding
from core_dimorder.layout.boundary import RULE, Boundary, user_inputs, user_outputs
from core_dimorder.layout.delegates import XNNPACK
from core_dimorder.layout.kernels import CONVERTING
from core_dimorder.layout.memory_reads import provenance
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
        _shield_softmaxes(program)
        for node, layout in zip(user_inputs(program), boundary.inputs, strict=False):
            if layout is Layout.CHANNELS_LAST and _is_float_image(node):
                self._absorb_input(node)
        self._absorb_outputs(program, boundary)
        program.graph_module.recompile()
        return program

    def _absorb_outputs(self, program: ExportedProgram, boundary: Boundary) -> None:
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
        tag = node.meta.get(_TAG)
        if tag is None or all(user.meta.get(_TAG) == tag for user in node.users):
            continue
        clones, source = [], node
        while source.target in CONVERTING and source.meta.get(_TAG) == tag:
            clones.append(source)
            source = source.all_input_nodes[0]
        if source.meta.get(_TAG) != tag:
            for clone in clones:
                del clone.meta[_TAG]


def _shield_softmaxes(program: ExportedProgram) -> None:
    """After a convolution XNNPACK holds NHWC, and takes a softmax over W for one over C.

    Ahead of a reshape or a copy to contiguous it transposes back, if it has to.
    """
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=edge.aten._softmax.default):
        source = node.all_input_nodes[0]
        value = source.meta["val"]
        if _TAG not in node.meta or source.meta.get(_TAG) != node.meta[_TAG] or value.dim() != 4:
            continue
        sizes = [size if isinstance(size, int) else -1 for size in value.shape]
        if not _dequantizes(source):
            shield = insert_copy(source, Layout.CONTIGUOUS, before=node)
        elif sizes.count(-1) <= 1:
            with graph.inserting_before(node):
                shield = graph.call_function(edge.aten.view_copy.default, (source, sizes))
            shield.meta = provenance(node) | {"val": restrided(value, Layout.CONTIGUOUS)}
        else:
            reason = (
                "cannot be lowered: XNNPACK may take it over the wrong axis here. "
                "Flatten its operand to rank 3 in the model."
            )
            raise ValueError(str(Finding.at(node, rule=RULE, kind="refused", reason=reason)))
        shield.meta[_TAG] = node.meta[_TAG]
        node.replace_input_with(source, shield)


def _is_float_image(node: Node) -> bool:
    value = tensor_of(node)
    return value is not None and value.dim() == 4 and value.dtype in (torch.float32, torch.float16)


def _dequantizes(node: Node) -> bool:
    """XNNPACK mistakes a copy after a dequantize for an integer one, and fails to run it."""
    value = tensor_of(node.all_input_nodes[0]) if node.all_input_nodes else None
    return value is not None and not value.is_floating_point()


def _can_absorb_output(node: Node) -> bool:
    is_delegated = _is_float_image(node) and node.op == "call_function" and _TAG in node.meta
    return is_delegated and not _dequantizes(node)
