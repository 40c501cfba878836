"""Replace an operator that only moves data, whether or not the graph is quantized.

Moving commutes with quantizing, so in a quantized graph the integers are moved, which is exact:

    quantize(op(dequantize(q)))  ->  move(q)
    op(dequantize(q))            ->  dequantize(move(q))
    quantize(op(x))              ->  move(quantize(x))

Arm's backend takes such a move of integers as it is. XNNPACK takes it only *stepwise*, with each
slice, concat, reshape and permute between a dequantize and a quantize of its own.
"""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from core_dimorder.graph.calls import arguments, operand, operator_of
from core_dimorder.graph.operators import DEQUANTIZE, QUANTIZE

Move = Callable[[Any], Tensor]

_STEPS = {torch.cat, torch.ops.aten.slice.Tensor, Tensor.reshape, Tensor.permute, Tensor.flip}


class QParams(NamedTuple):
    """The parameters of a per-tensor quantize or dequantize, in the order that it takes them."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype


def qparams_of(node: Node) -> QParams | None:
    """The parameters of `node`, if it is a per-tensor quantize or dequantize."""
    if operator_of(node) not in (QUANTIZE, DEQUANTIZE):
        return None
    return QParams(*map(arguments(node).get, QParams._fields))  # type: ignore[arg-type]


def shared_qparams(readers: Iterable[Node]) -> QParams | None:
    """The parameters with which all `readers` quantize, if they do and agree."""
    found = {qparams_of(node) if operator_of(node) is QUANTIZE else None for node in readers}
    return found.pop() if len(found) == 1 else None


def moved_by(
    result: Node, source: Node, move: Move, *, stepwise: bool = False
) -> dict[Node, Node | partial[Any]]:
    """The replacements that make `result` the value `move(source)`."""
    users = list(result.users)
    before = qparams_of(source) if source.target is DEQUANTIZE else None
    # A model may take uint8 inputs, but no delegate moves them.
    before = None if before and before.dtype == torch.uint8 else before
    after = shared_qparams(users)
    if (held := before or after) is None:
        return {result: partial(move, source)}

    def on_integers(x: Any) -> Any:
        x = x if before else QUANTIZE(x, *held)
        with _EachStepQuantized(held) if stepwise else contextlib.nullcontext():
            x = move(x)
        if held == after:
            return x
        x = DEQUANTIZE(x, *held, **source.kwargs)
        return QUANTIZE(x, *after) if after else x

    call = partial(on_integers, operand(source) if before else source)
    return {users[0]: call, **dict.fromkeys(users[1:], users[0])} if after else {result: call}


class _EachStepQuantized(TorchFunctionMode):
    """Inside it, each step of a move dequantizes its operands and quantizes its result."""

    def __init__(self, qparams: QParams) -> None:
        super().__init__()
        self._qparams = qparams

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _STEPS:
            return func(*args, **(kwargs or {}))
        first, *others = args
        if func is Tensor.permute:
            # Integers with a permute's strides would need a copy, which runs on the CPU.
            func, others = torch.permute_copy, [others[0] if len(others) == 1 else others]
        if isinstance(first, Tensor):
            floats = DEQUANTIZE(first, *self._qparams)
        else:
            floats = [DEQUANTIZE(piece, *self._qparams) for piece in first]
        return QUANTIZE(func(floats, *others, **(kwargs or {})), *self._qparams)
