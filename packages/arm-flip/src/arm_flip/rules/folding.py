"""Remove a flip by keeping the values on one side of it in reversed order.

The reversal spreads through the symmetries of the operators that it meets, and must end wherever
it goes: in another flip, in a reduction, or in constants, which are reversed here and now.

    flip(relu(flip(x, W)), W)          ->  relu(x)
    mean(flip(x, W), W)                ->  mean(x, W)
    conv((flip(x, C) - mean) / std)    ->  conv'((x - mean') / std')
    flip(conv(flip(x, W)), W)          ->  conv(x), with a mirrored kernel

If it reaches an input, an output or an operator without that symmetry, the flip stays.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from arm_flip.rules.movement import moved_by
from arm_flip.rules.spellings import flip
from core_dimorder import Context, Rewrite, Rule
from core_dimorder.graph import is_static, operand, rank, shape
from core_dimorder.movement.flips import flipped_axes, is_flip
from core_dimorder.movement.symmetries import Axis, symmetries

aten = torch.ops.aten

# A shared weight is copied before it is reversed. Beyond this, flash is dearer than the flip.
MAX_COPIED_ELEMENTS = 2**16


@dataclass
class _Reversal:
    """The axes to keep reversed: of values for all their users, and of constants for one user."""

    values: set[Axis] = field(default_factory=set)
    constants: dict[tuple[Node, Node], set[int]] = field(default_factory=lambda: defaultdict(set))

    def remaining_axes(self, flip: Node) -> list[int]:
        """A flip keeps the axes that are reversed on both of its sides, or on neither."""
        return [
            axis
            for axis in flipped_axes(flip)
            if ((flip, axis) in self.values) == ((operand(flip), axis) in self.values)
        ]

    def changed_flips(self) -> list[Node]:
        near = {node for value, _ in self.values for node in (value, *value.users) if is_flip(node)}
        return sorted(node for node in near if self.remaining_axes(node) != flipped_axes(node))

    def leaves_an_original(self, constant: Node) -> bool:
        """Whether the users of `constant` will read more than one version of it."""
        versions = {frozenset(self.constants.get((user, constant), ())) for user in constant.users}
        return len(versions) > 1


def _stored(node: Node, context: Context) -> Tensor | None:
    return context.constant(node) if node.op in ("placeholder", "get_attr") else None


def _spread(start: Axis, context: Context) -> _Reversal | None:
    """All that must be reversed along with `start`, or None if some of it cannot be."""
    reversal, pending = _Reversal({start}), [start]
    known: dict[Node, list[set[Axis]]] = {}
    while pending:
        value, axis = pending.pop()
        for node in (value, *value.users):
            if node not in known:
                # The flip of a constant is about to become a constant itself.
                waits = is_flip(node) and _stored(operand(node), context) is not None
                known[node] = [] if waits else symmetries(node)
            together = set().union(*(each for each in known[node] if (value, axis) in each))
            if not together:
                return None
            for other, other_axis in together - reversal.values:
                if _stored(other, context) is not None:
                    reversal.constants[node, other].add(other_axis)
                else:
                    reversal.values.add((other, other_axis))
                    pending.append((other, other_axis))
    return reversal


def _like(original: Tensor, value: Tensor) -> Tensor:
    """`value`, trainable if `original` is."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(value.detach(), requires_grad=original.requires_grad)
    return value.detach()


def _reversed(tensor: Tensor, axes: frozenset[int]) -> Tensor:
    # torch has no flip kernel for 8-bit floats.
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return _like(tensor, bits.flip(sorted(axes)).view(tensor.dtype))


def _has_twin(constant: Node, context: Context) -> bool:
    """Whether an equal constant exists. Arm's quantizer gives each use of a weight its own."""
    value: Any = _stored(constant, context)
    for other in constant.graph.find_nodes(op=constant.op):
        if other is not constant and is_static(other) and shape(other) == shape(constant):
            twin = _stored(other, context)
            if twin is not None and twin.dtype == value.dtype and torch.equal(twin, value):
                return True
    return False


