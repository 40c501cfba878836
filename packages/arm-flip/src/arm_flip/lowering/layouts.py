"""The forms that a region can take, and the graph edit that gives it one.

A form is a layout, and a choice of whether to merge axes:

    permute -> flip(H) -> permute   becomes   flip(axis 1), on the NHWC tensor itself
    flip(H, W) of (N, H, W, C)      becomes   flip(axis 2) of a view (1, N, H * W, C)
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from arm_flip.lowering.regions import (
    CAT,
    FLIP,
    PERMUTE,
    SLICE,
    VIEW,
    Layout,
    Region,
    continues,
    data_operands,
)
from arm_flip.lowering.target import META_KEY, Target, is_marked
from core_dimorder.graph import arguments, operand, provenance, rank, shape
from core_dimorder.movement.flips import flipped_axes


@dataclass(frozen=True)
class Form:
    """Run in `layout`. If `merged`, flip each run of adjacent axes as one axis of a view."""

    layout: Layout
    merged: bool


def forms(region: Region, target: Target) -> list[Form]:
    """The forms worth pricing. The first keeps the region's layout."""
    own = tuple(range(rank(region.members[0])))
    needed = {axis for node in region.members for axis in _axes_in_use(node)}
    layouts: list[Layout] = [own, *(port.layout for port in (*region.sources, *region.sinks))]
    if target.vela_flags:
        # An Ethos-U works along the last axis, so a flip with little behind it wastes the NPU.
        # Try the last two axes swapped, and the flipped axes in front.
        *front, before_last, last = [None] * (4 - len(needed)) + sorted(needed)
        layouts.append((*front, last, before_last))
        flips = filter(is_marked, region.members)
        flipped = {axis for flip in flips for axis in flipped_axes(flip)}
        layouts.append(tuple(sorted(own, key=lambda a: (a in needed, a not in flipped))))
    usable = [each for each in dict.fromkeys(layouts) if each and needed <= set(each)] or [own]
    merges = (False, True) if target.vela_flags else (False,)
    return [Form(layout, merged) for layout in usable for merged in merges]


def apply_form(region: Region, form: Form, target: Target) -> None:
    """Rebuild `region` in `form`, in the graph that it belongs to."""
    graph = region.members[0].graph
    builder = _Builder(region, form, target)
    for member in region.members:
        with graph.inserting_before(member):
            builder.rebuild(member)
    successors = {}
    for sink in region.sinks:
        with graph.inserting_before(sink.node):
            rebuilt = builder.rebuilt[sink.value]
            arranged = builder.arrange(rebuilt, form.layout, sink.layout, shape(sink.value))
            successors[sink.node] = _view(arranged, shape(sink.node))
    for node, successor in successors.items():
        node.replace_all_uses_with(successor)
    for node in reversed(region.nodes):
        if not node.users:
            graph.erase_node(node)


def _axes_in_use(node: Node) -> Iterator[int]:
    yield from (axis for axis, size in enumerate(shape(node)) if size > 1)
    if node.target in (CAT, SLICE):
        yield arguments(node)["dim"] % rank(node)


def _shape_in(layout: Layout, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis is None else sizes[axis] for axis in layout)


def _without_units(layout: Layout, sizes: Sequence[int]) -> Layout:
    return tuple(None if axis is None or sizes[axis] == 1 else axis for axis in layout)


class _Builder:
    def __init__(self, region: Region, form: Form, target: Target) -> None:
        self.rebuilt: dict[Node, Node] = {}
        self._sources = {port.value: port for port in region.sources}
        self._members = set(region.members)
        self._layout = form.layout
        self._merged = form.merged
        self._target = target

    def rebuild(self, member: Node) -> None:
        if is_marked(member):
            if not any(self._joins(member, user) for user in member.users):
                self.rebuilt[member] = self._rebuild_flips(member)
            return
        operands = {value: self._read(value) for value in data_operands(member)}
        node = member.graph.node_copy(member, lambda value: operands.get(value, value))
        node.meta["val"] = member.meta["val"].new_empty(_shape_in(self._layout, shape(member)))
        if node.target in (CAT, SLICE):
            position = self._layout.index(arguments(member)["dim"] % rank(member))
            node.args, node.kwargs = tuple({**arguments(node), "dim": position}.values()), {}
        self.rebuilt[member] = node

    def arrange(self, node: Node, old: Layout, new: Layout, sizes: Sequence[int]) -> Node:
        """Bring `node` from one layout to another, with a permute only if elements must move."""
        old, new = _without_units(old, sizes), _without_units(new, sizes)
        if [a for a in old if a is not None] != [a for a in new if a is not None]:
            length = max(len(old), len(new))
            before, after = ((None,) * (length - len(each)) + each for each in (old, new))
            units = (position for position, axis in enumerate(before) if axis is None)
            dims = [next(units) if axis is None else before.index(axis) for axis in after]
            node = _view(node, _shape_in(before, sizes))
            node = _add(PERMUTE, node, dims, _shape_in(after, sizes))
        return _view(node, _shape_in(new, sizes))

    def _read(self, value: Node) -> Node:
        if value not in self.rebuilt:
            port = self._sources[value]
            self.rebuilt[value] = self.arrange(port.node, port.layout, self._layout, shape(value))
        return self.rebuilt[value]

    def _joins(self, first: Node, second: Node) -> bool:
        return {first, second} <= self._members and continues(first, second)

    def _rebuild_flips(self, last: Node) -> Node:
        first, axes = last, set(flipped_axes(last))
        while self._joins(operand(first), first):
            first = operand(first)
            axes ^= set(flipped_axes(first))
        node = self._read(operand(first))
        sizes = shape(node)
        positions = [i for i, axis in enumerate(self._layout) if axis in axes and sizes[i] > 1]
        if positions and not self._merged and self._target.accepts(len(sizes), positions):
            return self._flip(node, positions, last)
        # Even a flip that moves nothing stays an operator: Arm's backend fails on an empty graph.
        for start, stop in _runs(positions, sizes) or [(0, 0)]:
            parts = (sizes[:start], sizes[start:stop], sizes[stop:])
            node = self._flip(_view(node, (1, *map(math.prod, parts))), [2], last)
        return _view(node, sizes)

    def _flip(self, source: Node, axes: list[int], original: Node) -> Node:
        node = _add(FLIP, source, axes, shape(source))
        node.meta = {**original.meta, META_KEY: self._target, "val": node.meta["val"]}
        return node


def _runs(positions: list[int], sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The spans of `positions` that only axes of size 1 interrupt: [1, 2, 4] -> (1, 3), (4, 5)."""
    real = [position for position, size in enumerate(sizes) if size > 1]
    runs = [list(run) for flips, run in itertools.groupby(real, positions.__contains__) if flips]
    return [(run[0], run[-1] + 1) for run in runs]


def _view(node: Node, sizes: Sequence[int]) -> Node:
    return node if shape(node) == tuple(sizes) else _add(VIEW, node, list(sizes), sizes)


def _add(operator: Any, source: Node, argument: list[int], sizes: Sequence[int]) -> Node:
    node = source.graph.call_function(operator, (source, argument))
    node.meta = provenance(source)
    node.meta["val"] = source.meta["val"].new_empty(sizes)
    return node
