"""Replace an operator that only moves data, whether or not the graph is quantized.

XNNPACK moves int8 values only where each step stands between a dequantize and a quantize of its
own, with equal parameters. Moving commutes with quantizing, so the result is exact:

    quantize(roll(dequantize(q)))  ->  Q(cat(DQ(Q(slice(DQ(q)))), DQ(Q(slice(DQ(q))))))
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from core_dimorder.graph import arguments, dtype, operand, operator_of
from core_dimorder.movement import pads
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Replacement, Rewrite, Rule
from core_dimorder.xnnpack._upstream import DEQUANTIZE, QUANTIZE, QUANTIZES_PADS

Move = Callable[[Any], Tensor]

_STEPS = {torch.cat, torch.ops.aten.slice.Tensor, Tensor.reshape, Tensor.permute}


def unsharing(rule: Rule) -> Rule:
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


def _check_zero_pad(node: Node, context: Context) -> Rewrite | None:
    """After a dequantize, XNNPACK gives a pad an integer result and leaves its operand float.

    That does not load. It leaves a pad alone if a quantize follows, and zero is on every grid.
    """
    pad = pads.Pad.of(node)
    if not (QUANTIZES_PADS and pad and pad.mode == "constant" and pad.x.target is DEQUANTIZE):
        return None
    if pad.value != 0 or not node.users or any(user.target is QUANTIZE for user in node.users):
        return None
    if context.is_constant(node) or dtype(node) != torch.float32:
        return None
    grid = pad.x.args[1:]

    def on_the_grid(x: Any, *amounts: Any) -> Any:
        return DEQUANTIZE(QUANTIZE(F.pad(x, amounts), *grid), *grid)

    reason = "quantized at its operand's scale, without which XNNPACK does not load it"
    return Rewrite(reason, {node: partial(on_the_grid, pad.x, *pad.amounts)})


QUANTIZE_PAD = Rule("quantize-pad", set(pads.MODES), _check_zero_pad)


def would_look_quantized(node: Node) -> bool:
    """Whether a quantize after `node` would make XNNPACK take it for an integer operator.

    A reshape or a slice then fails to load, unless its two scales happen to be equal.
    """
    operands = node.all_input_nodes
    return bool(operands) and all(each.target is DEQUANTIZE for each in operands)


def has_foreign_integers(node: Node, results: Iterable[Node]) -> bool:
    """Whether `node` reads or gives a quantized type other than int8."""
    neighbours = [operand(node), *(user for result in results for user in result.users)]
    return any(n.target in (QUANTIZE, DEQUANTIZE) and _grid(n) is None for n in neighbours)


def moved_by(result: Node, source: Node, move: Move) -> dict[Node, Replacement]:
    """The replacements that make `result` the value `move(source)`."""
    users = list(result.users)
    grids = {_grid(user) if user.target is QUANTIZE else None for user in users}
    grid = grids.pop() if len(grids) == 1 else None
    if grid is None or would_look_quantized(source):
        return {result: partial(move, source)}
    own = _grid(source) if source.target is DEQUANTIZE else None
    if own is None:
        integers = partial(lambda x: _on_integers(move, grid, QUANTIZE(x, *grid)), source)
    else:
        integers = partial(
            lambda q: _regrid(_on_integers(move, own, q), own, grid), operand(source)
        )
    return {user: users[0] if index else integers for index, user in enumerate(users)}


def _grid(node: Node) -> tuple[Any, ...] | None:
    """The parameters of a quantize or a dequantize, if it is between float32 and int8."""
    given = arguments(node)
    floats = (operand(node) if node.target is QUANTIZE else node).meta["val"]
    if given["dtype"] != torch.int8 or floats.dtype != torch.float32:
        return None
    return tuple(given[key] for key in ("scale", "zero_point", "quant_min", "quant_max", "dtype"))


def _on_integers(move: Move, grid: tuple[Any, ...], integers: Tensor) -> Tensor:
    with _EachStepQuantized(grid):
        return move(integers)


def _regrid(integers: Tensor, old: tuple[Any, ...], new: tuple[Any, ...]) -> Tensor:
    result: Tensor = integers if old == new else QUANTIZE(DEQUANTIZE(integers, *old), *new)
    return result


class _EachStepQuantized(TorchFunctionMode):
    def __init__(self, grid: tuple[Any, ...]) -> None:
        super().__init__()
        self._grid = grid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _STEPS:
            return func(*args, **(kwargs or {}))
        first, *others = args
        if func is Tensor.permute:
            # Integers with a permute's strides would need a copy, which runs on the CPU.
            func, others = torch.permute_copy, [others[0] if len(others) == 1 else others]
        if isinstance(first, Tensor):
            floats = DEQUANTIZE(first, *self._grid)
        else:
            floats = [DEQUANTIZE(piece, *self._grid) for piece in first]
        return QUANTIZE(func(floats, *others, **(kwargs or {})), *self._grid)
