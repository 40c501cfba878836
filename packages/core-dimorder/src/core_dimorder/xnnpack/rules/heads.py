"""The head of a camera model, in the layout that the data has and inside the delegate.

x.argmax(1)                               ->  two max poolings over the channels, and a cast
y * (a == b)                              ->  y * (floor(clamp(-|a - b|, -1, 0)) + 1)
x.round().to(uint8).permute(0, 2, 3, 1)   ->  a permute and a rounding in floats, and then the cast
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder.camera.steps import readers
from core_dimorder.graph import (
    dtype,
    is_cast,
    is_static,
    name_of,
    operand,
    operator_of,
    rank,
    shape,
)
from core_dimorder.graph.axes import is_permute, is_pointwise, is_reshape, permuted_axes
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite
from core_dimorder.xnnpack.rules.forecasts import SHORT_RUN, arrives_in_nhwc, pixels

aten = torch.ops.aten

_MAX_CLASSES = 2.0**24
# Floats of this size have no fraction, so adding it rounds to the nearest even whole number.
_WHOLE = 1.5 * 2**23


def _is_float_image(node: Node) -> bool:
    return is_static(node) and rank(node) == 4 and dtype(node) == torch.float32


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(shape(node)) if size != 1]


def _rearranges(node: Node) -> bool:
    """Whether `node` permutes axes, or only adds or drops some of size 1."""
    if not (is_reshape(node) or name_of(node) in ("select", "contiguous")):
        return is_permute(node) and is_static(node)
    if not (is_static(node) and is_static(operand(node))):
        return False
    return [n for n in shape(node) if n != 1] == [n for n in shape(operand(node)) if n != 1]


def _order(x: Node, nodes: Sequence[Node]) -> list[int]:
    """The axes of `x` that are longer than 1, in the order in which `nodes` leave them."""
    order = _long_axes(x)
    for node in filter(is_permute, nodes):
        places = _long_axes(operand(node))
        order = [order[places.index(axis)] for axis in permuted_axes(node) if axis in places]
    return order


def first_maximum(x: Tensor, handicaps: Tensor) -> Tensor:
    """`x.argmax(1, keepdim=True)` as floats. Each maximum becomes minus its channel's handicap.

    The floor takes every other value to -1 or less, however near it is. The handicaps are less.
    """
    channels = x.shape[1]
    rows = x.permute(0, 3, 1, 2)
    greatest = partial(F.max_pool2d, kernel_size=(channels, 1), stride=1)
    first = greatest((rows - greatest(rows)).floor() - handicaps.view(1, 1, channels, 1))
    return (first.permute(0, 2, 3, 1) * -_MAX_CLASSES).clamp(0, channels - 1)


@rule("argmax", aten.argmax.default)
def argmax(node: Node, context: Context, *, x: Any, dim: int | None) -> Rewrite | None:
    if dim is None or not (is_static(x) and rank(x)) or dim % rank(x) not in _long_axes(x):
        return None
    place, moves = _long_axes(x).index(dim % rank(x)), list[Node]()
    while _rearranges(x):
        moves, x = [x, *moves], operand(x)
    if not (_is_float_image(x) and arrives_in_nhwc(x) and is_finite(x, context)):
        return None
    order = _order(x, moves)
    if order.pop(place) != 1 or shape(x)[3] < SHORT_RUN:
        return None

    def labels(image: Tensor, handicaps: Tensor) -> Tensor:
        found = first_maximum(image, handicaps)
        found = found if order == sorted(order) else found.movedim(order, sorted(order))
        return found.reshape(shape(node)).to(torch.int64, memory_format=torch.contiguous_format)

    handicaps = torch.arange(shape(x)[1]) / _MAX_CLASSES
    return Rewrite("rewritten as max poolings", {node: partial(labels, x, handicaps)})


# Each comparison as 0 or 1, from the difference of its operands. None gives a negative zero.
_MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    "lt": lambda d: d.clamp(-1, 0).floor().abs(),
    "ge": lambda d: d.clamp(-1, 0).floor() + 1,
    "gt": lambda d: _MASKS["lt"](-d),
    "le": lambda d: _MASKS["ge"](-d),
    "ne": lambda d: _MASKS["gt"](d.abs()),
    "eq": lambda d: _MASKS["le"](d.abs()),
}


@rule("comparison", *(getattr(aten, name) for name in _MASKS))
def comparison(node: Node, context: Context, *, x: Any, other: Any) -> Rewrite | None:
    name, users = name_of(node), readers(node)
    operands = [x] if isinstance(other, int | float) and abs(other) < 1e30 else [x, other]
    if not all(_is_float_image(each) and arrives_in_nhwc(each) for each in operands):
        return None
    gives_floats = all((is_cast(u) or name_of(u) == "mul") and dtype(u) == dtype(x) for u in users)
    if not (gives_floats and all(is_finite(each, context) for each in operands)):
        return None
    uses: dict[Node, Replacement] = {
        u: node if is_cast(u) else partial(operator_of(u), *u.args) for u in users
    }
    mask = partial(lambda a, b: _MASKS[name](a - b), x, other)
    checks = [user for user in node.users if user not in users]
    reason = "computed in floats, since only floats are made of it"
    return Rewrite(reason, {node: mask, **uses}, reshaped=[node], removed=checks)


@rule("uint8-image", aten.to, aten._to_copy)
def uint8_image(node: Node, context: Context, *, x: Any) -> Rewrite | None:
    if not is_static(node) or (dtype(x), dtype(node)) != (torch.float32, torch.uint8):
        return None
    chain = [node]
    while len(after := readers(chain[-1])) == 1 and _rearranges(after[0]):
        chain += after
    while _is_private_step(x, context):
        chain.insert(0, x)
        x = operand(x)
    steps = [each for each in chain if not _rearranges(each)]
    # The rounding below is off for huge values and drops a zero's sign. Only a clamp hides both.
    names = [name_of(each) for each in steps[:-1] if name_of(each) != "clamp"]
    if not _is_float_image(x) or "round" in names[:-1]:
        return None
    order = _order(x, chain)
    is_nhwc = order == [axis for axis in (0, 2, 3, 1) if axis in order]
    permutes_late = any(map(is_permute, chain[chain.index(steps[0]) :]))
    gains = permutes_late or "round" in names
    if not (gains and (is_nhwc or order == sorted(order))):
        return None

    constant: Any = context.constant
    numbers = {s: map_arg(s.args[1:], lambda n: constant(n).item()) for s in steps[:-1]}

    def image(y: Tensor) -> Tensor:
        y = pixels(y, from_nhwc=arrives_in_nhwc(x)) if is_nhwc else y
        for step in steps:
            if name_of(step) == "round":  # XNNPACK's partitioner does not take it.
                y = y + _WHOLE - _WHOLE
            elif step is not node:
                y = getattr(aten, name_of(step))(y, *numbers[step])
        return y.reshape(shape(chain[-1])).to(torch.uint8, memory_format=torch.contiguous_format)

    checks = [user for each in chain[:-1] for user in each.users]
    reason = "its image is arranged and rounded in floats, so that only the cast runs on the CPU"
    return Rewrite(reason, {chain[-1]: partial(image, x)}, removed=[*chain, *checks], origin=node)


def _is_private_step(node: Node, context: Context) -> bool:
    """Whether `node` only moves its floats or treats each alike, and has one reader."""
    images = [n for n in node.all_input_nodes if context.stored(n) is None or rank(n)]
    if not (is_static(node) and len(readers(node)) == 1 and images == list(node.args[:1])):
        return False
    is_plain = operand(node) not in node.args[1:] and dtype(operand(node)) == torch.float32
    return is_plain and (_rearranges(node) or (is_pointwise(node) and not node.kwargs))
