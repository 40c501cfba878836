"""A sum over pixels, as in the mean of squeeze-and-excite, without REDUCE_SUM's transposes.

An Ethos-U sums only along the channels, so Vela transposes the tensor for each other axis. A
depthwise convolution whose weights are all 1 adds the same integers where they lie:

    sum(sum(x, H), W)  ->  depthwise(depthwise(x, ones(H, 1)), ones(1, W)), with 16 bits between

An average pooling is no faster, and would round the mean to the steps of its input.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner
from arm_flip.target import MAX_KERNEL_HEIGHT, MAX_LENGTH, MAX_TAPS
from arm_flip.tosa.ir import Network, Value
from arm_flip.tosa.layers import add_up, is_widening, rescale

_MIN_WIDTH = 8  # A narrower result leaves multipliers idle.


def sum_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for widened in network.values:
        if not is_widening(widened):
            continue
        steps = [widened]
        while (user := network.only_user(steps[-1])) and user.op == "REDUCE_SUM":
            steps.append(user)
        if len(steps) > 1 and widened.args[2][0] == 1:
            candidates = functools.partial(_candidates, widened, steps[-1])
            moved = [x for x in widened.operands if x.op == "TRANSPOSE" and network.only_user(x)]
            yield Match("sum", steps[1], frozenset((*moved, *steps)), candidates)


def _candidates(widened: Value, total: Value) -> Iterator[Candidate]:
    x, zero_point = widened.operands[0], widened.args[3]
    yield from _sums(x, zero_point, total.shape, total)
    if x.op == "TRANSPOSE":  # The sum needs none, if the axes that it leaves keep their order.
        source, dims = x.args
        left = {dim: size for dim, size in zip(dims, total.shape, strict=True) if size > 1}
        if list(left) == sorted(left):
            yield from _sums(source, zero_point, [left.get(a, 1) for a in sorted(dims)], total)


def _sums(x: Value, zero_point: int, shape: Sequence[int], total: Value) -> Iterator[Candidate]:
    """For `total`, which is `x - zero_point` summed to `shape`."""
    axes = [axis for axis, size in enumerate(x.shape) if size != shape[axis]] or [0]
    before, channels = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    count = x.size // total.size
    if before * count * channels != x.size or max(before, count, channels) > MAX_LENGTH:
        return

    def candidate(how: str, sums: Value) -> Candidate:
        return Candidate(f"is summed by {how}", {total: sums.reshape(total.shape)})

    rows, image = x.reshape((1, before, count, channels)), _as_tall_image(x, count, channels)
    by_convolutions = x.dtype == torch.int8 and channels > 1
    if by_convolutions and count <= MAX_TAPS and (len(axes) == 1 or not image):
        yield candidate("a depthwise convolution", add_up(rows, 1, count, zero_point))
    if by_convolutions and image:
        _, height, width, _ = image.shape
        columns = rescale(add_up(image, height, 1, zero_point), torch.int16)
        ways = [add_up(columns, 1, width)]
        if width <= MAX_KERNEL_HEIGHT:  # Each channel has weights to fetch, so fewer may be faster.
            depth = math.gcd(channels, 16)
            ways.append(add_up(columns.reshape((1, width, channels // depth, depth)), width, 1))
        for sums in ways:
            yield candidate("two depthwise convolutions", rescale(sums, torch.int32))
    elif len(axes) > 1:
        sums = rescale(rows, torch.int32, zero_point).then("REDUCE_SUM", (1, before, 1, channels))
        yield candidate("one reduction", sums.but(kwargs={"axis": 2}))


def _as_tall_image(x: Value, count: int, channels: int) -> Value | None:
    """`x` as one image of `count` pixels, whose columns fit a kernel and their sums 16 bits."""
    heights = [n for n in range(MAX_KERNEL_HEIGHT, 1, -1) if count % n == 0 and n < count]
    if x.size != count * channels or not heights or count // heights[0] > MAX_TAPS:
        return None
    # Its own shape comes first: Vela copies a tensor that two readers see in different shapes.
    own = [n for n in x.shape[1:2] if n in heights and count // n <= MAX_TAPS]
    height = (own or [n for n in heights if count // n >= _MIN_WIDTH] or heights)[0]
    return x.reshape((1, height, count // height, channels))
