"""Fold a constant permutation of channels into the weights around it.

The channels stay where they were made, and each reader's weights are permuted to match:

    conv(shuffle(x))                       ->  conv'(x)
    shuffle(relu(conv(x)))                 ->  relu(conv'(x))
    conv(shuffle(cat([a, b]))[:, half:])   ->  conv'(cat([a[:, quarter:], b[:, quarter:]]))

The views, slices and concats that follow the permutation are all removed. Each value that leaves
them is gathered straight from its sources, as a few slices and one concat, so channels that only
pass by a ShuffleNet block are not copied at all.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import DEQUANTIZE, is_tensor, operand, rank, reachable, shape
from core_dimorder.movement.flips import is_flip
from core_dimorder.reorder.channel_tracing import (
    SHUFFLES,
    ChannelAxes,
    Tracer,
    may_select,
    named_axes,
)
from core_dimorder.reorder.gathers import Channel, Gather, runs
from core_dimorder.reorder.operator_axes import Axis
from core_dimorder.reorder.order_transfer import Order, carry
from core_dimorder.reorder.propagation import Reordering
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite, Rule

aten = torch.ops.aten

#: The operators that can put channels out of order.
PERMUTING = (
    *(aten.permute, aten.transpose, aten.t, aten.movedim, aten.swapaxes, *SHUFFLES),
    *(aten.index.Tensor, aten.index_select.default, aten.flip.default, aten.roll.default),
    *(aten.cat.default, aten.concat.default, aten.concatenate.default, aten.stack.default),
)

# A concat of more slices than this is no clear gain over the permutation.
_MAX_SLICES = 16
# A reader with groups needs each channel in its group, and g groups can take g * g slices.
_GROUPS = (1, 2, 3, 4)
# How many nodes back a reshape may have split the channels.
_LOOK_BACK = 8


@dataclass(frozen=True)
class Folding:
    """A way to remove the permutation at `node`.

    The `movers` are the views, slices and concats that go. Each value that they gave to the rest of
    the graph is made by one of the `gathers` instead, and its readers get reordered `constants`.
    """

    node: Node
    movers: list[Node]
    gathers: list[Gather]
    constants: dict[tuple[Node, Node], Tensor]

    @property
    def reason(self) -> str:
        how = (
            "is folded into the constants of its neighbours" if self.constants else "is not needed"
        )
        slices = sum(len(gather.runs) for gather in self.gathers if len(gather.runs) > 1)
        rest = f", and {slices} slices bring the channels to their readers" if slices else ""
        return f"removed: its permutation of channels {how}{rest}"

    def rewrite(self, *, integers: bool = False, note: str = "") -> Rewrite:
        """In a quantized graph, move the `integers` themselves, or else requantize each step."""
        replacements = {gather.node: gather.call(integers=integers) for gather in self.gathers}
        # The driver erases what is replaced. An unread chunk would keep the permutation alive.
        unread = {node: node for node in self.movers if is_tensor(node) and not node.users}
        return Rewrite(
            self.reason + note, {**replacements, **unread}, self.constants, origin=self.node
        )


def find_folding(node: Node, context: Context, *, hand_on: bool = False) -> Folding | None:
    """The way to remove `node`, if it permutes channels and their order can end in constants.

    Channels are read where they were made, which keeps those tensors in memory for longer. With
    `hand_on`, the channels that skip a block are copied there: that takes time, and saves memory.
    """
    failed = context.memo.setdefault(find_folding, set())
    if node in failed or not is_tensor(node) or context.is_constant(node):
        return None
    for where in _candidate_axes(node):
        tracer = Tracer(where, context)
        if not tracer.moved(node) or not _is_out_of_order(tracer.channels(node)):
            continue
        for from_sources in (False, True):
            plan = _Plan(node, tracer, context)
            if folding := plan.make(from_sources=from_sources, hand_on=hand_on):
                return folding
        failed.update(plan.movers)
    return None


def _check(node: Node, context: Context) -> Rewrite | None:
    folding = find_folding(node, context)
    return folding.rewrite() if folding else None


FOLD_PERMUTATION = Rule("fold-permutation", PERMUTING, _check)


def _candidate_axes(node: Node) -> Iterator[ChannelAxes]:
    """Each axis that `node` might be permuting, before any reshapes split it into several."""
    axes, seen = set(named_axes(node)), list[ChannelAxes]()
    value = node
    for _ in range(_LOOK_BACK if axes else 0):
        value = operand(value)
        for axis in range(rank(value) if is_tensor(value) else 0):
            where = ChannelAxes.around(value, axis)
            if not any(map(where.matches, seen)):
                seen.append(where)
                if axes <= set(where.span(node) or ()):
                    yield where
        if not may_select(value):
            return


def _is_out_of_order(channels: list[Channel]) -> bool:
    is_distinct = len(set(channels)) == len(channels)
    return is_distinct and len(runs(channels)) > len(runs(sorted(channels)))


def _sorted_in_groups(channels: Sequence[Channel], groups: int) -> tuple[int, ...]:
    size = len(channels) // groups
    return tuple(sorted(range(len(channels)), key=lambda i: (i // size, channels[i])))


class _Plan:
    """Grows the set of `movers` to remove, and chooses an order for each value that leaves it."""

    def __init__(self, node: Node, tracer: Tracer, context: Context) -> None:
        self.movers: dict[Node, Tracer] = {}
        self._node = node
        self._context = context
        self._tracers = [tracer]
        self._reordering = Reordering(context, _Plan)
        self._undecided: list[Node] = []
        self._chosen: set[Node] = set()
        self._admit(node, tracer)

    def make(self, *, from_sources: bool, hand_on: bool) -> Folding | None:
        """Permute the readers' weights, and first those of the sources if `from_sources`."""
        if from_sources:
            self._reorder_sources()
        while self._undecided:
            value = heapq.heappop(self._undecided)
            if self._leaves(value) and not self._choose_order(value):
                return None
        leaving = sorted(filter(self._leaves, self.movers))
        if not all(map(self._is_cheap, leaving)) or not self._orders_keep_to_channels(leaving):
            return None
        gathers: list[Any] = self._gathers(leaving, set())
        if not gathers or not all(gathers) or self._reordering.copies_too_much():
            return None
        slices = sum(len(gather.runs) for gather in gathers)
        before = sum(len(runs(self.movers[value].channels(value))) for value in leaving)
        if slices >= before and slices > len(gathers):
            return None
        # A flip is one plain pass over memory, so a new concat in its place gains nothing.
        concats = sum(len(mover.all_input_nodes) > 1 for mover in self.movers)
        if is_flip(self._node) and sum(len(gather.runs) > 1 for gather in gathers) > concats:
            return None
        if hand_on and not all(gathers := self._gathers(leaving, self._passing_by())):
            return None
        return Folding(self._node, self._replaced(), gathers, self._reordering.constants())

    def _replaced(self) -> list[Node]:
        """The movers, and the earlier moves that only they read."""
        found = dict(self.movers)
        for node in reachable(self.movers, lambda each: found.keys() & each.all_input_nodes):
            for source in node.all_input_nodes:
                if found.keys() >= source.users.keys() and found[node].moved(source):
                    found.setdefault(source, found[node])
        return sorted(found)

    def _admit(self, start: Node, tracer: Tracer) -> None:
        """Add `start` to the movers, and every node that goes on moving its channels."""

        def moves(node: Node) -> bool:
            # Each reader has a dequantize of its own. They stay, to share what is gathered.
            is_read = node.target is DEQUANTIZE and not all(map(tracer.moved, node.users))
            return bool(tracer.moved(node)) and not is_read

        def onward(node: Node) -> Iterable[Node]:
            return (user for user in node.users if user not in self.movers and moves(user))

        for node in reachable([] if start in self.movers else [start], onward):
            self.movers[node] = tracer
            heapq.heappush(self._undecided, node)

    def _leaves(self, value: Node) -> bool:
        tracer = self.movers[value]
        return any(self.movers.get(user) is not tracer for user in value.users)

    def _tracer_at(self, axis: Axis) -> Tracer:
        where = ChannelAxes.around(*axis)
        known = next((each for each in self._tracers if each.where.matches(where)), None)
        if known is None:
            self._tracers.append(known := Tracer(where, self._context))
        return known

    def _ends(self, node: Node, axis: Axis, order: Order) -> bool:
        if node not in self.movers and (not may_select(node) or carry(node, axis, order)):
            return False
        return self._tracer_at(axis).moved(node) is not None

    def _spread(self, axis: Axis, order: tuple[int, ...]) -> bool:
        seen = len(self._reordering.ended)
        if not self._reordering.spread(axis, order, self._ends):
            return False
        for node, end in self._reordering.ended[seen:]:
            self._admit(node, self._tracer_at(end))
        return True

    def _axis(self, value: Node, tracer: Tracer) -> Axis:
        """The channel axis of `value`, or axis -1 if it has one channel or they span several."""
        axes = tracer.where.of_value(value)
        return value, axes[0] if len(axes) == 1 else -1

    def _reorder_sources(self) -> None:
        """Have each source make its channels in the order in which they are read."""
        tracer = self.movers[self._node]
        wanted: dict[Node, dict[int, None]] = {}
        for value in sorted(filter(self._leaves, self.movers)):
            for source, index in tracer.channels(value) if is_tensor(value) else ():
                wanted.setdefault(source, {})[index] = None
        for source, indices in wanted.items():
            axis = self._axis(source, tracer)
            if axis[1] >= 0 and self._context.stored(source) is None:
                order = tuple(indices | dict.fromkeys(range(shape(source)[axis[1]])))
                if order != tuple(sorted(order)):
                    self._spread(axis, order)

    def _held(self, value: Node) -> list[Channel]:
        """Where each channel of `value` lies, with the orders that have been chosen so far."""
        tracer, orders = self.movers[value], self._reordering.values
        channels = tracer.channels(value)
        if order := orders.get(self._axis(value, tracer)):
            channels = [channels[index] for index in order]
        places = {
            source: {index: place for place, index in enumerate(order)}
            for source in {source for source, _ in channels}
            if (order := orders.get(self._axis(source, tracer)))
        }
        return [(s, places[s][index] if s in places else index) for s, index in channels]

    def _choose_order(self, value: Node) -> bool:
        """Keep `value` in the order that takes the fewest slices and that its readers accept."""
        if not is_tensor(value):
            return False
        axis, channels = self._axis(value, self.movers[value]), self._held(value)
        for groups in _GROUPS if axis[1] >= 0 else ():
            if len(channels) % groups:
                continue
            order = _sorted_in_groups(channels, groups)
            slices = len(runs([channels[index] for index in order]))
            if slices < len(runs(channels)) and slices <= _MAX_SLICES and self._spread(axis, order):
                self._chosen.add(value)
                return True
        return self._is_cheap(value)

    def _is_cheap(self, value: Node) -> bool:
        channels = self._held(value)
        limit = _MAX_SLICES if value in self._chosen else len(runs(sorted(channels)))
        return len(runs(channels)) <= min(limit, _MAX_SLICES)

    def _orders_keep_to_channels(self, leaving: list[Node]) -> bool:
        """Whether the movers and their sources are reordered only along their channel axis."""
        ends = list(self.movers.items())
        for value in leaving:
            tracer = self.movers[value]
            ends += {(source, tracer) for source, _ in tracer.channels(value)}
        ordered: dict[Node, set[Axis]] = {}
        for axis in self._reordering.values:
            ordered.setdefault(axis[0], set()).add(axis)
        return all(ordered.get(node, set()) <= {self._axis(node, its)} for node, its in ends)

    def _passing_by(self) -> set[Node]:
        """The values that are only concatenated again, as integers if they are quantized."""
        parts = (p for n in self.movers if len(n.all_input_nodes) > 1 for p in n.all_input_nodes)
        found = {operand(part) if part.target is DEQUANTIZE else part for part in parts}
        inside = (part for part in found if part in self.movers and not self._leaves(part))
        return {part for part in inside if self._axis(part, self.movers[part])[1] >= 0}

    def _gathers(self, leaving: list[Node], passing: set[Node]) -> list[Any]:
        """A gather, or None, for each value. Later ones read the copies that are `passing`."""
        gathers, copies_in = [], dict[Tracer, dict[Channel, Channel]]()
        for value in sorted({*leaving, *passing}):
            tracer = self.movers[value]
            copies = copies_in.setdefault(tracer, {})
            held = sorted(self._held(value)) if value in passing else self._held(value)
            gathers.append(Gather.of(value, [copies.get(c, c) for c in held], tracer))
            if value in passing:
                copies |= {channel: (value, place) for place, channel in enumerate(held)}
        return gathers
