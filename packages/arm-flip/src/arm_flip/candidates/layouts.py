"""Run a region in another layout, so that the transposes at its edges cancel.

permute -> flip(H) -> permute            becomes   flip(axis 1), on the NHWC tensor itself
permute -> slices -> concat -> permute   becomes   slices and a concat of the NHWC tensor
permute -> slices q, k and v             becomes   three slices, each with a smaller permute
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner, rearrange, trace_back
from arm_flip.candidates.rearrangements import Rearrangement
from arm_flip.candidates.regions import ON_AN_AXIS, AxisOrder, Region, data_operands, regions
from arm_flip.tosa.ir import CONSTANT, Network, Sizes, Value, cat, resized

T = TypeVar("T")


def layout_matches(network: Network, planner: Planner, operators: set[str]) -> Iterator[Match]:
    for region in regions(network, operators, planner.target):
        # A finding names what stood in the way of Arm's own cancelling.
        obstacles = (m for op in ("FLIP", "PAD", "CONCAT") for m in region.members if m.op == op)
        yield Match(
            "layout",
            next(obstacles, region.members[0]),
            frozenset((*region.members, *region.inbound, *region.outbound)),
            functools.partial(_candidates, region, network, planner),
        )


def _candidates(region: Region, network: Network, planner: Planner) -> Iterator[Candidate]:
    on_ethos_u = bool(planner.target.vela_flags)
    layouts = region.layouts(planner.target)
    if len(layouts) == 1 and not region.flipped_axes:
        return
    # An Ethos-U85 can fuse a flip and a plain transpose with the layer before them.
    varies = on_ethos_u and region.flipped_axes
    merges, plans = ((False, True), (False, True)) if varies else ((False,), (True,))
    for layout, merged, planned in itertools.product(layouts, merges, plans):
        builder = _Builder(layout, network, planner if planned else None, merged=merged)
        order = [axis for axis in layout if axis is not None]
        reason = f"runs with its axes in the order {tuple(order)}"
        if order == sorted(order):
            reason = "keeps its layout, with cheaper operators to move the data"
        yield Candidate(reason, builder.rebuild(region))


class _Builder:
    """Writes the operators of a region anew, with their axes in the order `layout`."""

    def __init__(
        self, layout: AxisOrder, network: Network, planner: Planner | None, *, merged: bool
    ):
        self._layout = layout
        self._axes = [axis for axis in layout if axis is not None]
        self._network = network
        self._planner = planner
        self._merged = merged
        self._rebuilt: dict[Value, Value] = {}
        self._arranged: dict[tuple[Value, Rearrangement], Value] = {}

    def rebuild(self, region: Region) -> dict[Value, Value]:
        for member in region.members:
            self._rebuilt[member] = self._member(member)
        identity = Rearrangement.identity
        replaced = (*region.members, *region.sinks)
        return {old: self._arrange(old, identity(old.size), old.shape) for old in replaced}

    def _member(self, old: Value) -> Value:
        if old.op == "CONCAT" and old.shape[old.axis] > 1:
            parts = [self._read(part) for part in old.args[0]]
            return self._concat(parts, self._layout.index(old.axis)).but(origin=old.origin)
        operands = {operand: self._read(operand) for operand in data_operands(old)}
        x = operands[old.operands[0]]
        shape = self._in_layout(old.shape, 1)
        if old.op == "SLICE":
            return x.window(self._in_layout(old.starts, 0), shape)
        if old.op == "FLIP":
            axes = {
                i for i, axis in enumerate(self._layout) if axis in old.args[1] and shape[i] > 1
            }
            if x.op == "FLIP" and self._network.only_user(old.operands[0]) is old:
                x, axes = x.args[0], axes ^ set(x.args[1])
            return x.flip(axes, merged=self._merged).but(origin=old.origin)
        new = old.reading(lambda operand: operands.get(operand, operand)).but(shape=shape)
        if old.op == "PAD":
            amounts = old.args[1].sizes
            pairs = self._in_layout(list(zip(amounts[::2], amounts[1::2], strict=True)), (0, 0))
            return new.but(args=(x, Sizes(tuple(itertools.chain(*pairs)))))
        if old.op in ON_AN_AXIS:
            return new.but(kwargs={**old.kwargs, "axis": self._layout.index(old.axis)})
        return new

    def _concat(self, parts: list[Value], axis: int) -> Value:
        """Arm pads one row at a time. Rows that follow each other are one slice."""
        joined = parts[:1]
        for part in parts[1:]:
            last = joined[-1]
            if part.op == last.op == "SLICE" and part.operands == last.operands:
                end = resized(last.starts, axis, last.starts[axis] + last.shape[axis])
                if part.starts == end:
                    length = last.shape[axis] + part.shape[axis]
                    shape = resized(last.shape, axis, length)
                    joined[-1] = last.operands[0].window(last.starts, shape)
                    continue
            joined.append(part)
        return cat(joined, axis)

    def _in_layout(self, by_axis: Sequence[T], unit: T) -> tuple[T, ...]:
        return tuple(unit if axis is None else by_axis[axis] for axis in self._layout)

    def _read(self, old: Value) -> Value:
        if old in self._rebuilt:
            return self._rebuilt[old]
        goal = Rearrangement.of(old.shape, self._axes)
        return self._arrange(old, goal, self._in_layout(old.shape, 1))

    def _arrange(self, old: Value, goal: Rearrangement, shape: tuple[int, ...]) -> Value:
        """`goal` on the elements of `old`, with one rearrangement at most, if one will do."""
        source, goal, _ = trace_back(old, goal)
        if source in self._rebuilt:
            back = Rearrangement.of(source.shape, self._axes).inverse
            source, goal, _ = trace_back(rearrange(self._rebuilt[source], back, source.shape), goal)
        if (source, goal) not in self._arranged:
            planner = self._planner if source.op != CONSTANT else None
            plan = planner.plan(goal, source.dtype) if planner else ()
            new = rearrange(source, goal, shape, plan)
            self._arranged[source, goal] = new.but(origin=old.origin) if goal.moves else new
        return self._arranged[source, goal].reshape(shape)
