"""A region cut out of its graph, with stand-ins for its neighbours, and written as TOSA.

What a flip costs depends on them: an Ethos-U85 reverses or transposes for free as it writes a
convolution's result, and an Ethos-U65 keeps inputs and outputs in slower memory. Vela's estimate
depends only on operators, shapes and types, so the stand-ins carry no real weights or scales.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import tosa_serializer as ts
from executorch.backends.arm.tosa.mapping import map_dtype
from torch import Tensor
from torch.fx import Graph, Node

from arm_flip.lowering.regions import (
    CAT,
    FLIP,
    PERMUTE,
    SLICE,
    VIEW,
    Port,
    Region,
    data_operands,
    dense_weight,
    is_layer,
    layer_ended_by,
)
from core_dimorder.graph import arguments, dtype, operand, rank, shape
from core_dimorder.movement.flips import flipped_axes

# The stand-ins are told apart by these targets. Neither is ever called.
_LAYER, _ELEMENTWISE = torch.conv2d, torch.neg
# A stand-in has no more channels than this on its far side, so that it is quick to compile.
_FAR_CHANNELS = 8


def sketch(region: Region) -> Region:
    """A copy of `region` in a graph of its own."""
    graph = Graph()
    inside = set(region.nodes)
    copies: dict[Node, Node] = {}
    for node in sorted({value for each in inside for value in each.all_input_nodes} - inside):
        copies[node] = _stand_in_for_producer(graph, node)
    for node in region.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta["val"] = _blank(node, shape(node))
    results = []
    for node, copy in copies.items():
        users = [user for user in node.users if user not in inside]
        if users and node.op != "placeholder":
            results.append(_stand_in_for_users(copy, users))
    graph.output(results)

    def copy_port(port: Port) -> Port:
        return dataclasses.replace(port, node=copies[port.node], value=copies[port.value])

    return Region(
        members=[copies[node] for node in region.members],
        sources=list(map(copy_port, region.sources)),
        sinks=list(map(copy_port, region.sinks)),
        nodes=[copies[node] for node in region.nodes],
    )


def _blank(like: Node, sizes: Sequence[int]) -> Tensor:
    return torch.empty(tuple(sizes), dtype=dtype(like), device="meta")


def _fits_a_layer(node: Node) -> bool:
    return rank(node) == 4 and dtype(node) in (torch.int8, torch.int16)


def _call(target: Any, source: Node, sizes: Sequence[int], *settings: int) -> Node:
    node = source.graph.call_function(target, (source, *settings))
    node.meta["val"] = _blank(source, sizes)
    return node


def _geometry(layer: Node) -> tuple[int, int, int, int]:
    """The outputs, kernel height, kernel width and inputs of the stand-in for `layer`."""
    weight = dense_weight(layer)
    outputs, height, width, inputs = (
        shape(weight) if weight else (_FAR_CHANNELS, 1, 1, _FAR_CHANNELS)
    )
    return min(outputs, _FAR_CHANNELS), height, width, min(inputs, _FAR_CHANNELS)


def _stand_in_for_producer(graph: Graph, node: Node) -> Node:
    source = graph.placeholder(node.name)
    if (layer := layer_ended_by(node)) and _fits_a_layer(node):
        _, *kernel, inputs = _geometry(layer)
        source.meta["val"] = _blank(node, (*shape(node)[:-1], inputs))
        return _call(_LAYER, source, shape(node), *kernel)
    source.meta["val"] = _blank(node, shape(node))
    return source if node.op == "placeholder" else _call(_ELEMENTWISE, source, shape(node))


def _stand_in_for_users(copy: Node, users: list[Node]) -> Node:
    if any(user.op == "output" for user in users):
        return copy
    if (layer := next(filter(is_layer, users), None)) and _fits_a_layer(copy):
        outputs, *kernel, _ = _geometry(layer)
        return _call(_LAYER, copy, (*shape(copy)[:-1], outputs), *kernel)
    return _call(_ELEMENTWISE, copy, shape(copy))


def to_tosa(graph: Graph) -> bytes:
    """Serialize a sketch. Sketches of the same operators and shapes give the same bytes."""
    writer = _Writer()
    for node in graph.nodes:
        writer.write(node)
    return bytes(writer.tosa.serialize())


class _Writer:
    def __init__(self) -> None:
        self.tosa = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetDraft=False)
        self._tensors: dict[Node, Any] = {}

    def write(self, node: Node) -> None:
        if node.op == "output":
            for result in node.all_input_nodes:
                self.tosa.addOutputTensor(self._tensors[result])
        elif node.op != "placeholder":
            self._tensors[node] = self._operator(node)

    def _read(self, node: Node) -> Any:
        if node not in self._tensors:
            name, kind = f"input{len(self._tensors)}", map_dtype(dtype(node))
            self._tensors[node] = ts.TosaSerializerTensor(name, list(shape(node)), kind, data=None)
            self.tosa.addInputTensor(self._tensors[node])
        return self._tensors[node]

    def _operator(self, node: Node) -> Any:
        x, *others = map(self._read, data_operands(node))
        if node.target == FLIP:
            for axis in flipped_axes(node):
                x = self._add(node, "REVERSE", [x], axis)
            return x
        if node.target == PERMUTE:
            dims = [dim % rank(node) for dim in arguments(node)["dims"]]
            return self._add(node, "TRANSPOSE", [x], dims)
        if node.target == VIEW:
            return self._add(node, "RESHAPE", [x, self._shape(shape(node))])
        if node.target == CAT:
            given = arguments(node)
            parts = [self._read(part) for part in given["tensors"]]
            return self._add(node, "CONCAT", parts, given["dim"] % rank(node))
        if node.target == SLICE:
            window = [self._shape([0] * rank(node)), self._shape(shape(node))]
            return self._add(node, "SLICE", [x, *window])
        if node.target is _LAYER:
            return self._convolution(node, x)
        if dtype(node) == torch.bool:
            return self._add(node, "LOGICAL_NOT", [x])
        if others:  # In integers, TOSA's arithmetic on two tensors is all in int32.
            return self._add(node, "ADD", [x, others[0]])
        return self._rescale(node, x, map_dtype(dtype(operand(node))))

    def _convolution(self, node: Node, x: Any) -> Any:
        kind = map_dtype(dtype(node))
        total = ts.DType.INT32 if kind == ts.DType.INT8 else ts.DType.INT48
        outputs, inputs = shape(node)[-1], shape(operand(node))[-1]
        _, height, width = cast(tuple[Node, int, int], node.args)
        weight = self._constant(ts.DType.INT8, 1, (outputs, height, width, inputs))
        zeros = [self._constant(kind, 0), self._constant(ts.DType.INT8, 0)]
        operands = [x, weight, self._constant(total, 0, (outputs,)), *zeros]
        geometry = ([0, height - 1, 0, width - 1], [1, 1], [1, 1], False, total)
        return self._rescale(
            node, self._add(node, "CONV2D", operands, *geometry, kind=total), total
        )

    def _rescale(self, node: Node, x: Any, kind: Any) -> Any:
        wide = kind != ts.DType.INT48
        multiplier = self._constant(ts.DType.INT32 if wide else ts.DType.INT16, 1 << 14)
        zeros = [self._constant(kind, 0), self._constant(map_dtype(dtype(node)), 0)]
        operands = [x, multiplier, self._constant(ts.DType.INT8, 15), *zeros]
        rounding = ts.RoundingMode.SINGLE_ROUND
        return self._add(node, "RESCALE", operands, wide, rounding, False, False, False)

    def _add(
        self, node: Node, name: str, inputs: list[Any], *settings: Any, kind: Any = None
    ) -> Any:
        attribute = ts.TosaSerializerAttribute()
        method = "".join(map(str.capitalize, name.split("_")))
        getattr(attribute, f"{method}Attribute")(*settings)
        result = self.tosa.addIntermediate(list(shape(node)), kind or map_dtype(dtype(node)))
        names = [tensor.name for tensor in inputs]
        self.tosa.addOperator(getattr(ts.Op, name), names, [result.name], attribute)
        return result

    def _shape(self, sizes: Sequence[int]) -> Any:
        return self.tosa.addConst([len(sizes)], ts.DType.SHAPE, list(sizes))

    def _constant(self, kind: Any, value: int, sizes: Sequence[int] = (1,)) -> Any:
        return self.tosa.addConst(list(sizes), kind, [value] * math.prod(sizes))
