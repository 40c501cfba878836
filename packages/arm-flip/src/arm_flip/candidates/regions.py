"""The operators that can run in any layout, and the layouts that are worth trying for them.

Arm's backend wraps each convolution in permutes, and cancels those that meet. It moves none across
a flip or a pad, so they pile up on both sides:

    conv -> permute -> [ slices -> concat ] -> permute -> conv
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from arm_flip.candidates.plans import is_rearrangement, rearrangements_of, trace_back
from arm_flip.candidates.rearrangements import Rearrangement
from arm_flip.target import Target
from arm_flip.tosa.graphs import SPECIAL_TYPE
from arm_flip.tosa.ir import Network, Value
from arm_flip.tosa.layers import Layer, is_per_channel
from core_dimorder.graph import reachable

# A layout: the axis of the region at each position in memory, or None for an axis of size 1.
AxisOrder = tuple[int | None, ...]

MOVES = {"FLIP", "SLICE", "CONCAT", "PAD"}
ON_AN_AXIS = {"CONCAT", "REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN"}
_ELEMENTWISE = {
    *("ADD", "SUB", "MUL", "POW", "MAXIMUM", "MINIMUM", "ABS", "NEGATE", "CEIL", "FLOOR"),
    *("RESCALE", "TABLE", "CLAMP", "RECIPROCAL", "RSQRT", "EXP", "LOG", "SIGMOID", "TANH", "ERF"),
    *("SIN", "COS", "CLZ", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR", "BITWISE_NOT"),
    *("ARITHMETIC_RIGHT_SHIFT", "LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT"),
}
ANY_LAYOUT = {*MOVES, *ON_AN_AXIS, *_ELEMENTWISE}


@dataclass(frozen=True)
class Region:
    """`members` share one layout. Reshapes and transposes lead to them, and on to the `sinks`."""

    members: list[Value]
    inbound: list[Value]
    outbound: list[Value]
    sinks: list[Value]

    @classmethod
    def around(cls, members: set[Value], network: Network) -> "Region":
        operands = {operand for member in members for operand in data_operands(member)}
        inbound = {each for operand in operands - members for each in trace_back(operand)[2]}
        outbound = rearrangements_of(members, network)
        sinks = [sink for sink in network.leaving(members | outbound) if sink in outbound]
        ordered = network.sorted
        return cls(ordered(members), ordered(inbound), ordered(outbound), sinks)

    @property
    def flipped_axes(self) -> set[int]:
        return {axis for each in self.members if each.op == "FLIP" for axis in each.args[1]}

    def layouts(self, target: Target) -> list[AxisOrder]:
        """The region's own layout, and those of its neighbours."""
        own = tuple(range(len(self.members[0].shape)))
        needed = {axis for member in self.members for axis in _axes_in_use(member)}
        layouts: list[AxisOrder] = [own]
        for operand in dict.fromkeys(each for m in self.members for each in data_operands(m)):
            source, goal, _ = trace_back(operand)
            layouts += [_layout_of(source.shape, goal, operand.shape)] if goal.moves else []
        for sink in self.sinks:
            member, goal, _ = trace_back(sink)
            if goal.moves and member in self.members:
                layouts.append(_layout_of(sink.shape, goal.inverse, member.shape))
        if target.vela_flags and (flipped := self.flipped_axes):
            # An Ethos-U works along the last axis, so a flip with little behind it wastes the NPU.
            # Try the last two axes swapped, and the flipped axes in front.
            *front, before_last, last = [None] * (4 - len(needed)) + sorted(needed)
            layouts.append((*front, last, before_last))
            layouts.append(tuple(sorted(own, key=lambda a: (a in needed, a not in flipped))))
        return [layout for layout in dict.fromkeys(layouts) if needed <= set(layout)]


def regions(network: Network, operators: set[str], target: Target) -> Iterator[Region]:
    """Each connected group of `operators` that has a flip in it, or a transpose next to it."""
    movable = {v for v in network.values if v.op in operators and _is_movable(v, network, target)}

    def neighbours(value: Value) -> list[Value]:
        shared = filter(is_rearrangement, data_operands(value))
        siblings = [user for operand in shared for user in network.users[operand]]
        return [v for v in (*value.operands, *network.users[value], *siblings) if v in movable]

    seen: set[Value] = set()
    for value in network.sorted(movable):
        if value not in seen:
            members = set(reachable([value], neighbours))
            seen |= members
            region = Region.around(members, network)
            edges = (*region.inbound, *region.outbound)
            if region.flipped_axes or any(each.op != "RESHAPE" for each in edges):
                yield region


def data_operands(value: Value) -> Sequence[Value]:
    """The operands that share the layout of `value`. A lookup table does not."""
    return value.operands[:1] if value.op == "TABLE" else value.operands


def _is_movable(value: Value, network: Network, target: Target) -> bool:
    return (
        all(each.is_fixed for each in (value, *value.operands))
        and all(
            len(each.shape) == len(value.shape)
            and target.can_move(each.dtype)
            and not each.meta.get(SPECIAL_TYPE)
            for each in (value, *data_operands(value))
        )
        and not is_per_channel(value)
        and Layer.holding(value, network) is None
    )


def _axes_in_use(member: Value) -> Iterator[int]:
    for value in (member, *data_operands(member)):
        yield from (axis for axis, size in enumerate(value.shape) if size > 1)
    if member.op in ON_AN_AXIS:
        yield member.axis


def _layout_of(far: Sequence[int], goal: Rearrangement, near: Sequence[int]) -> AxisOrder:
    """The layout of a neighbour of shape `far`, which `goal` turns into the region's `near`."""
    strides = {
        axis: max(s for _, s in each) for axis, each in enumerate(goal.axes(near) or []) if each
    }
    order = sorted(strides, key=strides.__getitem__, reverse=True)
    if [size for size in far if size > 1] == [near[axis] for axis in order]:
        return tuple(order.pop(0) if size > 1 else None for size in far)
    return (*[None] * (4 - len(order)), *order)
