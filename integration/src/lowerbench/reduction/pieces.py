"""Cut operators out of an exported program, with the real values that flow into them."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from core_dimorder.graph import is_dequantize, is_quantize, is_tensor, reachable
from lowerbench._upstream import ASSERT_SCALAR, schema_name
from lowerbench.execution.dim_orders import usual_order
from lowerbench.models.model import Call, restoring_buffers

_ITEM = ("aten::item", "aten::_local_scalar_dense")


@dataclass(frozen=True)
class Cut:
    """The choices that make a case: its operators, and the call whose values flow into them."""

    operators: Sequence[Node]
    call: Call


@dataclass(frozen=True)
class Piece:
    """A part of a graph that stands alone.

    `body` is the operators and what belongs to them, in order. What they read from the rest of the
    graph is in `inputs` if it depends on the model's inputs, and else in `constants`.
    """

    body: Sequence[Node]
    inputs: dict[Node, Any]
    constants: dict[Node, Any]
    outputs: Sequence[Node]


class Cutter:
    """Cuts pieces out of a program. Sizes, getitems and quantization go with their `operators`."""

    def __init__(self, program: ExportedProgram) -> None:
        self.module: GraphModule = program.module(check_guards=False)
        _inline_grad_modes(self.module)
        self._nodes: list[Node] = list(self.module.graph.nodes)
        self.operators = [node for node in self._nodes if _is_operator(node)]
        inputs = self.module.graph.find_nodes(op="placeholder")
        self._varying = set(reachable(inputs, lambda node: node.users))

    def cut(self, cut: Cut) -> Piece:
        results = set(reachable(cut.operators, _results))
        members = set(reachable(results, _helpers))
        members |= {part for node in self._nodes for part in _check(node, members)}
        body = [node for node in self._nodes if node in members]
        values = self._record(body, members, cut.call)
        tensors = [node for node in self._nodes if node in results and is_tensor(node)]
        outputs = [
            node
            for node in tensors
            if any(user not in members and _reads_values(user) for user in node.users)
        ]
        return Piece(
            body=body,
            inputs={node: value for node, value in values.items() if node in self._varying},
            constants={node: value for node, value in values.items() if node not in self._varying},
            outputs=outputs or tensors[-1:],
        )

    def _record(self, body: Sequence[Node], members: set[Node], call: Call) -> dict[Node, Any]:
        """What the body reads from outside, as it is when first read: it may be overwritten."""
        readers = set(body)
        values: dict[Node, Any] = {}
        # Where nothing is channels_last, ExecuTorch makes the result of a permute contiguous.
        given = (*call.tensors(), *self.module.parameters(), *self.module.buffers())
        has_layouts = not all(tensor.is_contiguous() for tensor in given if tensor.dim() > 3)

        def keep(node: Node, value: Any) -> Any:
            if not isinstance(value, Tensor) or node.op == "get_attr":
                return value
            if node.op == "placeholder" or (has_layouts and usual_order(value)):
                return value.clone()
            return value.clone(memory_format=torch.contiguous_format)

        class Recorder(Interpreter):
            def run_node(self, n: Node) -> Any:
                for source in n.all_input_nodes if n in readers else ():
                    if source not in members and source not in values:
                        values[source] = keep(source, self.env[source])
                return super().run_node(n)

        with torch.no_grad(), restoring_buffers(self.module):
            Recorder(self.module).run(*call.map(Tensor.clone).leaves(), enable_io_processing=False)
        return {node: values[node] for node in self._nodes if node in values}


def _is_quantizing(node: Node) -> bool:
    return is_quantize(node) or is_dequantize(node)


def _is_size(node: Node) -> bool:
    """Whether the node takes a tensor's size, or computes with sizes and other plain numbers."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.op == "call_function" and is_number and schema_name(node) not in _ITEM


def _reads_values(node: Node) -> bool:
    return node.op == "output" or (node.meta.get("val") is not None and not _is_size(node))


def _is_operator(node: Node) -> bool:
    is_glue = node.target is operator.getitem or _is_quantizing(node)
    return node.op == "call_function" and _reads_values(node) and not is_glue


def _results(node: Node) -> list[Node]:
    """The nodes that hand on what `node` computes: the parts of a tuple, and their quantization."""
    return [
        u for u in node.users if (u.target is operator.getitem and u.users) or _is_quantizing(u)
    ]


def _helpers(node: Node) -> list[Node]:
    """The nodes before `node` that a value cannot replace: sizes, and its inputs' quantization."""
    return [source for source in node.all_input_nodes if _is_size(source) or _is_quantizing(source)]


def _check(node: Node, inside: Collection[Node]) -> list[Node]:
    """A `torch._check` on a number that the piece takes from a tensor. Export needs it again."""
    if node.target is not ASSERT_SCALAR:
        return []
    parts = list(reachable([node], _helpers))
    roots = {source for part in parts for source in part.all_input_nodes}.difference(parts)
    is_ours = all(root in inside for root in roots) and not all(map(is_tensor, roots))
    return parts if is_ours else []


def _inline_grad_modes(module: GraphModule) -> None:
    """Under `torch.no_grad()`, a whole forward method is exported as one operator."""
    graph = module.graph
    wrapper = torch.ops.higher_order.wrap_with_set_grad_enabled
    while calls := graph.find_nodes(op="call_function", target=wrapper):
        call = calls[0]
        _, attribute, *operands = call.args
        inner: Any = module.get_submodule(attribute.target).graph
        copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(inner, copies)
        for branch in inner.find_nodes(op="get_attr"):
            copies[branch].target = f"{attribute.target}.{branch.target}"
        for part in list(call.users):
            part.replace_all_uses_with(results[part.args[1]])
            graph.erase_node(part)
        graph.erase_node(call)
