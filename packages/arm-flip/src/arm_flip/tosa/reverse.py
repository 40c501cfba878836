"""A delegated flip becomes one `arm_flip::reverse` for each axis, and each of those a REVERSE.

Arm's backend has one table of visitors for the whole process, keyed by operator. A visitor for
`aten.flip` is never called, and one for `tosa.REVERSE` would take over stock lowerings too. Hence
an operator of our own.
"""

import functools
from typing import Any

import torch
import tosa_serializer as ts
from executorch.backends.arm.operators import node_visitor
from executorch.backends.arm.tosa.mapping import TosaArg
from executorch.exir.pass_base import ExportPass, PassResult
from torch import Tensor
from torch.fx import GraphModule, Node

from arm_flip._upstream import arm_passes, exir_ops
from arm_flip.tosa.marks import mark_of
from core_dimorder.graph import DEQUANTIZE, QUANTIZE, flipped_axes, is_flip

_EDGE = exir_ops.edge.quantized_decomposed
_QUANTIZE_FOR = {
    DEQUANTIZE: QUANTIZE,
    _EDGE.dequantize_per_tensor.default: _EDGE.quantize_per_tensor.default,
}


class DecomposeFlipPass(arm_passes.ArmPass):  # type: ignore[misc]
    """Turn a flip of several axes into one-axis flips, and drop a flip of none.

    It takes an ATen or an Edge graph. The new flips share the quantization parameters of the old
    one: through their metadata, and through a quantize and dequantize between each two where the
    graph still spells those out.
    """

    _passes_required_after = frozenset[type]()

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        call = super().call_operator
        if op not in (torch.ops.aten.flip.default, exir_ops.edge.aten.flip.default):
            return call(op, args, kwargs, meta)
        value, dims = args[0], kwargs["dims"] if kwargs else args[1]
        source = value.node
        for index, dim in enumerate(dims):
            if index and source.target in _QUANTIZE_FOR:
                qparams = source.args[1:]
                value = call(_QUANTIZE_FOR[source.target], (value, *qparams), {}, meta)
                value = call(source.target, (value, *qparams), source.kwargs, meta)
            value = call(op, (value, [dim]), {}, meta)
        return value


def _marked_flips(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if mark_of(node) and is_flip(node)]


class HandFlipsToVisitorPass(ExportPass):  # type: ignore[misc]
    """Swap in our operator at the last moment, after Arm's casts and before its own REVERSE."""

    def call(self, graph_module: GraphModule) -> PassResult:
        flips = _marked_flips(graph_module)
        if any(len(flipped_axes(flip)) > 1 for flip in flips):
            graph_module = DecomposeFlipPass()(graph_module).graph_module
        for flip in _marked_flips(graph_module):
            (axis,) = flipped_axes(flip)
            with flip.graph.inserting_before(flip):
                reverse = flip.graph.call_function(reverse_operator(), (flip.args[0], axis))
            flip.replace_all_uses_with(reverse, propagate_meta=True)
            flip.graph.erase_node(flip)
        return PassResult(graph_module, bool(flips))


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
