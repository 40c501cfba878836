"""Our own one-axis operator, and the visitor that writes it as a TOSA REVERSE.

Arm's backend has one table of visitors for the whole process, keyed by operator. A visitor for
`aten.flip` is never called, and one for `tosa.REVERSE` would take over stock lowerings too.
"""

import functools
from typing import Any

import torch
import tosa_serializer as ts
from executorch.backends.arm.operators import node_visitor
from executorch.backends.arm.tosa.mapping import TosaArg
from torch import Tensor
from torch.fx import Node

from arm_flip._upstream import exir_ops


class FlipVisitor(node_visitor.NodeVisitor):  # type: ignore[misc]
    """Emit one REVERSE for each one-axis flip that an arm-flip partitioner has delegated."""

    target = "arm_flip.reverse.default"

    def define_node(
        self, node: Node, tosa_graph: Any, inputs: list[TosaArg], output: TosaArg
    ) -> None:
        source, axis = inputs  # The partitioner has checked the type.
        self.serialize(
            node,
            tosa_graph,
            tosa_op=ts.Op.REVERSE,
            inputs=[source],
            output=output,
            attr_builder=lambda attribute: attribute.ReverseAttribute(axis.number),
        )


@functools.cache
def reverse_operator() -> Any:
    """The Edge operator that `FlipVisitor` serializes. The first call registers them both."""

    @torch.library.custom_op("arm_flip::reverse", mutates_args=())
    def reverse(x: Tensor, axis: int) -> Tensor:
        return x.flip(axis)

    reverse.register_fake(lambda x, axis: torch.empty_like(x))
    node_visitor.register_node_visitor(FlipVisitor)
    return exir_ops.edge.arm_flip.reverse.default
