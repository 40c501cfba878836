"""Keep a ReLU that Arm's backend would delete.

The backend drops a ReLU or ReLU6 after a convolution or a linear layer, and counts on the layer's
result to saturate instead. That fails when the result shares its range with a signed tensor, as it
does before the concat of a U-Net.

    quantize(relu(conv(x)))  ->  quantize(relu(dequantize(quantize(conv(x)))))

Both quantize steps are the same, so the bits are those of the quantized model. The activation
becomes a CLAMP, which Vela merges into the layer. This is a pass of the backend and no rule, so
that it also serves `to_backend`, and stock's partitioner after our quantizer.
"""

import math

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from arm_flip._upstream import exir_ops
from arm_flip.tosa.marks import is_ours
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    QParams,
    arguments,
    is_convolution,
    operand,
    operator_of,
    packet_of,
    shared_qparams,
)

aten = torch.ops.aten

ACTIVATIONS = (aten.relu, aten.relu_, aten.hardtanh, aten.hardtanh_, aten.relu6, aten.relu6_)
KEPT = "kept as a clamp on the NPU: its quantized range is too wide to do that by saturating"


def is_layer(node: Node) -> bool:
    return is_convolution(node) or operator_of(node) is aten.linear.default


def needed_qparams(node: Node) -> QParams | None:
    """The qparams of an Edge activation's result, if Arm's backend would drop it and be wrong."""
    if packet_of(node) not in ACTIVATIONS:
        return None
    if not is_layer(layer := operand(node)) or len(layer.users) > 1:
        return None
    if operator_of(operand(layer)) is not DEQUANTIZE or not (held := shared_qparams(node.users)):
        return None
    limits = arguments(node).get("min_val", 0.0), arguments(node).get("max_val", math.inf)
    ends = QUANTIZE(torch.tensor(limits, dtype=torch.float32), *held).tolist()
    # TOSA saturates at the ends of the type, whatever lower limit the quantization names.
    saturates = limits[0] == 0 and ends == [torch.iinfo(held.dtype).min, held.quant_max]
    return None if saturates else held


class KeepActivationsPass(ExportPass):  # type: ignore[misc]
    def call(self, graph_module: GraphModule) -> PassResult:
        edge = exir_ops.edge.quantized_decomposed
        graph, modified = graph_module.graph, False
        for node in graph.nodes:
            if is_ours(node) and (qparams := needed_qparams(node)):
                value = layer = operand(node)
                with graph.inserting_before(node):
                    for step in (edge.quantize_per_tensor, edge.dequantize_per_tensor):
                        value = graph.call_function(step.default, (value, *qparams))
                node.replace_input_with(layer, value)
                modified = True
        return super().call(graph_module) if modified else PassResult(graph_module, False)
