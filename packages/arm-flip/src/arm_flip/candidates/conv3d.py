"""A 3-D convolution as 2-D ones, which is all that Ethos-U55 and U65 have.

The sums are the same integers as those of the 3-D one, so the result has the same bits.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import cast

from torch import Tensor

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner
from arm_flip.tosa.ir import CONSTANT, Network, Value, cat, substitute
from arm_flip.tosa.layers import NARROW, Layer
from core_dimorder.movement import frames_under, lies_along_time, stacked_kernel

# There is a slice for each tap of each frame, and the time of lowering grows with their number.
MAX_SLICES = 1024


def takes_too_many_slices(frames: Sequence[int], kernel: Sequence[int]) -> bool:
    """`frames` are the batch and the depth of the result. A kernel along time alone takes none."""
    return math.prod(frames) * kernel[0] > MAX_SLICES and tuple(kernel[1:]) != (1, 1)


def conv3d_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for layer in _layers(network):
        yield Match(
            "conv3d", layer.head, frozenset(layer.steps), functools.partial(_candidates, layer)
        )


def _candidates(layer: Layer) -> Iterator[Candidate]:
    yield Candidate("runs as 2-D convolutions", {layer.result: in_2d(layer)})


def without_conv3d(results: Sequence[Value]) -> list[Value]:
    """`results` for an Ethos-U55. A 3-D convolution stays only if Vela has a kernel for it."""
    layers = [
        layer
        for layer in _layers(Network(results))
        if layer.head.args[1].shape[1:4:2] != (1, 1) or max(layer.head.args[3]) > 1
    ]
    return substitute(results, {layer.result: in_2d(layer) for layer in layers})


def _layers(network: Network) -> Iterator[Layer]:
    for head in network.values:
        if head.op != "CONV3D" or any(each.op != CONSTANT for each in head.args[1:3]):
            continue
        if not takes_too_many_slices(head.shape[:2], head.args[1].shape[1:4]):
            layer = Layer.starting_at(head, network)
            if layer and layer.result.dtype in NARROW:
                yield layer
            else:  # With 16 bits, Arm may give each reader of the sums a rescale of its own.
                yield from (Layer((head, u)) for u in network.users[head] if u.op == "RESCALE")


def in_2d(layer: Layer) -> Value:
    x, weight, bias, strides, padding, dilations = layer.head.args
    batch, depth, height, width, channels = x.shape
    outputs, taps, *kernel, _ = weight.shape
    data = cast(Tensor, weight.data)

    def flat(weights: Tensor, *geometry: Sequence[int]) -> Layer:
        args = (x, weight.holding(weights), bias, *map(list, geometry))
        head = layer.head.but(op="CONV2D", args=args, node=None, shape=(1, 1, 1, outputs))
        return layer.after(head)

    if lies_along_time([taps, *kernel], strides, padding[1:]) and strides[0] <= 3:
        along_time = flat(data[:, :, 0], (strides[0], 1), (*padding[:2], 0, 0), (dilations[0], 1))
        image = x.reshape((batch, depth, height * width, channels))
        return along_time.on(image).result.reshape(layer.result.shape)

    @functools.cache
    def stacked(kept: tuple[int, ...]) -> Layer:
        """The layer for the taps that are `kept`. The others lie in the padding."""
        weights = data[:, kept] if kept else data[:, :1] * 0
        return flat(
            stacked_kernel(weights.movedim(4, 1)).movedim(1, 3).contiguous(),
            strides[1:],
            padding[2:],
            dilations[1:],
        )

    strip, results = x.reshape((1, batch * depth * height, width, channels)), []
    for clip in range(0, batch * depth, depth):
        for time in range(layer.result.shape[1]):
            read = frames_under(time, taps, strides[0], padding[0], dilations[0])
            under = {tap: frame for tap, frame in enumerate(read) if 0 <= frame < depth}
            tops = [(clip + frame) * height for frame in under.values() or [0]]
            frames = [strip.narrow(1, top, height) for top in tops]
            results.append(stacked(tuple(under)).on(cat(frames, 3)).result)
    return cat(results, 1).reshape(layer.result.shape)
