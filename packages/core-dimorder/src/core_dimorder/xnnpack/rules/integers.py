"""What XNNPACK needs of a quantized graph around the operators that the rules rewrite."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder._upstream import xnnpack_quantizes_pads
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    Move,
    arguments,
    dtype,
    moved_by,
    name_of,
    operand,
    operator_of,
    qparams_of,
    shared_qparams,
)
from core_dimorder.movement import pads
from core_dimorder.rules.checks import rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Replacement, Rewrite, Rule

_ONE_SCALE = "view reshape flatten unflatten squeeze unsqueeze permute transpose max_pool2d"
_MAY_VANISH = ("contiguous", "to", "type_as", "alias", "detach")


def unsharing(rule: Rule[Any]) -> Rule[Any]:
    """`rule`, after giving a node that it would rewrite its own copy of a shared dequantize.

    When one reader of a dequantize needs another layout, XNNPACK transposes it for all of them.
    """

    def check(node: Node, context: Context) -> Rewrite | Refusal | None:
        answer = rule.check(node, context)
        shared = [n for n in node.all_input_nodes if n.target is DEQUANTIZE and len(n.users) > 1]
        shared = [each for each in shared if not context.is_constant(each)]
        if not (shared and isinstance(answer, Rewrite)) or context.is_written(shared[0]):
            return answer
        source, readers = shared[0], node.all_input_nodes

        def again(*values: Any) -> object:
            given = dict(zip(readers, values, strict=True))
            given[source] = DEQUANTIZE(given[source], *source.args[1:], **source.kwargs)
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            return operator_of(node)(*args, **kwargs)

        operands = [operand(each) if each is source else each for each in readers]
        return Rewrite("given a dequantize of its own", {node: partial(again, *operands)})

    return replace(rule, check=check)


@rule("quantize-pad", *pads.MODES)
def quantize_pad(node: Node, context: Context) -> Rewrite | None:
    """After a dequantize, XNNPACK gives a pad an integer result and leaves its operand float.

    That does not load. It leaves a pad alone if a quantize follows, and zero is exact at any scale.
    """
    pad = pads.Pad.of(node)
    if not (pad and pad.mode == "constant" and pad.x.target is DEQUANTIZE):
        return None
    if pad.value != 0 or not node.users or any(user.target is QUANTIZE for user in node.users):
        return None
    if context.is_constant(node) or dtype(node) != torch.float32 or not xnnpack_quantizes_pads():
        return None
    qparams = pad.x.args[1:]

    def requantized(x: Any, *amounts: Any) -> Any:
        return DEQUANTIZE(QUANTIZE(F.pad(x, amounts), *qparams), *qparams)

    reason = "quantized at its operand's scale, without which XNNPACK does not load it"
    return Rewrite(reason, {node: partial(requantized, pad.x, *pad.amounts)})


@rule("two-scales", *(getattr(torch.ops.aten, name) for name in _ONE_SCALE.split()))
def two_scales(node: Node, context: Context) -> Rewrite | None:
    """XNNPACK drops a clone, but only after it has taken the clone's reader for a float one."""
    x, after = operand(node), shared_qparams(node.users)
    while name_of(x) in _MAY_VANISH and operand(x).meta["val"].is_contiguous():
        x = operand(x)
    if x.target is not DEQUANTIZE or after in (None, qparams_of(x)) or context.is_constant(node):
        return None
    again = partial(lambda y, *rest: operator_of(node)(y.clone(), *rest), *arguments(node).values())
    return Rewrite("kept in floats, since XNNPACK does not load it with two scales", {node: again})


def would_look_quantized(node: Node) -> bool:
    """Whether a quantize after `node` would make XNNPACK take it for an integer operator.

    A reshape or a slice then fails to load, unless its two scales happen to be equal.
    """
    operands = node.all_input_nodes
    return bool(operands) and all(each.target is DEQUANTIZE for each in operands)


def has_foreign_integers(node: Node, results: Iterable[Node]) -> bool:
    """Whether `node` reads or gives a quantized type other than int8."""
    neighbours = [operand(node), *(user for result in results for user in result.users)]
    return any(qparams_of(each) and not _is_int8(each) for each in neighbours)


def _is_int8(node: Node) -> bool:
    """Whether a quantize or a dequantize is between float32 and int8."""
    return {dtype(node), dtype(operand(node))} == {torch.float32, torch.int8}


def moves_of(result: Node, source: Node, move: Move) -> Mapping[Node, Replacement]:
    """The replacements that make `result` the value `move(source)`, on integers if it can be."""
    if shared_qparams(result.users) is None or would_look_quantized(source):
        return {result: partial(move, source)}
    return moved_by(result, source, move, stepwise=True)
