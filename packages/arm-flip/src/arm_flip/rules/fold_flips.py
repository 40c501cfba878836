"""Remove a flip by keeping the values on one side of it in reversed order.

The reversal spreads through the symmetries of the operators that it meets, and must end wherever
it goes: in another flip, in a reduction, or in constants, which are reversed here and now.

    flip(relu(flip(x, W)), W)          ->  relu(x)
    mean(flip(x, W), W)                ->  mean(x, W)
    conv((flip(x, C) - mean) / std)    ->  conv'((x - mean') / std')
    flip(conv(flip(x, W)), W)          ->  conv(x), with a mirrored kernel

If it reaches an input, an output or an operator without that symmetry, the flip stays.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from arm_flip.rules.spellings import flip
from core_dimorder import Context, Replacement, Rewrite, Rule
from core_dimorder.graph import flipped_axes, is_flip, moved_by, operand
from core_dimorder.graph.axes import Axis, symmetries


class _Reversal:
    """All that is reversed with `start`: `values` for every user, and `constants` for one."""

    def __init__(self, start: Axis, context: Context, dead_ends: Container[Axis]) -> None:
        self.values = {start}
        self.constants: dict[tuple[Node, Node], set[int]] = defaultdict(set)
        pending, known = [start], cache(symmetries)
        while pending and pending[-1] not in dead_ends:
            value, _ = axis = pending[-1]
            groups = {node: known(node) for node in (value, *value.users)}
            if not all(any(axis in each for each in its) for its in groups.values()):
                break
            pending.pop()
            for node, its in groups.items():
                for other in set().union(*(each for each in its if axis in each)) - self.values:
                    if context.stored(other[0]) is not None:
                        self.constants[node, other[0]].add(other[1])
                    else:
                        self.values.add(other)
                        pending.append(other)
        self.is_possible = not pending

    def axes_left(self, node: Node) -> list[int]:
        """A flip keeps the axes that are reversed on both of its sides, or on neither."""
        kept, source = self.values, operand(node)
        return [a for a in flipped_axes(node) if ((node, a) in kept) == ((source, a) in kept)]


def _reversed(tensor: Any, axes: Iterable[int]) -> Tensor:
    """A copy that is trainable if `tensor` is. torch has no flip kernel for 8-bit floats."""
    bits = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    result: Tensor = bits.flip(list(axes)).view(tensor.dtype)
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(result, tensor.requires_grad) if is_parameter else result


def _carry_out(node: Node, reversal: _Reversal, context: Context) -> Rewrite:
    version = cache(lambda constant, axes: _reversed(context.stored(constant), axes))
    uses = sorted(reversal.constants.items())
    constants = {use: version(use[1], frozenset(axes)) for use, axes in uses}
    near = {each for value, _ in reversal.values for each in (value, *value.users)}
    remaining = {each: reversal.axes_left(each) for each in sorted(filter(is_flip, near))}
    changed = {each: axes for each, axes in remaining.items() if axes != flipped_axes(each)}
    replacements: dict[Node, Replacement] = {}
    for each, axes in changed.items():
        for replaced, call in moved_by(each, operand(each), partial(flip, axes=axes)).items():
            replacements[replaced] = call
            if isinstance(call, partial):
                # It may read a constant that is being reversed, itself or past a dequantize.
                (old,) = call.args
                source = constants.get((each, old), constants.get((operand(each), old), old))
                replacements[replaced] = partial(call.func, source, **call.keywords)

    gone = [axis for axis in flipped_axes(node) if axis not in remaining[node]]
    if constants:
        how = "it is folded into the constants of its neighbours"
    elif len(changed) > 1:
        how = "it cancels against another flip"
    else:
        how = "the result is the same without it"
    reason = f"removed on axis {' and '.join(map(str, gone))}: {how}"
    return Rewrite(reason, replacements, constants, origin=node)


def _check(node: Node, context: Context, *, into_constants: bool) -> Rewrite | None:
    if (value := context.stored(source := operand(node))) is not None:
        if not into_constants:
            return None
        flipped = _reversed(value, flipped_axes(node))
        return Rewrite("removed: its constant is stored reversed", {node: flipped})

    # A reversal is the same from wherever it starts, so each is worked out once in a sweep.
    dead_ends, useless = context.memo.setdefault((_check, into_constants), (set(), {}))
    for axis in flipped_axes(node):
        for start in ((node, axis), (source, axis)):
            if start in useless and axis in useless[start].axes_left(node):
                continue
            reversal = _Reversal(start, context, dead_ends)
            if not reversal.is_possible or (reversal.constants and not into_constants):
                dead_ends |= reversal.values
            elif axis in reversal.axes_left(node):
                useless |= dict.fromkeys(reversal.values, reversal)
            else:
                return _carry_out(node, reversal, context)
    return None


FOLD = Rule("fold-flip", [torch.ops.aten.flip.default], partial(_check, into_constants=True))
CANCEL = Rule("fold-flip", FOLD.operators, partial(_check, into_constants=False))
