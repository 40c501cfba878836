"""Read values from the graph that Arm's passes leave, and write them as such a graph or as TOSA."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from executorch.backends.arm import process_node
from executorch.backends.arm.operators.node_visitor import get_node_visitors
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.tosa.backend import arm_get_first_delegation_tag
from executorch.backends.arm.tosa.mapping import TosaArg, TosaSpecialDtype
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from arm_flip._upstream import FakeTensor, FakeTensorMode, TosaSerializer, add_constant, exir_ops
from arm_flip.tosa.ir import CONSTANT, INPUT, Sizes, Value, in_order
from arm_flip.tosa.reverse import reverse_operator

SPECIAL_TYPE = TosaSpecialDtype.meta_key()
_PROVENANCE = ("stack_trace", "nn_module_stack", "debug_handle")


def read(graph: Graph, program: ExportedProgram | None) -> dict[Node, Any]:
    """The value of each node. Our own REVERSE becomes a FLIP, which may have several axes."""
    constants = _constants(program, graph) if program else {}
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        op, example = _name(node), node.meta.get("val")
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if op == "CONST_SHAPE":
            values[node] = Sizes(tuple(args[0]))
            continue
        if node.target is reverse_operator():
            op, args = "FLIP", (args[0], (args[1],), False)
        dtype = getattr(example, "dtype", torch.bool)
        # TOSA has no uint8. A frame is int8 until a RESCALE reads it as unsigned.
        if op == INPUT and node.users and all(u.kwargs.get("input_unsigned") for u in node.users):
            dtype = torch.int8
        is_fixed = isinstance(example, Tensor) and all(
            isinstance(size, int) and size > 0 for size in example.shape
        )
        values[node] = Value(
            CONSTANT if node in constants else op,
            args,
            tuple(example.shape) if is_fixed else (),
            dtype,
            kwargs,
            node.meta,
            is_fixed,
            constants.get(node),
            node=node,
            origin=node,
        )
    return values


def _constants(program: ExportedProgram, graph: Graph) -> dict[Node, Tensor]:
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    for buffer in signature.buffers_to_mutate.values():
        stored.pop(buffer, None)
    targets = {spec.arg.name: spec.target or "" for spec in signature.input_specs}
    found = {
        node: stored.get(targets.get(node.name, "")) for node in graph.find_nodes(op="placeholder")
    }
    return {node: data.detach() for node, data in found.items() if isinstance(data, Tensor)}


def _name(node: Node) -> str:
    """CONV2D for `tosa.CONV2D.default`. Outside that dialect, a name that no candidate knows."""
    if node.op == "placeholder":
        return INPUT
    name = getattr(node.target, "__name__", node.op)
    return name.split(".")[1] if name.startswith("tosa.") else name


def write(
    results: Sequence[Value], outputs: int, old: Graph, program: ExportedProgram | None
) -> Graph:
    """A graph with the placeholders of `old`, and the first of `results` as its `outputs`."""
    graph = Graph()
    placeholders = {node: graph.node_copy(node) for node in old.find_nodes(op="placeholder")}
    like = next(n.meta["val"] for n in old.nodes if isinstance(n.meta.get("val"), Tensor))
    numbers = itertools.count()

    def source(value: Value) -> Node:
        if value.node:
            return placeholders[value.node]
        with graph.inserting_before(next(iter(placeholders.values()))):
            name, kind = f"arm_flip_constant_{next(numbers)}", InputKind.CONSTANT_TENSOR
            node: Node = create_constant_placeholder(program, graph, name, kind, value.data)
        return node

    writer = _Writer(graph, lambda value: like.new_empty(value.shape, dtype=value.dtype), source)
    # Arm pairs the results of an operator with its `getitem` users by their order in the graph.
    known = sorted((v for v in in_order(results) if v.node), key=lambda value: value.node or 0)
    writer.write([*known, *results])
    for node in graph.find_nodes(op="call_function", target=tosa_operator("REVERSE")):
        node.args, node.kwargs = (*node.args, node.kwargs["axis"]), {}
        node.target = reverse_operator()
    output = graph.output([writer.node(result) for result in results[:outputs]])
    output.meta = old.output_node().meta
    # Arm names the files that it dumps after the first tag that it finds.
    output.meta["delegation_tag"] = arm_get_first_delegation_tag(old.owning_module)
    return graph


class _Writer:
    """Appends values to `graph`. `source` gives the node for an input or a constant."""

    def __init__(
        self, graph: Graph, example: Callable[[Value], Tensor], source: Callable[[Value], Node]
    ) -> None:
        self._graph = graph
        self._example = example
        self._source = source
        self._nodes: dict[Value | Sizes, Node] = {}

    def write(self, results: Iterable[Value]) -> None:
        for value in in_order(results):
            is_source = value.op in (INPUT, CONSTANT)
            self._nodes[value] = node = self._source(value) if is_source else self._call(value)
            known = value.meta or getattr(value.origin, "meta", {})
            node.meta |= value.meta or {key: known[key] for key in _PROVENANCE if key in known}
            if value.is_fixed:
                node.meta["val"] = self._example(value)

    def node(self, argument: Any) -> Any:
        if isinstance(argument, Sizes) and argument not in self._nodes:
            sizes = list(argument.sizes)
            node = self._graph.call_function(tosa_operator("CONST_SHAPE"), (sizes,))
            node.meta = {"val": sizes, SPECIAL_TYPE: TosaSpecialDtype.SHAPE}
            self._nodes[argument] = node
        return self._nodes[argument] if isinstance(argument, Value | Sizes) else argument

    def _call(self, value: Value) -> Node:
        args, kwargs = map_aggregate((value.args, dict(value.kwargs)), self.node)
        if old := value.node:
            return self._graph.create_node(old.op, old.target, args, kwargs, old.name)
        # A name of our own spares torch.fx a slow search for one.
        name = f"arm_flip_{value.op.lower()}_{len(self._nodes)}"
        return self._graph.create_node("call_function", tosa_operator(value.op), args, kwargs, name)


@functools.cache
def tosa_operator(op: str) -> Any:
    return getattr(exir_ops.backend.tosa, op).default


class Serializer:
    """Writes TOSA with Arm's own visitors, so that Vela judges what it will later compile."""

    def __init__(self, spec: TosaSpecification) -> None:
        self._spec = spec
        self._visitors = get_node_visitors(spec, None)
        self._mode = FakeTensorMode()
        self._examples: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}

    def __call__(self, results: Sequence[Value]) -> bytes:
        graph, data = Graph(), dict[Node, Tensor | None]()

        def source(value: Value) -> Node:
            node = graph.placeholder(f"arm_flip_source_{len(data)}")
            data[node] = value.data
            return node

        writer = _Writer(graph, self._example, source)
        writer.write(results)
        output = graph.output([writer.node(result) for result in results])
        version = self._spec.version
        tosa = TosaSerializer(
            "", targetMajor=version.major, targetMinor=version.minor, targetDraft=version.minor > 0
        )
        for node in graph.nodes:
            if node is output:
                process_node.process_output(node, tosa, self._spec)
            elif node not in data:
                process_node.process_call_function(node, tosa, self._visitors, self._spec)
            elif (tensor := data[node]) is None:
                process_node.process_inputs(node, tosa, self._spec)
            else:
                add_constant(tosa, tensor, TosaArg(node, self._spec))
        return bytes(tosa.serialize())

    def _example(self, value: Value) -> Tensor:
        key = value.shape, value.dtype
        if key not in self._examples:
            blank = torch.empty(value.shape, dtype=value.dtype, device="meta")
            self._examples[key] = FakeTensor(self._mode, blank, torch.device("cpu"))
        return self._examples[key]
