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

from core_dimorder.graph import DEQUANTIZE, QParams, dtype, is_same, is_static, rank, shape
from core_dimorder.graph.quantized import each_step_quantized
from core_dimorder.movement import cut
from core_dimorder.reorder.channel_tracing import Tracer

#: A source, and a position on its channel axis.
Channel = tuple[Node, int]


class Run(NamedTuple):
    source: Node
    start: int
    stop: int


def runs(channels: Sequence[Channel]) -> list[Run]:
    """The slices that hold `channels`, in order."""
    found: list[Run] = []
    for source, index in channels:
        continues = found and found[-1].source is source and found[-1].stop == index
        found.append(Run(source, found.pop().start if continues else index, index + 1))
    return found


@dataclass(frozen=True)
class Gather:
    """`node` is its `runs`, joined along `axis`. They hold integers if there are `qparams`.

    A source in `reshaped` has other axes than `node`, and is first given the sizes listed.
    """

    node: Node
    axis: int
    runs: list[Run]
    reshaped: dict[Node, tuple[int, ...]]
    qparams: QParams | None

    @classmethod
    def of(cls, node: Node, channels: list[Channel], tracer: Tracer) -> "Gather | None":
        where, trace = tracer.where, tracer.moved(node)
        axes = where.of_value(node) or list(where.span(node) or ())[-1:]
        if trace is None or len(axes) != 1:
            return None
        (axis,) = axes
        reshaped = {}
        for source in dict.fromkeys(source for source, _ in channels):
            own = where.of_value(source)
            sizes = (*shape(node)[:axis], shape(source)[own[0]] if own else 1)
            sizes += shape(node)[axis + 1 :]
            if rank(source) != rank(node) or not all(map(is_same, shape(source), sizes)):
                if not is_static(node):
                    return None
                reshaped[source] = sizes
        return cls(node, axis, runs(channels), reshaped, trace.qparams)

    def call(self, *, integers: bool) -> partial[Tensor]:
        """The replacement of `node`, which moves `integers` or requantizes after each step."""
        return partial(self._compute, [run.source for run in self.runs], integers=integers)

    def _compute(self, sources: list[Any], *, integers: bool) -> Tensor:
        parts = []
        with each_step_quantized(None if integers else self.qparams):
            for x, (source, start, stop) in zip(sources, self.runs, strict=True):
                x = x.reshape(self.reshaped[source]) if source in self.reshaped else x
                is_whole = stop - start == x.shape[self.axis]
                parts.append(x if is_whole else cut(x, self.axis, start, stop))
            result: Tensor = torch.cat(parts, self.axis) if len(parts) > 1 else parts[0]
        if self.qparams and dtype(self.node).is_floating_point:
            result = DEQUANTIZE(result, *self.qparams)
        return result
