"""Cheaper candidates of a rearrangement: in steps that Vela runs well, or as part of a convolution.

conv -> pixel shuffle     becomes   a convolution for each row of a block, written into one concat
pixel unshuffle -> conv   becomes   one convolution with a taller kernel and a stride
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from arm_flip.candidates import plans
from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import MAX_PARTS, Planner, is_rearrangement, rearrange, trace_back
from arm_flip.candidates.rearrangements import Rearrangement
from arm_flip.tosa.graphs import SPECIAL_TYPE
from arm_flip.tosa.ir import Network, Value, cat
from arm_flip.tosa.layers import Layer, is_activation


@dataclass(frozen=True)
class _Span:
    """`result` is `goal` on `source`, between the layers `writer` and `reader`, if any."""

    source: Value
    goal: Rearrangement
    result: Value
    writer: Layer | None = None
    reader: Layer | None = None
    is_reordered: bool = False

    def into_writer(self) -> "_Span | None":
        """With the writer's channels in the order that `goal` will give them."""
        if not self.writer or not (split := _sorting(self.goal, self.source.shape[3])):
            return None
        writer = self.writer.with_outputs(split[0])
        return replace(self, source=writer.result, goal=split[1], writer=writer, is_reordered=True)

    def into_reader(self) -> "_Span | None":
        if not self.reader or not (split := _sorting(self.goal.inverse, self.result.shape[3])):
            return None
        reader = self.reader.with_inputs(split[0])
        return replace(self, goal=split[1].inverse, reader=reader, is_reordered=True)


def transpose_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for end in filter(is_rearrangement, network.values):
        if (user := network.only_user(end)) and end in trace_back(user)[2]:
            continue
        source, goal, chain = trace_back(end)
        blamed = next((each for each in chain if each.op != "RESHAPE"), None)
        if not blamed or not planner.target.can_move(end.dtype) or end.meta.get(SPECIAL_TYPE):
            continue
        is_one_pass = goal.moves and sum(each.op != "RESHAPE" for each in chain) == 1
        if is_one_pass and not plans.is_worth_planning(goal):
            continue
        span, values = _Span(source, goal, end), set(chain)
        if planner.target.vela_flags and goal.moves:
            is_alone = all(map(network.only_user, (*chain[1:], source)))
            if is_alone and (writer := _dense(Layer.holding(source, network))):
                values.update(writer.steps)
                if user and is_activation(user):  # It runs for free as part of the layer.
                    values.add(user)
                    writer, end = Layer((*writer.steps, user)).after(writer.head), user
                span = _Span(writer.result, goal, end, writer)
            user = network.only_user(end)
            if user and (reader := _dense(Layer.starting_at(user, network))):
                values.update(reader.steps)
                span = replace(span, reader=reader)
        yield Match(
            "transpose", blamed, frozenset(values), functools.partial(_candidates, span, planner)
        )


def _dense(layer: Layer | None) -> Layer | None:
    return layer if layer and layer.is_dense else None


def _candidates(whole: _Span, planner: Planner) -> Iterator[Candidate]:
    old, shape = whole.reader.result if whole.reader else whole.result, whole.result.shape

    def candidate(reason: str, span: _Span, moved: Value) -> Candidate:
        return Candidate(reason, {old: span.reader.on(moved).result if span.reader else moved})

    if len(whole.goal.factors) <= plans.ONE_PASS:
        direct = rearrange(whole.source, whole.goal, shape)
        yield candidate(f"its transpose runs as {plans.describe(())}", whole, direct)
    spans = [span for span in (whole, whole.into_writer()) if span]
    for span in [*spans, *filter(None, map(_Span.into_reader, spans))]:
        plan = planner.plan(span.goal, span.source.dtype)
        how = f"its transpose runs as {plans.describe(plan)}"
        reason = how if span.goal.moves else "costs nothing"
        reason += ", with a convolution's weights reordered" * span.is_reordered
        yield candidate(reason, span, rearrange(span.source, span.goal, shape, plan))
        if span.writer and (parts := _written_in_place(span.writer, span.goal)):
            yield candidate(
                "is written in place by the layer before it", span, parts.reshape(shape)
            )
        if span.reader and (strided := _read_in_place(span.reader, span.goal, span.source)):
            yield Candidate("is read in place by the layer after it", {old: strided})


def _sorting(goal: Rearrangement, count: int) -> tuple[Tensor, Rearrangement] | None:
    """A new order for `count` channels, and what is then left of `goal`."""
    first, rest = goal.sorting_inside(count) or (None, goal)
    return (first.inside(count), rest) if first and first.moves else None


def _written_in_place(layer: Layer, goal: Rearrangement) -> Value | None:
    """`goal(layer(x))` as a concat of layers, if `goal` turns groups of channels into pixels."""
    _, pixels, parts, channels = goal.swap or (0, 0, 0, 0)
    batch, height, width, total = layer.result.shape
    if parts * channels != total or parts > MAX_PARTS:
        return None
    axis = {batch * height * width: 0, height * width: 1, width: 2}.get(pixels)
    if axis is None:
        if any(layer.reach(each) != (1, 1, 0, 0) for each in (1, 2)):
            return None
        x = layer.head.operands[0]  # A linear layer takes its pixels in any shape.
        rows = batch * height * width // pixels
        axis, layer = 2, layer.on(x.reshape((1, rows, pixels, x.shape[3])))
    return cat([layer.with_outputs(part).result for part in torch.arange(total).chunk(parts)], axis)


def _read_in_place(layer: Layer, goal: Rearrangement, x: Value) -> Value | None:
    """`layer(goal(x))` as one layer with a taller kernel, if `goal` turns rows into channels."""
    _, rows, pixels, channels = goal.swap or (0, 0, 0, 0)
    image, weight, bias, strides, padding, dilations = layer.head.args
    batch, height, width, total = image.shape
    if (pixels, rows * channels) != (width, total) or rows > MAX_PARTS or dilations[0] != 1:
        return None
    taps = cast(Tensor, weight.data).unflatten(3, (rows, channels)).transpose(2, 3).flatten(1, 2)
    args = (
        x.reshape((batch, height * rows, width, channels)),
        weight.holding(taps),
        bias,
        [strides[0] * rows, strides[1]],
        [padding[0] * rows, padding[1] * rows, *padding[2:]],
        dilations,
    )
    return layer.after(layer.head.but(args=args)).result
