"""The layouts in which a method takes its inputs and gives its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from core_dimorder.graph import graph_outputs, tensor_of
from core_dimorder.layout.strides import Layout, declared_layout, fitting_layouts, is_plain

RULE = "dim-order"

Wishes = tuple[Layout | None, ...]


@dataclass(frozen=True)
class Boundary:
    """One layout for each of the user's inputs and outputs. None leaves the choice free."""

    inputs: Wishes
    outputs: Wishes

    @classmethod
    def of(cls, program: ExportedProgram, outputs: Sequence[Tensor | None]) -> Self:
        """The layouts of the inputs and of the `outputs`, and contiguous for one with no name."""
        inputs = [tensor_of(node) for node in user_inputs(program)]
        wishes = list(map(_nearest, outputs))
        if is_contiguous_model(program):
            # Export drops a `.contiguous()` that it thinks idle, so a run cannot overrule it here.
            recorded = (_nearest(tensor_of(node)) for node in user_outputs(program))
            wishes = [
                old if new and old is Layout.CONTIGUOUS else new
                for old, new in zip(recorded, wishes, strict=True)
            ]
        return cls(tuple(map(_nearest, inputs)), tuple(wishes))

    @property
    def has_channels_last(self) -> bool:
        return Layout.CHANNELS_LAST in self.inputs + self.outputs

    def after_passes(self, before: "Boundary", after: "Boundary") -> Self:
        """Add what the user's passes made channels_last: they were handed a contiguous program."""

        def merged(ours: Wishes, old: Wishes, new: Wishes) -> Wishes:
            ours, old = ours + new[len(ours) :], old + (None,) * len(new)
            last = Layout.CHANNELS_LAST
            triples = zip(ours, old, new, strict=False)
            return tuple(last if b is last and a is not last else wish for wish, a, b in triples)

        inputs = merged(self.inputs, before.inputs, after.inputs)
        return replace(
            self, inputs=inputs, outputs=merged(self.outputs, before.outputs, after.outputs)
        )


def as_recorded(program: ExportedProgram) -> Boundary:
    return Boundary.of(program, [tensor_of(node) for node in user_outputs(program)])


def is_contiguous_model(program: ExportedProgram) -> bool:
    """Whether all the inputs and weights are contiguous."""
    return all(
        is_plain(node.meta.get("val")) for node in program.graph.find_nodes(op="placeholder")
    )


def user_inputs(program: ExportedProgram) -> list[Node]:
    placeholders = program.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Node]:
    """Literal outputs are listed too, as they are."""
    pairs = zip(graph_outputs(program.graph), program.graph_signature.output_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


# Marks a copy to channels_last_3d. ExecuTorch's runtime makes that copy, but its tracer cannot, so
# the node passes for a contiguous one until `declare_true_layouts` runs.
TO_CHANNELS_LAST_3D = "core_dimorder.to_channels_last_3d"


def final_layout(node: Node) -> Layout:
    if node.meta.get(TO_CHANNELS_LAST_3D):
        return Layout.CHANNELS_LAST
    return declared_layout(node.meta["val"])


def _nearest(value: Tensor | None) -> Layout | None:
    """None if both layouts describe the same memory."""
    layouts = [] if value is None else fitting_layouts(value)
    if len(layouts) == 2:
        return None
    return layouts[0] if layouts else Layout.CONTIGUOUS
