"""Move integers at the two ends of a quantized model, so that no cast is left for the CPU.

Arm's backend takes uint8 only where it enters or leaves a delegate, through a RESCALE. So the
moves of a frame or an image run on int8:

    quantize(float(permute(frame)))    ->  permute(quantize(dequantize(frame)))
    permute(uint8(dequantize(q)))      ->  quantize_to_uint8(dequantize(permute(q')))
    quantize(cat([boxes, scores]))     ->  cat([quantize(boxes), quantize(scores)])
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from arm_flip.rules.annotations import QUANTIZED, is_annotated
from arm_flip.rules.heads import classes_of
from arm_flip.target import Target
from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    QParams,
    arguments,
    dtype,
    is_cast,
    is_quantize,
    is_static,
    is_tensor,
    name_of,
    only_moves,
    operand,
    qparams_of,
    reachable,
    static_size,
)

aten = torch.ops.aten

BYTES = QParams(1.0, 0, 0, 255, torch.uint8)
_SIGNED_BYTES = QParams(1.0, -128, -128, 127, torch.int8)
# The runtime copies each input whole into the NPU's scratch, with the bytes that nothing reads.
MAX_UNREAD_BYTES = 60 * 1024
RETURN_APART = "Return the two apart, so that each has a scale of its own"


def _moves_above(node: Node, is_wanted: Callable[[Node], bool]) -> list[Node]:
    """`node` and the moves that lead to it, in order, as far as they are wanted."""

    def moves(nodes: list[Node]) -> list[Node]:
        return [each for each in nodes if only_moves(each) and is_wanted(each)]

    return sorted(reachable(moves([node]), lambda move: moves(move.all_input_nodes)))


def _entering(moves: list[Node]) -> list[Node]:
    """What `moves` read from elsewhere, indices included."""
    read = dict.fromkeys(each for move in moves for each in move.all_input_nodes)
    return [each for each in read if each not in moves]


def _run_again(moves: list[Node], values: dict[Node, Any]) -> Any:
    """The last of `moves`, with `values` in place of the nodes that enter them."""
    for move in moves:
        args, kwargs = map_arg((move.args, move.kwargs), values.__getitem__)
        values[move] = move.target(*args, **kwargs)  # type: ignore[operator]
    return values[moves[-1]] if moves else next(iter(values.values()))


def _is_bytes(node: Node) -> bool:
    return is_tensor(node) and dtype(node) == torch.uint8


def _unread_bytes(frame: Node) -> int:
    moved = set(reachable([frame], lambda each: filter(only_moves, each.users)))
    read = (each for each in moved if any(map(is_tensor, each.users.keys() - moved)))
    return static_size(frame) - sum(map(static_size, read))


@rule("uint8-input", DEQUANTIZE, aten.to, aten._to_copy, aten.type_as)
def widen_first(node: Node, context: Context[Target], *, x: Node) -> Rewrite | None:
    quantize = next((user for user in node.users if user.target is QUANTIZE), None)
    if not quantize or not _is_bytes(x) or _is_bytes(quantize):
        return None
    moves = _moves_above(x, lambda move: is_static(move) or not is_tensor(move))
    frames = list(filter(_is_bytes, _entering(moves) or [x]))
    if not frames or any(f.op != "placeholder" or context.is_constant(f) for f in frames):
        return None
    if sum(map(_unread_bytes, frames)) > MAX_UNREAD_BYTES:  # Its crop stays on the CPU.
        moves = _moves_above(x, lambda move: static_size(move) >= static_size(operand(move)) > 0)
    read = _entering(moves) or [x]
    frames = list(filter(_is_bytes, read))
    if node.target is DEQUANTIZE and not moves:
        return None
    before, after = qparams_of(node) or BYTES, quantize.args[1:]

    def widened(*values: Any) -> Any:
        given = dict(zip(read, values, strict=True))
        given |= {frame: QUANTIZE(DEQUANTIZE(given[frame], *before), *after) for frame in frames}
        return _run_again(moves, given)

    reason = "its uint8 input goes to the NPU as it is, with no cast on the CPU"
    return Rewrite(reason, {quantize: partial(widened, *read)}, origin=node)


def _as_bytes(source: Node) -> tuple[Node, Callable[[Any], Tensor]] | None:
    """How to compute `source.to(uint8)` as `_SIGNED_BYTES`: from which node, and by what."""
    if source.target is DEQUANTIZE and not _is_bytes(operand(source)):
        rounded = operand(operand(source)) if operand(source).target is QUANTIZE else source
        if rounded.target is aten.round.default and operand(rounded).target is DEQUANTIZE:
            return operand(rounded), lambda x: QUANTIZE(x, *_SIGNED_BYTES)
        return source, lambda x: QUANTIZE(x.floor(), *_SIGNED_BYTES)
    labels = source
    while name_of(labels) in ("reshape", "to"):
        labels = operand(labels)
    is_label = dtype(source) == torch.int32 and name_of(labels) == "argmax" and is_static(labels)
    if is_label and classes_of(labels) <= 256:
        whole = QParams(1.0, 0, -(2**31), 2**31 - 1, torch.int32)
        return source, lambda x: QUANTIZE(DEQUANTIZE(x, *whole), *_SIGNED_BYTES)
    return None


@rule("uint8-output")
def narrow_last(node: Node, context: Context[Target]) -> Rewrite | None:
    if not _is_bytes(node) or all(user.op != "output" for user in node.users):
        return None
    moves = _moves_above(node, is_static)
    cast, *others = _entering(moves) or [node]
    if others or not is_cast(cast) or not (found := _as_bytes(operand(cast))):
        return None
    if len(node.users) > 1 or context.is_constant(node):
        return None
    source, convert = found

    def narrowed(x: Any) -> Any:
        return QUANTIZE(DEQUANTIZE(_run_again(moves, {cast: convert(x)}), *_SIGNED_BYTES), *BYTES)

    reason = "its uint8 result comes from the NPU, with no cast on the CPU"
    # The quantized graph turns a rounded 3 into 2.99, and the cast then truncates that.
    mends = source is not operand(cast)
    rewrite = Rewrite(reason, {node: partial(narrowed, source)}, origin=cast, custom=QUANTIZED)
    return replace(rewrite, changes_values=mends, is_needed=mends)


@rule("mixed-ranges", aten.cat, aten.concat, aten.concatenate, aten.stack)
def concat_in_one_scale(node: Node, context: Context[Target]) -> Rewrite | None:
    """Our quantizer leaves scores beside boxes in float. Here the caller has quantized them."""
    onward = reachable([node], lambda each: each.users if only_moves(each) else ())
    if is_annotated(node) or not (quantize := next(filter(is_quantize, onward), None)):
        return None
    parts = _entering(moves := _moves_above(operand(quantize), lambda n: not is_annotated(n)))
    if not (after := qparams_of(quantize)) or any(part.target is not DEQUANTIZE for part in parts):
        return None
    if len(scales := {arguments(part)["scale"] for part in parts}) < 2:
        return None

    def joined(*values: Any) -> Any:
        levels = (QUANTIZE(value, *after) for value in values)
        return _run_again(moves, dict(zip(parts, levels, strict=True)))

    reason = f"steps of {after.scale:.3g} round away scores that had steps of {min(scales):.3g}"
    return Rewrite(f"{reason}. {RETURN_APART}", {quantize: partial(joined, *parts)}, origin=node)
