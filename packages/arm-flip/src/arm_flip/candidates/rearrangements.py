"""Any chain of reshapes and permutes as one rearrangement, and the routes that lead to it.

A rearrangement acts on elements as they lie in memory, so it does not matter how a library spells
it. `pixel_shuffle(x, 2)` between two NHWC convolutions is

    sizes (N * H, W, C, 2, 2), order (0, 3, 1, 4, 2)

and so is the same thing written with `view` and `permute`, or with einops.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A run of elements in the source: how many, and how far apart.
Factor = tuple[int, int]

# The most channels that a convolution reorders. Its work for each element grows with their number.
MAX_BLOCK = 128


@dataclass(frozen=True)
class Rearrangement:
    """`x.reshape(sizes).permute(order)`. `factors` are the result's axes, as few as can be."""

    factors: tuple[Factor, ...]

    @classmethod
    def of(cls, sizes: Sequence[int], order: Iterable[int]) -> "Rearrangement":
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        return cls._merged((sizes[axis], strides[axis]) for axis in order)

    @classmethod
    def identity(cls, size: int) -> "Rearrangement":
        return cls.of([size], [0])

    @classmethod
    def _merged(cls, factors: Iterable[Factor]) -> "Rearrangement":
        merged: list[Factor] = []
        for size, stride in factors:
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        return cls(tuple(merged))

    @functools.cached_property
    def _source(self) -> list[Factor]:
        return sorted(self.factors, key=lambda factor: -factor[1])

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in self._source]

    @property
    def order(self) -> list[int]:
        return list(map(self._source.index, self.factors))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def moves(self) -> bool:
        return len(self.factors) > 1

    @property
    def inverse(self) -> "Rearrangement":
        order = self.order
        return self.of([size for size, _ in self.factors], map(order.index, range(len(order))))

    @property
    def swap(self) -> tuple[int, int, int, int] | None:
        """(A, X, Y, C), if all that this does is to turn those axes into (A, Y, X, C)."""
        units = {(1, 0): (1, 1), (0, 2, 1): (0, 1), (1, 0, 2): (1, 0), (0, 2, 1, 3): (0, 0)}
        if (missing := units.get(tuple(self.order))) is None:
            return None
        a, x, y, c = [1] * missing[0] + self.sizes + [1] * missing[1]
        return a, x, y, c

    @property
    def block(self) -> int:
        """The length of the runs of memory that no element leaves."""
        return self.size // (self.sizes[0] if self.order[0] == 0 else 1)

    def __call__(self, x: Any) -> Any:
        """Apply this to a tensor or a value. The result's shape is that of the factors."""
        return x.reshape(self.sizes).permute(self.order)

    def inside(self, block: int) -> Tensor:
        """Where each element of a run of `block` comes from, if none leaves its run."""
        factors = [
            (min(n, block // stride), stride) for n, stride in self.factors if stride < block
        ]
        sizes, strides = zip(*factors, strict=True)
        return torch.arange(block).as_strided(sizes, strides).flatten()

    def axes(self, shape: Sequence[int]) -> list[list[Factor]] | None:
        """The factors in each axis of the result, seen as `shape`. None if they do not divide."""
        pending, axes = list(self.factors), list[list[Factor]]()
        for missing in shape:
            axes.append([])
            while missing > 1:
                size, stride = pending.pop(0)
                if size > missing and size % missing == 0:
                    pending.insert(0, (size // missing, stride))
                    size, stride = missing, stride * size // missing
                if missing % size:
                    return None
                axes[-1].append((size, stride))
                missing //= size
        return axes

    def then(self, other: "Rearrangement") -> "Rearrangement | None":
        """This and then `other`, or None if no single rearrangement does both."""
        axes = self.axes(other.sizes)
        return None if axes is None else self._merged(f for i in other.order for f in axes[i])

    def sorting_inside(self, block: int) -> "tuple[Rearrangement, Rearrangement] | None":
        """Two steps that make this one. The first only reorders each run of `block` elements."""
        inside = []
        for size, stride in self.factors:
            if stride < block:
                if block % stride or (size * stride > block and size * stride % block):
                    return None
                inside.append((min(size, block // stride), stride))
        first = self._merged([(self.size // block, block), *inside])
        rest = first.inverse.then(self)
        return None if rest is None else (first, rest)


Route = tuple[Rearrangement, ...]


@functools.lru_cache(maxsize=1024)
def routes(goal: Rearrangement) -> tuple[Route, ...]:
    """Short sequences of steps that make `goal`. Each step is a swap, or stays inside a block."""
    found = [(goal,), *_by_swaps(goal, 3), *_sorting_first(goal)]
    found += [tuple(step.inverse for step in route[::-1]) for route in _sorting_first(goal.inverse)]
    return tuple(dict.fromkeys(found))


def _sorting_first(goal: Rearrangement) -> Iterator[Route]:
    """Reorder short runs of memory first, so that the swaps that follow move longer ones."""
    for limit in (MAX_BLOCK // 2, MAX_BLOCK):
        splits = (
            goal.sorting_inside(n) for n in range(limit, limit // 4, -1) if goal.size % n == 0
        )
        first, rest = next(filter(None, splits), (None, goal))
        if first and first.moves:
            yield from ((first, *route) for route in _by_swaps(rest, 2))


@functools.lru_cache(maxsize=4096)
def _by_swaps(goal: Rearrangement, limit: int) -> tuple[Route, ...]:
    if not goal.moves:
        return ((),)
    found: list[Route] = [(goal,)] if goal.swap else []
    if limit == 1:
        return tuple(found)
    sizes = goal.sizes
    for cuts in itertools.combinations(range(len(sizes) + 1), 3):
        spans = itertools.pairwise((0, *cuts, len(sizes)))
        step = Rearrangement.of([math.prod(sizes[a:b]) for a, b in spans], (0, 2, 1, 3))
        rest = step.inverse.then(goal)
        # Of three swaps, the first must bring two axes together, or there would be thousands.
        if rest and rest.moves and (limit == 2 or len(rest.factors) < len(sizes)):
            found += [(step, *route) for route in _by_swaps(rest, limit - 1)]
        elif rest and rest.swap:
            found.append((step, rest))
    return tuple(found)
