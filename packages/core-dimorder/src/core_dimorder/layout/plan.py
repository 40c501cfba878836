"""State an Edge graph's layout problem, and solve it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch.fx import GraphModule, Node

from core_dimorder._upstream import edge, fake_mode_of
from core_dimorder.layout import delegates, kernels
from core_dimorder.layout.cut import Flow, channels_last_side
from core_dimorder.layout.strides import Layout, declared_layout, nbytes, tensor_of

# A node stands for the layout that the solver will give it. None accepts either layout.
End = Node | Layout | None

_WRITE_BACKS = (torch.ops.aten.copy_.default, edge.aten.copy_.default)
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
        self.outputs = outputs
        self._is_movable = is_movable
        self._fake_mode = fake_mode_of(module)
        self._probed: dict[Node, Any] = {
            node: kernels.channels_last_value(node) for node in inputs if inputs[node] is None
        }
        self._reached: list[Node] = []
        flows = self._flows()
        chosen = channels_last_side(flows) if flows else set()
        #: The operators that run in channels_last, with the values that they then have.
        self.channels_last = {node: value for node, value in self._probed.items() if node in chosen}

    def written(self, node: Node) -> Layout:
        return self._solved(self._writer(node)) or Layout.CONTIGUOUS

    def read(self, user: Node, node: Node) -> Layout | None:
        """The layout in which the operator `user` needs `node`, or None if it takes either."""
        return self._solved(self._reader(user, node))

    def reads(self) -> list[tuple[Node, Node]]:
        """Each tensor that could need a copy, paired with each of its users, in graph order."""
        return [(node, user) for node in sorted(self._reached) for user in node.users]

    def contiguous_neighbours(self, node: Node) -> list[tuple[Node, Node]]:
        """The other ends of a flexible operator's tensors that are contiguous, with the tensor."""
        found = []
        for tensor in tensors_around(node):
            users = [user for user in tensor.users if self.read(user, tensor) is Layout.CONTIGUOUS]
            if self.written(tensor) is Layout.CONTIGUOUS and not self._is_movable(tensor):
                users.append(producer_of(tensor))
            found += [(user, tensor) for user in users]
        return found

    def is_flexible(self, node: Node) -> bool:
        """Whether `node` could run in either layout."""
        if node not in self._probed:
            self._probed[node] = kernels.channels_last_result(node, self._fake_mode)
        return self._probed[node] is not None

    def _solved(self, end: End) -> Layout | None:
        if isinstance(end, Node):
            return Layout.CHANNELS_LAST if end in self.channels_last else Layout.CONTIGUOUS
        return end

    def _flows(self) -> list[Flow]:
        """The tensors that channels_last can reach. All others stay contiguous at no cost."""
        results = self._module.graph.output_node().args[0]
        wishes: dict[Node, list[End]] = {}
        for node, layout in zip(results, self.outputs, strict=True):
            wishes.setdefault(node, []).append(layout)
        pending = [node for node in self._module.graph.nodes if self._is_source(node, wishes)]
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
            readers = [end for end in (*uses, *wishes.get(node, ())) if end is not None]
            flows.append(Flow(writer, readers, nbytes(value), one_way=value.dim() == 5))
            for end in (writer, *readers):
                if isinstance(end, Node):
                    fresh = [other for other in tensors_around(end) if other not in seen]
                    seen.update(fresh)
                    pending += fresh
        return flows

    def _is_source(self, node: Node, wishes: Mapping[Node, list[End]]) -> bool:
        if tensor_of(node) is None:
            return False
        fixed = [self._fixed_reader(user, node) for user in node.users]
        return Layout.CHANNELS_LAST in (self._fixed_writer(node), *fixed, *wishes.get(node, ()))

    def _writer(self, node: Node) -> Node | Layout:
        producer = producer_of(node)
        return producer if self.is_flexible(producer) else self._fixed_writer(node)

    def _fixed_writer(self, node: Node) -> Layout:
        if node.target in _WRITE_BACKS:
            return self._fixed_writer(node.all_input_nodes[0])
        return self._inputs.get(node) or declared_layout(node.meta["val"])

    def _reader(self, user: Node, node: Node) -> End:
        if user.target in kernels.CONVERTING and node.meta["val"].dim() == 4:
            return None
        if node in kernels.shared_operands(user) and self.is_flexible(user):
            return user
        return self._fixed_reader(user, node)

    def _fixed_reader(self, user: Node, node: Node) -> Layout | None:
        if user.target is executorch_call_delegate:
            return declared_layout(delegates.inner_input(user, node).meta["val"])
        if user.target in _WRITE_BACKS:
            return self._fixed_writer(user.all_input_nodes[0])
        if user.target in SHAPE_QUERIES or kernels.reads_by_strides(user):
            return None
        return Layout.CONTIGUOUS


def producer_of(node: Node) -> Node:
    """The operator that computes `node`, which may be one of its several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def results_of(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem] or [node]


def tensors_around(node: Node) -> list[Node]:
    """The tensors that take the layout of the flexible operator `node`."""
    return [*kernels.shared_operands(node), *results_of(node)]
