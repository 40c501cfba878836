"""State an Edge graph's layout problem, and solve it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch.fx import GraphModule, Node

from core_dimorder._upstream import edge, fake_mode_of, writes_in_place
from core_dimorder.graph import graph_outputs, operand, tensor_of
from core_dimorder.layout import delegates, kernels
from core_dimorder.layout.cut import Flow, channels_last_side
from core_dimorder.layout.rewrite import CONVERTING
from core_dimorder.layout.strides import Layout, declared_layout, nbytes

# A node stands for the layout that the solver will give it. None accepts either layout.
End = Node | Layout | None

SHAPE_QUERIES = (
    torch.ops.aten.sym_size.int,
    torch.ops.aten.sym_numel.default,
    edge.aten.sym_size.int,
)


class Plan:
    """The layout of every value in a graph that has no layout copy, and of every read of one.

    `inputs` and `outputs` are fixed, or None if free. A placeholder that `is_movable` is a
    constant, which can be stored in whichever layout its readers take.
    """

    def __init__(
        self,
        module: GraphModule,
        inputs: Mapping[Node, Layout | None],
        outputs: Sequence[Layout | None],
        is_movable: Callable[[Node], bool],
    ) -> None:
        self._module = module
        self._inputs = inputs
        self._wishes: dict[Node, list[End]] = {}
        for node, layout in zip(graph_outputs(module.graph), outputs, strict=True):
            self._wishes.setdefault(node, []).append(layout)
        self._is_movable = is_movable
        self._fake_mode = fake_mode_of(module)
        self._probed: dict[Node, Any] = {
            node: kernels.channels_last_value(node) for node in inputs if inputs[node] is None
        }
        self._weights: dict[Node, Node | None] = {}
        self._reached: list[Node] = []
        flows = self._flows()
        chosen = channels_last_side(flows) if flows else set()
        #: The operators that run in channels_last, with the values that they then have.
        self.channels_last = {node: value for node, value in self._probed.items() if node in chosen}

    def written(self, node: Node) -> Layout:
        return self._solved(self._writer(node))

    def read(self, user: Node, node: Node) -> set[Layout]:
        """The layouts in which `user` needs `node`: the graph's output can need it in both."""
        if user in self.channels_last and self._is_lenient(user, node):
            is_needed = (
                node is not operand(user) and self.written(operand(user)) is Layout.CONTIGUOUS
            )
            return {Layout.CHANNELS_LAST} if is_needed else set()
        ends = self._wishes.get(node, []) if user.op == "output" else [self._reader(user, node)]
        return {self._solved(end) for end in ends if end is not None}

    def copies(self) -> dict[Node, list[Node]]:
        """Each tensor that is needed in its other layout too, with the nodes that need it so."""
        found = {
            node: [user for user in node.users if self.read(user, node) - {self.written(node)}]
            for node in sorted(self._reached)
        }
        return {node: readers for node, readers in found.items() if readers}

    def contiguous_neighbours(self, node: Node) -> list[tuple[Node, Node]]:
        """The other ends of a flexible operator's tensors that are contiguous, with the tensor."""
        found = []
        for tensor in tensors_around(node):
            users = [user for user in tensor.users if Layout.CONTIGUOUS in self.read(user, tensor)]
            if self.written(tensor) is Layout.CONTIGUOUS and not self._is_movable(tensor):
                users.append(producer_of(tensor))
            found += [(user, tensor) for user in users]
        return found

    def is_flexible(self, node: Node) -> bool:
        """Whether `node` could run in either layout."""
        if node not in self._probed:
            self._probed[node] = kernels.channels_last_result(node, self._fake_mode)
        return self._probed[node] is not None

    def _is_lenient(self, user: Node, node: Node) -> bool:
        """Whether `node` is the image or the weight of a convolution that its weight can lead."""
        if user.target not in kernels.SPATIAL:
            return False
        if user not in self._weights:
            self._weights[user] = kernels.leading_weight(user) if self.is_flexible(user) else None
        weight = self._weights[user]
        if weight is None or node not in (operand(user), weight):
            return False
        return self._is_movable(weight) or self._inputs.get(weight) is Layout.CHANNELS_LAST

    def _solved(self, end: Node | Layout) -> Layout:
        if isinstance(end, Node):
            return Layout.CHANNELS_LAST if end in self.channels_last else Layout.CONTIGUOUS
        return end

    def _flows(self) -> list[Flow]:
        """The tensors that channels_last can reach. All others stay contiguous at no cost."""
        pending = [node for node in self._module.graph.nodes if self._is_source(node)]
        seen, flows = set(pending), []
        while pending:
            node = pending.pop()
            value = tensor_of(node)
            if value is None:
                continue
            self._reached.append(node)
            if self._is_movable(node):
                continue
            writer = self._writer(node)
            uses = [self._reader(user, node) for user in node.users if user.op != "output"]
            readers = [end for end in (*uses, *self._wishes.get(node, ())) if end is not None]
            lenient = [user for user in node.users if self._is_lenient(user, node)]
            flows.append(Flow(writer, readers, nbytes(value), value.dim() == 5, lenient))
            weights = {weight for user in lenient if (weight := self._weights[user])} - seen
            seen |= weights
            pending += sorted(weights)
            for end in (writer, *readers):
                if isinstance(end, Node):
                    fresh = [other for other in tensors_around(end) if other not in seen]
                    seen.update(fresh)
                    pending += fresh
        return flows

    def _is_source(self, node: Node) -> bool:
        if tensor_of(node) is None:
            return False
        fixed = [self._fixed_reader(user, node) for user in node.users]
        ends = [self._fixed_writer(node), *fixed, *self._wishes.get(node, ())]
        return Layout.CHANNELS_LAST in ends

    def _writer(self, node: Node) -> Node | Layout:
        producer = producer_of(node)
        return producer if self.is_flexible(producer) else self._fixed_writer(node)

    def _fixed_writer(self, node: Node) -> Layout:
        if _overwrites_an_input(node):
            return self._fixed_writer(node.all_input_nodes[0])
        if producer_of(node).target is executorch_call_delegate:
            return declared_layout(delegates.inner_output(node).meta["val"])
        return self._inputs.get(node) or declared_layout(node.meta["val"])

    def _reader(self, user: Node, node: Node) -> End:
        if user.target in CONVERTING and node.meta["val"].dim() == 4:
            return None
        is_shared = node in kernels.shared_operands(user) and self.is_flexible(user)
        if is_shared or self._is_lenient(user, node):
            return user
        return self._fixed_reader(user, node)

    def _fixed_reader(self, user: Node, node: Node) -> Layout | None:
        if user.target is executorch_call_delegate:
            return declared_layout(delegates.inner_input(user, node).meta["val"])
        if _overwrites_an_input(user):
            return self._fixed_writer(user.all_input_nodes[0])
        if user.target in SHAPE_QUERIES or kernels.reads_by_strides(user):
            return None
        return Layout.CONTIGUOUS


def _overwrites_an_input(node: Node) -> bool:
    """Such as the write-back of a mutated input. A copy of that input would lose the write."""
    if not writes_in_place(node):
        return False
    destination = node.all_input_nodes[0]
    return destination.op == "placeholder" or _overwrites_an_input(destination)


def producer_of(node: Node) -> Node:
    """The operator that computes `node`, which may be one of its several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def results_of(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem] or [node]


def tensors_around(node: Node) -> list[Node]:
    """The tensors that take the layout of the flexible operator `node`."""
    return [*kernels.shared_operands(node), *results_of(node)]
