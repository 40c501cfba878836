"""What values cost on a target: Vela's estimate on an Ethos-U, and elsewhere the elements moved."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

from torch.fx.node import map_aggregate

from arm_flip.candidates.flips import spell_out_flip
from arm_flip.candidates.plans import Planner, spell_out
from arm_flip.cost.vela import FAILS, Cost, Vela
from arm_flip.target import Target
from arm_flip.tosa.graphs import Serializer
from arm_flip.tosa.ir import CONSTANT, INPUT, Value, cat, in_order

_MOVES = {"TRANSPOSE", "SLICE", "CONCAT", "REVERSE", "PAD", "TILE", "IDENTITY"}
_MAX_TENSOR_LIST = 64  # The most operands of a concat at TOSA's 8K level.


def in_tosa(results: Sequence[Value], target: Target) -> list[Value]:
    """`results` with only operators that TOSA has, and each with an operator of its own."""
    spelled: dict[Value, Value] = {}
    for value in in_order(results):
        new = value.reading(spelled.__getitem__)
        if new.op == "REARRANGE":
            new = spell_out(new)
        elif new.op == "FLIP":
            new = spell_out_flip(new, target)
        elif is_too_wide(new):
            new = _in_groups(new.args[0], new.axis)
        elif new.op == "RESHAPE" and new is not value and new.is_fixed and len(new.operands) == 1:
            new = new.operands[0].reshape(new.shape)
        spelled[value] = new
    distinct: list[Value] = []
    for result in map(spelled.__getitem__, results):
        is_taken = result.op in (INPUT, CONSTANT) or result in distinct
        distinct.append(result.then("IDENTITY", result.shape) if is_taken else result)
    return distinct


def is_too_wide(value: Value) -> bool:
    return value.op == "CONCAT" and value.is_fixed and len(value.args[0]) > _MAX_TENSOR_LIST


def _in_groups(parts: Sequence[Value], axis: int) -> Value:
    while len(parts) > _MAX_TENSOR_LIST:
        starts = range(0, len(parts), _MAX_TENSOR_LIST)
        parts = [cat(parts[start : start + _MAX_TENSOR_LIST], axis) for start in starts]
    return cat(parts, axis)


class CostModel:
    """Prices the values of one delegate. Use it in a `with` block, which ends Vela's process."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._vela = Vela(target.vela_flags) if target.vela_flags else None
        self._serialize = Serializer(target.tosa_spec)
        self._prices: dict[Hashable, Cost] = {}
        self.planner = Planner(lambda value: self.measure([value]).cycles, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._vela:
            self._vela.close()

    def measure(self, results: Sequence[Value]) -> Cost:
        results = in_tosa(results, self.target)
        if not self._vela:
            return Cost(sum(value.size for value in in_order(results) if value.op in _MOVES))
        try:
            tosa = self._serialize(results)
        except ValueError:  # One of Arm's visitors refuses a type.
            return FAILS
        return self._vela.estimate(tosa)

    def price(self, excerpt: Sequence[Value]) -> Cost:
        """Like `measure`, but excerpts that differ only in their weights share one estimate."""
        key = _structure(excerpt)
        if key not in self._prices:
            self._prices[key] = self.measure(excerpt)
        return self._prices[key]

    def allows(self, ours: Cost, stock: Cost) -> bool:
        """Whether a delegate that costs `ours` keeps the target's limits on memory and size."""
        if ours.flash - stock.flash > self.target.max_flash_growth:
            return False
        grows_too_much = ours.sram - stock.sram > self.target.max_sram_growth * stock.sram
        return ours.scratch <= self.target.max_scratch and not grows_too_much


def _structure(results: Sequence[Value]) -> Hashable:
    """All of a graph that its cost depends on: operators and shapes, but no weight or scale."""
    index: dict[Value, int] = {}
    rows = []
    for value in in_order(results):
        index[value] = len(index)
        given: Any = (value.args, tuple(value.kwargs.items()))
        if value.op == "RESCALE":  # Whether Vela fuses it depends on whether it only shifts.
            scale = value.args[2][0]
            given = value.operands, scale == 1, math.frexp(scale)[0] == 0.5
        elif value.op == "CLAMP":
            given = value.operands
        elif value.op == "SLICE" and len(value.operands) == 1:
            given = value.operands, value.starts[-1]  # Only its offset in the channels costs.
        arguments = map_aggregate(given, lambda a: index[a] if isinstance(a, Value) else a)
        rows.append((value.op, value.shape, value.dtype, arguments))
    return tuple(rows), tuple(map(index.__getitem__, results))