def _may_copy(reversal: _Reversal, context: Context, budget: int) -> bool:
    sizes = {constant: math.prod(shape(constant)) for _, constant in reversal.constants}
    if sum(sizes.values()) <= budget:
        return True
    shared = filter(
        lambda c: reversal.leaves_an_original(c) or (budget and _has_twin(c, context)), sizes
    )
    return sum(sizes[constant] for constant in shared) <= budget


def _carry_out(node: Node, reversal: _Reversal, context: Context) -> Rewrite:
    versions: dict[tuple[Node, frozenset[int]], Tensor] = {}
    constants = {}
    for (user, constant), axes in sorted(reversal.constants.items()):
        key = (constant, frozenset(axes))
        if key not in versions:
            value: Any = _stored(constant, context)
            versions[key] = _reversed(value, key[1])
        constants[user, constant] = versions[key]

    flips = reversal.changed_flips()
    replacements: dict[Node, partial[Any]] = {}
    for each in flips:
        move = partial(flip, axes=reversal.remaining_axes(each))
        for replaced, call in moved_by(each, move).items():
            # The call may read past a dequantize, to a constant that is being reversed.
            source = constants.get((operand(each), call.args[0]), call.args[0])
            replacements[replaced] = partial(call.func, source, **call.keywords)

    gone = [str(axis) for axis in flipped_axes(node) if axis not in reversal.remaining_axes(node)]
    if constants:
        how = "it is folded into the constants of its neighbours"
    elif len(flips) > 1:
        how = "it cancels against another flip"
    else:
        how = "the result is the same without it"
    reason = f"removed on axis {' and '.join(gone)}: {how}"
    return Rewrite(reason, replacements, constants, origin=node)


def _check_fold(node: Node, context: Context, budget: int) -> Rewrite | None:
    source = operand(node)
    if (value := _stored(source, context)) is not None:
        if len(source.users) > 1 and value.numel() > budget:
            return None
        flipped = _reversed(value, frozenset(flipped_axes(node)))
        return Rewrite("removed: its constant is stored reversed", {node: flipped})
    for axis in flipped_axes(node):
        for side in (node, source):
            reversal = _spread((side, axis), context)
            removes_axis = reversal is not None and axis not in reversal.remaining_axes(node)
            if reversal and removes_axis and _may_copy(reversal, context, budget):
                return _carry_out(node, reversal, context)
    return None


def _check_flattened(node: Node, context: Context) -> Rewrite | None:
    """linear(flatten(flip(x))): the flip reverses only a part of the axis that the weight reads."""
    flatten = next(iter(node.users), node)
    linear = next(iter(flatten.users), node)
    reshapes = (aten.flatten.using_ints, aten.view.default, aten.reshape.default)
    if flatten.target not in reshapes or linear.target is not aten.linear.default:
        return None
    weight = linear.all_input_nodes[min(1, len(linear.all_input_nodes) - 1)]
    value = _stored(weight, context)
    if value is None or linear.args[:2] != (flatten, weight) or not is_static(node):
        return None
    tails = (shape(node)[first:] for first in range(min(flipped_axes(node)) + 1))
    merged = next((tail for tail in tails if math.prod(tail) == value.shape[-1]), None)
    if merged is None or any(len(each.users) > 1 for each in (node, flatten, weight)):
        return None
    axes = [axis - rank(node) for axis in flipped_axes(node)]
    folded = _like(value, value.unflatten(-1, merged).flip(axes).reshape(value.shape))
    reason = "removed: it is folded into the weight of the linear layer"
    return Rewrite(reason, {node: operand(node)}, {(linear, weight): folded})


FOLD = Rule("fold-flip", {aten.flip.default}, partial(_check_fold, budget=MAX_COPIED_ELEMENTS))
FOLD_UNSHARED = Rule("fold-flip", {aten.flip.default}, partial(_check_fold, budget=0))
FOLD_INTO_FLATTENED = Rule("fold-flattened-flip", {aten.flip.default}, _check_flattened)
