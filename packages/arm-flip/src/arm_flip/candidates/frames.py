"""Cheaper candidates of the first steps on a camera's frame.

Vela fuses no RESCALE of uint8, so only the bytes that are read should go through it. And it pads
the channels of a layer's result to 16, which makes an RGB image five times as large.

    slice(rescale(frame))                 becomes   rescale(slice(frame))
    conv(rescale(frame)), every 2nd row   becomes   conv(rescale(those rows))
    a 1x1 convolution of 3 channels       becomes   one of 48, which takes 16 pixels at a time
"""

import functools
import math
from collections.abc import Iterator

import torch

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner
from arm_flip.tosa.ir import Network, Value, resized
from arm_flip.tosa.layers import Layer


def crop_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for rescale in network.values:
        if rescale.kwargs.get("input_unsigned") and (user := network.only_user(rescale)):
            read = user if user.op == "SLICE" else rescale
            head = network.only_user(read)
            layer = Layer.starting_at(head, network) if head else None
            values = frozenset((rescale, read, *(layer.steps if layer else ())))
            yield Match("crop", user, values, functools.partial(_crops, rescale, read, layer))


def _crops(rescale: Value, read: Value, layer: Layer | None) -> Iterator[Candidate]:
    def converted(part: Value) -> Value:
        return rescale.reading(lambda _: part).but(shape=part.shape)

    frame, starts = rescale.operands[0], (0,) * 4 if read is rescale else read.starts
    if read is not rescale:
        cropped = converted(frame.window(starts, read.shape))
        yield Candidate("crops the bytes before they are converted", {read: cropped})
    extent, step, *padding = layer.reach(1) if layer and layer.is_plain else (1, 1)
    if layer and extent == 1 < step and not any(padding) and frame.shape[1] % step == 0:
        # With `step` rows side by side, the wanted one of each is a slice.
        (batch, height, width, channels), (top, row) = frame.shape, divmod(starts[1], step)
        corner = starts[0], top, row * width + starts[2], starts[3]
        rows = frame.reshape((batch, height // step, step * width, channels))
        rows = rows.window(corner, resized(read.shape, 1, layer.result.shape[1]))
        _, weight, bias, strides, *rest = layer.head.args
        head = layer.head.but(args=(converted(rows), weight, bias, [1, strides[1]], *rest))
        yield Candidate(
            "converts only the rows that it reads", {layer.result: layer.after(head).result}
        )


def packing_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for head in network.values:
        layer = Layer.starting_at(head, network)
        is_1x1 = layer and layer.is_dense and layer.reach(1) == layer.reach(2) == (1, 1, 0, 0)
        if layer and is_1x1 and max(head.args[1].shape) <= 4:
            yield Match("pack", head, frozenset(layer.steps), functools.partial(_packed, layer))


def _packed(layer: Layer) -> Iterator[Candidate]:
    x, weight = layer.head.args[:2]
    (batch, height, width, outputs), pixels = layer.result.shape, math.gcd(x.shape[2], 16)
    wide = layer.with_outputs(torch.arange(outputs).repeat(pixels))
    data = torch.kron(torch.eye(pixels, dtype=torch.int8)[:, None, None], weight.data)
    wide = wide.after(wide.head.but(args=(x, weight.holding(data), *wide.head.args[2:])))
    result = wide.on(x.reshape((batch, height, width // pixels, pixels * x.shape[3]))).result
    yield Candidate(
        f"takes {pixels} pixels at a time", {layer.result: result.reshape(layer.result.shape)}
    )
