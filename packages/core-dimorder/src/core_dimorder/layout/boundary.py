"""The layouts in which a method takes its inputs and gives its outputs."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from core_dimorder.findings import Finding
from core_dimorder.graph import graph_outputs, tensor_of
from core_dimorder.graph.values import example
from core_dimorder.layout.strides import Layout, declared_layout, fitting_layouts, is_dense

RULE = "dim-order"


@dataclass(frozen=True)
class Boundary:
    """One layout for each of the user's inputs and outputs. None leaves the choice free."""

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]

    @classmethod
    def of(cls, program: ExportedProgram, *, free_outputs: bool) -> Self:
        """The layouts that export recorded, and contiguous in place of any that has no name."""
        return cls(
            tuple(map(_nearest, user_inputs(program))),
            tuple(None if free_outputs else _nearest(node) for node in user_outputs(program)),
        )

    @property
    def has_channels_last(self) -> bool:
        return Layout.CHANNELS_LAST in self.inputs + self.outputs

    def after_user_passes(self, program: ExportedProgram) -> Self:
        """Add what those passes made channels_last: they were handed a contiguous program."""
        made = self.of(program, free_outputs=False)
        inputs = [*self.inputs, *made.inputs[len(self.inputs) :]]
        outputs = [*self.outputs, *made.outputs[len(self.outputs) :]]
        last = Layout.CHANNELS_LAST
        return replace(
            self,
            inputs=tuple(b if b is last else a for a, b in zip(inputs, made.inputs, strict=False)),
            outputs=tuple(
                b if b is last else a for a, b in zip(outputs, made.outputs, strict=False)
            ),
        )


def user_inputs(program: ExportedProgram) -> list[Node]:
    placeholders = program.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Node]:
    """Literal outputs are listed too, as they are."""
    pairs = zip(graph_outputs(program.graph), program.graph_signature.output_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def notices(method: str, exported: ExportedProgram, lowered: ExportedProgram) -> list[Finding]:
    """Tell the caller of each input or output whose memory is not as it was at export."""
    found = []
    for side, nodes_of in (("input", user_inputs), ("output", user_outputs)):
        pairs = zip(nodes_of(exported), nodes_of(lowered), strict=False)
        for index, (before, after) in enumerate(pairs):
            old, new = tensor_of(before), tensor_of(after)
            if old is None or new is None:
                continue
            layout = final_layout(after)
            if layout in fitting_layouts(old) and (side == "output" or is_dense(old)):
                continue
            verb = "pass" if side == "input" else "you will get"
            reason = (
                f"{side} {index} of {method} had strides {_strides(old)} at export: "
                f"{verb} a dense {layout.describe(new.dim())} tensor"
            )
            found.append(Finding.at(before, rule=RULE, kind="notice", reason=reason))
    return found


# Marks a copy to channels_last_3d. ExecuTorch's runtime makes that copy, but its tracer cannot, so
# the node passes for a contiguous one until `rewrite.declare_channels_last_3d` runs.
TO_CHANNELS_LAST_3D = "core_dimorder.to_channels_last_3d"


def final_layout(node: Node) -> Layout:
    if node.meta.get(TO_CHANNELS_LAST_3D):
        return Layout.CHANNELS_LAST
    return declared_layout(node.meta["val"])


def _nearest(node: Node) -> Layout | None:
    """None if both layouts describe the same memory."""
    value = tensor_of(node)
    layouts = [] if value is None else fitting_layouts(value)
    if len(layouts) == 2:
        return None
    return layouts[0] if layouts else Layout.CONTIGUOUS


def _strides(value: Tensor) -> tuple[int, ...]:
    return tuple(map(example, value.stride()))
