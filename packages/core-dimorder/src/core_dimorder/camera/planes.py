"""A raw frame's colours as a sum over its planes, whichever format it has.

    normalize(clamp(to_rgb(luma, upsample(chroma))))  ->  clamp(luma @ A + chroma @ B, 0, 1) * k + m

A plane is rows of bytes, in an input of its own or in a part of one. Its matrix makes 8 pixels at
a time, which covers any interleaving and upsampling within a row. The sum broadcasts a row
of chroma over two of luma, and is NHWC as it lies. What follows the clamp folds as on any frame.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from core_dimorder.camera.probe import Probe, expect
from core_dimorder.camera.steps import SUMMED, Steps
from core_dimorder.graph import dtype, is_static
from core_dimorder.movement import cut
from core_dimorder.rules.rule import Rewrite

_PIXELS, _MAX_PLANES = 8, 3
Mix = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Plane:
    """From `start` on in a source, `step` elements make a run of pixels in `repeats` rows."""

    source: int
    start: int
    pitch: int
    step: int
    repeats: int

    def of(self, x: Tensor, batch: int, height: int, runs: int) -> Tensor:
        """This plane in `x`, with the elements of each run along the last axis."""
        top, left = divmod(self.start, self.pitch)
        width = runs * self.step
        spans = (top, height // self.repeats), (left, width)
        if x.numel() != batch * height // self.repeats * width:
            x = x.reshape(batch, -1, self.pitch)
            for axis, (start, size) in enumerate(spans, start=1):
                x = x if size == x.shape[axis] else cut(x, axis, start, start + size)
        return x.reshape(1, -1, runs, self.step)


def sum_of_planes(
    steps: Steps, probe: Probe, widen: Callable[[Tensor, float], Tensor] | None, mix: Mix
) -> Rewrite:
    """The rewrite of `steps`, with the `widen` and `mix` of a backend's `Abilities`."""
    batch, height, width, channels = probe.image.shape
    runs = width // (pixels := math.gcd(width, _PIXELS))
    expect(is_static(steps.result) and height % 2 == 0 and pixels < width)
    first, beside, third, sixth = probe.reads((0, 0), (0, pixels), (2, 0), (5, 0), pixels=pixels)
    repeats = 1 + (sixth - first == 2 * (third - first))
    down, across = (third - first) * repeats // 2, beside - first
    expect(down.min() > 0 and across.min() > 0 and repeats.min() == 1)
    weight, bias = probe.fit(first, down, across, repeats, pixels)
    low, high = (bounds := probe.bounds()) or (torch.zeros(channels), torch.ones(channels))
    weight = weight / (high - low).repeat(pixels)[:, None]
    bias = (bias - low.repeat(pixels)) / (high - low).repeat(pixels)
    scale = float(weight.abs().max()) if widen else 1

    planes: dict[Plane, Tensor] = {}
    for index, column, *strides in zip(first, weight.T, down, across, repeats, strict=True):
        source = int(torch.bucketize(index, probe.starts, right=True)) - 1
        at, (pitch, step, times) = int(index - probe.starts[source]), map(int, strides)
        start = at - max(at % pitch + runs * step - pitch, 0)
        expect(start // pitch == at // pitch and probe.starts.diff()[source] % (batch * pitch) == 0)
        near = (Plane(source, each, pitch, step, times) for each in range(at, at - step, -1))
        plane = next((p for p in near if p in planes), Plane(source, start, pitch, step, times))
        matrix = planes.setdefault(plane, torch.zeros(pixels * channels, step))
        is_widened = dtype(steps.sources[source]) == torch.uint8
        matrix[:, at - plane.start] = column / scale if is_widened else column
    # One plane with all the channels of each pixel is an ordinary frame.
    expect(len(planes) > 1 or pixels < across[0] < pixels * channels)
    expect(len(planes) <= _MAX_PLANES)

    def as_floats(x: Tensor) -> Tensor:
        return x if x.is_floating_point() else widen(x, scale) if widen else x.float()

    def compute(sources: Any, matrices: Any, offsets: Any, *back: Tensor) -> Tensor:
        # Slicing bytes is slow, so a source whose planes all but fill it is cast first, and once.
        for index, x in enumerate(sources := list(sources)):
            read = sum(p.step * height // p.repeats for p in planes if p.source == index)
            sources[index] = as_floats(x) if read * batch * runs > 0.9 * x.numel() else x
        terms: list[Tensor] = []
        for plane, matrix, offset in zip(planes, matrices, offsets, strict=True):
            x = as_floats(plane.of(sources[plane.source], batch, height, runs))
            x = mix(x, matrix, offset)
            terms.append(x.reshape(1, batch * height // 2, 2 // plane.repeats, width * channels))
        total = reduce(torch.add, sorted(terms, key=Tensor.numel))
        total = total.clamp(0, 1) if bounds else total
        image = total.reshape(batch, height, width, channels).permute(0, 3, 1, 2)
        return image * back[0] + back[1] if back else image

    is_unit = low.abs().max() < 1e-6 and (high - 1).abs().max() < 1e-6
    back = () if is_unit else (each.float().view(-1, 1, 1) for each in (high - low, low))
    # Each term takes its own part of the bias, so that in int8 its channels share a narrow range.
    sums = F.normalize(torch.stack([matrix.sum(1) for matrix in planes.values()], 1), dim=0)
    offsets = list((sums * (torch.linalg.pinv(sums, rtol=0.01) @ bias.float())).T.contiguous())
    offsets[0] = bias.float() - sum(offsets[1:])
    call = partial(compute, steps.sources, list(planes.values()), offsets, *back)
    reason = "the steps on this raw frame are folded into one matrix for each of its planes"
    return Rewrite(reason, {steps.result: call}, removed=steps.nodes, custom=SUMMED)
