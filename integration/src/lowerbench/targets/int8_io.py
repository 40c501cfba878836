"""Move a quantized module's first quantize and last dequantize out to its caller.

    float -> quantize -> dequantize -> ... -> quantize -> dequantize -> float
              int8 ----> dequantize -> ... -> quantize ----> int8

It is done before lowering, so that partitioners and the layout plan see the real types. After
lowering it would be too late for XNNPACK, which takes those nodes into its delegate.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver

from core_dimorder.camera import mixed_ranges
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    QParams,
    dtype,
    is_tensor,
    qparams_of,
    reachable,
    shared_qparams,
)
from lowerbench._upstream import pytree, schema_name
from lowerbench.inspection.places import locate, where
from lowerbench.models.model import Call, observe

_PIXELS = QParams(1.0, 0, 0, 255, torch.uint8)


@dataclass(frozen=True)
class Boundary:
    """The inputs and outputs, by position, that the caller quantizes and dequantizes."""

    inputs: dict[int, QParams] = field(default_factory=dict)
    outputs: dict[int, QParams] = field(default_factory=dict)

    def encode(self, call: Call) -> Call:
        return call.with_leaves(
            torch.empty_like(x, dtype=qparams.dtype).copy_(QUANTIZE(x.float(), *qparams))
            if (qparams := self.inputs.get(position))
            else x
            for position, x in enumerate(call.leaves())
        )

    def decode(self, outputs: Sequence[Any]) -> list[Any]:
        return [
            DEQUANTIZE(x, *qparams) if (qparams := self.outputs.get(position)) else x
            for position, x in enumerate(outputs)
        ]


def quantize_boundary(module: GraphModule, calibrating: Sequence[Call]) -> None:
    """Quantize each float input and output that the quantizer left alone."""
    graph, seen = module.graph, observe(module, calibrating)
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        values = [call.leaves()[position] for call in calibrating]
        is_written = any(position in one.written for one in seen)
        if _is_float(values[0]) and not is_written and _input_qparams(node) is None:
            users = list(node.users)
            rounded = _round_trip(
                node, _covering(values), list(graph.find_nodes(op="placeholder"))[-1].next
            )
            for user in users:
                user.replace_input_with(node, rounded)
    results = _results(module)
    for position, node in enumerate(results):
        values = [one.outputs[position] for one in seen]
        if _is_float(values[0]) and node.target is not DEQUANTIZE:
            results[position] = _round_trip(node, _covering(values), graph.output_node())
    graph.output_node().args = (results,)
    module.recompile()


def strip(quantized: GraphModule) -> tuple[GraphModule, Boundary]:
    """A module that takes and gives integers. A uint8 input stays as it is."""
    graph, boundary = copy.deepcopy(quantized.graph), Boundary()
    module = GraphModule(quantized, graph)
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        if is_tensor(node) and dtype(node) == torch.uint8:
            boundary.inputs[position] = _PIXELS
        if (qparams := _input_qparams(node)) is None:
            continue
        boundary.inputs[position] = qparams
        for quantize in [user for user in node.users if user.target is QUANTIZE]:
            quantize.replace_all_uses_with(node)
    results = _results(module)
    for position, node in enumerate(results):
        if isinstance(node, Node) and node.target is DEQUANTIZE and (qparams := qparams_of(node)):
            results[position] = node.args[0]
            boundary.outputs[position] = qparams
    graph.output_node().args = (results,)
    graph.eliminate_dead_code(lambda node: node.target not in (QUANTIZE, DEQUANTIZE))
    module.recompile()
    return module, boundary


def shared_scale_notes(program: ExportedProgram) -> list[str]:
    """A note for each concat of scores with other values, if they leave the model together."""
    mixed = mixed_ranges(program.graph)
    outputs = [node for node in program.graph.output_node().all_input_nodes if node in mixed]
    parts = reachable(outputs, lambda node: (n for n in node.all_input_nodes if n in mixed))
    return [
        f"{where(locate(node))} joins scores with values of another range. An int8 output has one "
        "scale, so --int8-io can round the scores away. Return the two apart."
        for node in parts
        if not any(source in mixed for source in node.all_input_nodes)
    ]


def _results(module: GraphModule) -> list[Any]:
    return pytree.tree_leaves(module.graph.output_node().args[0])


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.numel() > 0


def _input_qparams(node: Node) -> QParams | None:
    """The parameters with which an input is quantized, if its values have no other reader."""
    users = [user for user in node.users if schema_name(user) != "aten::sym_size"]
    return shared_qparams(users)


def _covering(values: Sequence[Tensor]) -> QParams:
    observer = MinMaxObserver(dtype=torch.int8)
    for tensor in values:
        observer(tensor.nan_to_num(posinf=0, neginf=0))
    scale, zero_point = observer.calculate_qparams()
    return QParams(float(scale), int(zero_point), -128, 127, torch.int8)


def _round_trip(node: Node, qparams: QParams, before: Node) -> Node:
    with node.graph.inserting_before(before):
        quantized = node.graph.call_function(QUANTIZE, (node, *qparams))
        return node.graph.call_function(DEQUANTIZE, (quantized, *qparams))
