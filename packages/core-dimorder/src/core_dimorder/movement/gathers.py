"""Bring channels together from several tensors, as slices and one concat.

a2 a3 b0 b1  ->  cat([a[:, 2:4], b[:, 0:2]])
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import dtype, is_static, rank, shape
from core_dimorder.movement.selections import Selections, is_same
from core_dimorder.movement.symmetries import DEQUANTIZE, QUANTIZE

#: A source, and a position on its channel axis.
Channel = tuple[Node, int]


class Run(NamedTuple):
    source: Node
    start: int
    stop: int


def runs(channels: Sequence[Channel]) -> list[Run]:
    """The slices that hold `channels`, in order."""
    found: list[list[Any]] = []
    for source, index in channels:
        if found and found[-1][0] is source and found[-1][2] == index:
            found[-1][2] += 1
        else:
            found.append([source, index, index + 1])
    return [Run(*run) for run in found]


@dataclass(frozen=True)
class Gather:
    """`node` is its `runs`, joined along `axis`. They hold integers if there are `qparams`.

    A source in `reshaped` has other axes than `node`, and is first given the sizes listed.
    """

    node: Node
    axis: int
    runs: list[Run]
    reshaped: dict[Node, tuple[int, ...]]
    qparams: tuple[Any, ...] | None

    @classmethod
    def of(cls, node: Node, channels: list[Channel], selections: Selections) -> "Gather | None":
        frame, selection = selections.frame, selections.moved(node)
        axes = frame.channel_axes(node) or list(frame.span(node) or ())[-1:]
        if selection is None or len(axes) != 1:
            return None
        (axis,) = axes
        reshaped = {}
        for source in dict.fromkeys(source for source, _ in channels):
            own = frame.channel_axes(source)
            sizes = (*shape(node)[:axis], shape(source)[own[0]] if own else 1)
            sizes += shape(node)[axis + 1 :]
            if rank(source) != rank(node) or not all(map(is_same, shape(source), sizes)):
                if not is_static(node):
                    return None
                reshaped[source] = sizes
        return cls(node, axis, runs(channels), reshaped, selection.qparams)

    def call(self, *, integers: bool) -> partial[Tensor]:
        """The replacement of `node`, which moves `integers` or requantizes after each step."""
        return partial(self._compute, [run.source for run in self.runs], integers=integers)

    def _compute(self, sources: list[Any], *, integers: bool) -> Tensor:
        qparams = None if integers else self.qparams

        def enter(x: Tensor) -> Any:
            return DEQUANTIZE(x, *qparams) if qparams else x

        def leave(x: Tensor) -> Any:
            return QUANTIZE(x, *qparams) if qparams else x

        parts = []
        for x, (source, start, stop) in zip(sources, self.runs, strict=True):
            if source in self.reshaped:
                x = leave(enter(x).reshape(self.reshaped[source]))
            if stop - start < x.shape[self.axis]:
                x = leave(torch.ops.aten.slice(enter(x), self.axis, start, stop))
            parts.append(x)
        result: Tensor = parts[0]
        if len(parts) > 1:
            result = leave(torch.cat([enter(part) for part in parts], self.axis))
        if self.qparams and dtype(self.node).is_floating_point:
            result = DEQUANTIZE(result, *self.qparams)
        return result
