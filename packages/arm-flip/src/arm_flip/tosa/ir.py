"""A delegate's TOSA graph as immutable values, on which a rewrite can be tried and thrown away.

A `Value` has the few methods of a tensor that move data, so a rewrite reads like plain torch. Each
method returns a new value, and leaves out an operator that would do nothing.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

INPUT, CONSTANT = "INPUT", "CONSTANT"


@dataclass(frozen=True)
class Sizes:
    """An argument that TOSA takes as a CONST_SHAPE operator."""

    sizes: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The result of the operator `op`, whose `args` and `kwargs` are those of Arm's TOSA dialect.

    `shape` is empty, and `is_fixed` false, unless this is a tensor of known, non-zero size.
    `node` is the node that this value was read from, and `origin` the one that it is blamed on.
    """

    op: str
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    is_fixed: bool = True
    data: Tensor | None = None
    node: Node | None = None
    origin: Node | None = None

    @cached_property
    def operands(self) -> tuple["Value", ...]:
        """Each value among the arguments, once."""
        leaves: list[Any] = []
        map_aggregate((self.args, tuple(self.kwargs.values())), leaves.append)
        return tuple(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def but(self, **changes: Any) -> "Value":
        return dataclasses.replace(self, **changes)

    def reading(self, operand_for: Callable[["Value"], "Value"]) -> "Value":
        """The same operator on other operands."""
        operands = {each: operand_for(each) for each in self.operands}
        if all(old is new for old, new in operands.items()):
            return self
        args, kwargs = map_aggregate(
            (self.args, dict(self.kwargs)), lambda a: operands[a] if isinstance(a, Value) else a
        )
        return self.but(args=args, kwargs=kwargs)

    def then(self, op: str, shape: Iterable[int], *args: Any) -> "Value":
        """The operator `op` on this value."""
        return Value(op, (self, *args), tuple(shape), self.dtype, origin=self.origin)

    def holding(self, data: Tensor) -> "Value":
        """A new constant of the same TOSA type as this one."""
        return constant(data).but(meta=self.meta, origin=self.origin)

    def reshape(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.op == "RESHAPE" and self.operands[0].is_fixed:
            return self.operands[0].reshape(shape)
        return self.then("RESHAPE", shape, Sizes(shape))

    def permute(self, dims: Sequence[int]) -> "Value":
        return self.then("TRANSPOSE", (self.shape[dim] for dim in dims), list(dims))

    def flip(self, axes: Iterable[int], *, merged: bool = False) -> "Value":
        """If `merged`, each run of adjacent axes is reversed as one axis of a view."""
        return self.then("FLIP", self.shape, tuple(sorted(axes)), merged)

    def narrow(self, axis: int, start: int, length: int) -> "Value":
        starts = [start if each == axis else 0 for each in range(len(self.shape))]
        return self.window(starts, resized(self.shape, axis, length))

    def window(self, starts: Sequence[int], shape: Sequence[int]) -> "Value":
        if tuple(shape) == self.shape:
            return self
        if self.op == "SLICE" and all(operand.is_fixed for operand in self.operands):
            return self.operands[0].window(list(map(sum, zip(starts, self.starts))), shape)  # noqa: B905
        return self.then("SLICE", shape, Sizes(tuple(starts)), Sizes(tuple(shape)))

    @property
    def starts(self) -> tuple[int, ...]:
        """Where this SLICE begins on each axis."""
        starts: Sizes = self.args[1]
        return starts.sizes

    @property
    def axis(self) -> int:
        """The axis of this CONCAT or reduction."""
        return int(self.kwargs["axis"]) % len(self.shape)


def constant(data: Tensor) -> Value:
    return Value(CONSTANT, (), tuple(data.shape), data.dtype, data=data.contiguous())


def cat(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    if not others:
        return first
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    return Value("CONCAT", (list(parts),), shape, first.dtype, {"axis": axis}, origin=first.origin)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def in_order(
    results: Iterable[Value], operands: Callable[[Value], Iterable[Value]] = lambda v: v.operands
) -> list[Value]:
    """`results` and all that they are computed from, each after its operands."""
    done: dict[Value, None] = {}
    # A network can be deeper than Python's stack.
    pending = [(result, False) for result in reversed(list(results))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            pending += [(operand, False) for operand in reversed(list(operands(value)))]
    return list(done)


def substitute(results: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """`results`, computed with each replacement in place of its value."""
    changes = {old: new for old, new in replacements.items() if old is not new}
    rebuilt: dict[Value, Value] = {}
    for value in in_order(results, lambda v: [changes[v]] if v in changes else v.operands):
        new = changes.get(value)
        rebuilt[value] = rebuilt[new] if new else value.reading(rebuilt.__getitem__)
    return [rebuilt[result] for result in results]


class Network:
    """All that `results` are computed from, with the users of each value."""

    def __init__(self, results: Sequence[Value]) -> None:
        self.results = list(results)
        self.values = in_order(results)
        self.position = {value: index for index, value in enumerate(self.values)}
        self.users: dict[Value, list[Value]] = defaultdict(list)
        for value in self.values:
            for operand in value.operands:
                self.users[operand].append(value)
        self._results = set(results)

    def only_user(self, value: Value) -> Value | None:
        """The one operator that needs `value`, if there is just one."""
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self._results else None

    def leaving(self, values: Iterable[Value]) -> list[Value]:
        """Those of `values` that something else needs, in order."""
        inside = set(values)
        needed = (v for v in inside if v in self._results or not inside.issuperset(self.users[v]))
        return self.sorted(needed)

    def sorted(self, values: Iterable[Value]) -> list[Value]:
        return sorted(values, key=self.position.__getitem__)
