"""Store a tensor with one axis in another order, and find what else must then be reordered.

    conv2(relu(conv1(x))), with conv1's result reversed along its channels
        ->  relu's result is reversed too, and so are conv1's filters and conv2's input channels

The order spreads forwards and backwards through each operator's symmetries. It may end in a
reduction, in a constant, or in a node that the caller will rebuild. The search fails if it reaches
an input, an output or an operator that has no such symmetry.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from core_dimorder.graph import shape
from core_dimorder.reorder.operator_axes import Axis
from core_dimorder.reorder.order_transfer import MIRROR, Order, carry
from core_dimorder.rules.context import Context

# A shared weight is copied before it is reordered. Beyond this, flash is dearer than the move.
MAX_COPIED_ELEMENTS = 2**16

#: Whether the caller will rebuild a node so that it copes with an order on one of its axes.
Ends = Callable[[Node, Axis, Order], bool]


class Reordering:
    """The axes that change order. One of `values` changes for every user, a constant for one.

    Searches with the same `key` remember their failures for one sweep of the driver, so that many
    moves around one obstacle take linear time.
    """

    def __init__(self, context: Context, key: object = None) -> None:
        self.values: dict[Axis, Order] = {}
        #: Where the orders ended because `ends` said so.
        self.ended: list[tuple[Node, Axis]] = []
        self._constants: dict[tuple[Node, Axis], Order] = {}
        self._context = context
        self._key = key
        self._dead_ends: set[tuple[Axis, Order]] = (
            set() if key is None else context.memo.setdefault((Reordering, key), set())
        )

    def give_up(self) -> None:
        """Have later searches with this key fail as soon as they reach one of these orders."""
        self._dead_ends.update(self.values.items())

    def spread(self, start: Axis, order: Order, ends: Ends = lambda *_: False) -> bool:
        """Add `start` in `order`, with all that must follow, or add nothing and return False."""
        found = Reordering(self._context, self._key)
        if start in self.values or not found._search(start, order, ends):
            found.give_up()
            return False
        if any(axis in self.values for axis in found.values):
            return False
        if any(use in self._constants for use in found._constants):
            return False
        self.values |= found.values
        self.ended += found.ended
        self._constants |= found._constants
        return True

    def _search(self, start: Axis, order: Order, ends: Ends) -> bool:
        self.values[start] = order
        pending, settled = [start], set[tuple[Node, Axis]]()
        while pending:
            axis = pending.pop()
            value, order = axis[0], self.values[axis]
            if (axis, order) in self._dead_ends:
                return False
            for node in (value, *value.users):
                if (node, axis) in settled:
                    continue
                if ends(node, axis, order):
                    self.ended.append((node, axis))
                    continue
                followers = carry(node, axis, order)
                if followers is None:
                    return False
                for other, its_order in followers.items():
                    settled.add((node, other))
                    if self._context.stored(other[0]) is not None:
                        known = self._constants.setdefault((node, other), its_order)
                    else:
                        pending += [] if other in self.values else [other]
                        known = self.values.setdefault(other, its_order)
                    if known != its_order:
                        return False
        return True

    @property
    def changes_constants(self) -> bool:
        return bool(self._constants)

    def constants(self) -> dict[tuple[Node, Node], Tensor]:
        """The reordered constants, as `Rewrite.constants` takes them."""
        made: dict[object, Tensor] = {}
        result = {}
        for (user, constant), orders in sorted(self._by_use().items()):
            version = (constant, frozenset(orders.items()))
            if version not in made:
                stored: Any = self._context.stored(constant)
                made[version] = reordered(stored, orders)
            result[user, constant] = made[version]
        return result

    def copies_too_much(self) -> bool:
        """Whether the constants that must also stay as they are exceed `MAX_COPIED_ELEMENTS`."""
        uses = self._by_use()
        sizes = {constant: math.prod(shape(constant)) for _, constant in uses}
        if sum(sizes.values()) <= MAX_COPIED_ELEMENTS:
            return False

        def is_shared(constant: Node) -> bool:
            versions = {frozenset(uses.get((u, constant), {}).items()) for u in constant.users}
            return len(versions) > 1 or _has_twin(constant, self._context)

        return sum(sizes[each] for each in filter(is_shared, sizes)) > MAX_COPIED_ELEMENTS

    def _by_use(self) -> dict[tuple[Node, Node], dict[int, Order]]:
        uses: dict[tuple[Node, Node], dict[int, Order]] = defaultdict(dict)
        for (user, (constant, axis)), order in self._constants.items():
            uses[user, constant][axis] = order
        return uses


def reordered(tensor: Tensor, orders: dict[int, Order]) -> Tensor:
    """A copy of `tensor` with an order on some axes, and trainable if `tensor` is."""
    # torch has no flip kernel for 8-bit floats.
    result = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    for axis, order in orders.items():
        if order is MIRROR:
            result = result.flip(axis)
        else:
            result = result.index_select(axis, torch.tensor(order, device=result.device))
    result = result.view(tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(result, requires_grad=tensor.requires_grad)
    return result


def _has_twin(constant: Node, context: Context) -> bool:
    """Whether an equal constant exists. Arm's quantizer gives each use of a weight its own."""
    if _has_twin not in context.memo:
        context.memo[_has_twin] = _by_sample(constant.graph, context)
    value: Any = context.stored(constant)
    alike = context.memo[_has_twin].get(_sample(value), ())
    return any(other is not constant and torch.equal(twin, value) for other, twin in alike)


def _by_sample(graph: Graph, context: Context) -> dict[object, list[tuple[Node, Tensor]]]:
    groups = defaultdict(list)
    for node in (*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")):
        if (value := context.stored(node)) is not None:
            groups[_sample(value)].append((node, value))
    return groups


def _sample(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tuple(tensor.flatten()[:32].tolist())
