"""The steps on one frame, in any order and spelling, often come to this:

    crop  ->  transpose or mirror  ->  a convolution whose windows do not overlap

The convolution holds the scale, mean, channel order and grey, and any stride or space-to-depth.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core_dimorder.camera.orientation import Orientation
from core_dimorder.camera.probe import Probe, expect
from core_dimorder.camera.steps import MAX_CHANNELS, Steps
from core_dimorder.graph import is_same, rank, shape
from core_dimorder.graph.fake_tensors import example
from core_dimorder.rewrites.convolutions import Convolution

# Space-to-depth by 4 makes this many channels.
_MAX_RESULT_CHANNELS = 16 * MAX_CHANNELS


def as_image(x: Tensor, channels_last: bool) -> Tensor:
    """A frame of rank 2 to 4 as NCHW."""
    x = x if x.dim() == 4 else x.reshape(*[1] * (4 - x.dim()), *x.shape)
    return x.permute(0, 3, 1, 2) if channels_last else x


@dataclass(frozen=True)
class Frame:
    steps: Steps
    channels_last: bool
    #: For the rows and the columns of the source. Each step is the stride of `convolution` there.
    crop: tuple[slice, slice]
    orientation: Orientation
    convolution: Convolution

    @classmethod
    def of(cls, steps: Steps, probe: Probe, channels_last: bool) -> "Frame":
        (source,), (_, *sizes, outputs) = steps.sources, probe.image.shape
        expect(outputs <= _MAX_RESULT_CHANNELS and min(sizes) > 1)
        given = [*[1] * (4 - rank(source)), *shape(source)]
        axes = [3, 1, 2] if channels_last else [1, 2, 3]
        reads = probe.reads((0, 0), (1, 0), (0, 1))
        places = torch.stack(torch.unravel_index(torch.stack(reads), list(map(example, given))))
        # How the batch, the channel, the row and the column change, for each element that is read.
        moves = (places[:, 1:] - places[:, :1])[[0, *axes]]
        transposed = bool(moves[3, 0, 0])
        axes[1:] = axes[:0:-1] if transposed else axes[1:]
        strides = [int(places[axes[1 + i], 1 + i, 0] - places[axes[1 + i], 0, 0]) for i in (0, 1)]
        expect(all(strides) and moves[..., 0].count_nonzero() == 2 and not moves.diff().any())
        # What holds at the example's size holds at every size, if that size stays as it is.
        batch, _, *sides = shape(steps.result)
        kept = zip((given[0], given[axes[1]], given[axes[2]]), (batch, *sides), strict=True)
        expect(all(isinstance(old, int) or is_same(old, new) for old, new in kept))
        expect(example(given[0]) == example(batch))
        lengths = [example(given[axis]) for axis in axes]
        along = map(_along_an_axis, places[axes[1:], 0], strides, sizes, lengths[1:])
        spans, taps = zip(*along, strict=True)
        weight, bias = probe.fit(reads[0], reads[1] - reads[0], reads[2] - reads[0])
        kernel = weight.new_zeros(outputs, lengths[0], *(int(each.max()) + 1 for each in taps))
        kernel[:, places[axes[0], 0], taps[0], taps[1]] = weight
        orientation = Orientation(transposed, tuple(2 + i for i in (0, 1) if strides[i] < 0))
        convolution = Convolution(None, kernel, bias, (abs(strides[0]), abs(strides[1])))
        crop: Any = spans[::-1] if transposed else spans
        return cls(steps, channels_last, crop, orientation, convolution)

    def cut(self, x: Tensor, *, strided: bool) -> Tensor:
        """The crop of `x`, which is laid out as the source is."""
        for axis, span in enumerate(self.crop, x.dim() - 2 - self.channels_last):
            step = span.step if strided else 1
            if (span.start, span.stop, step) != (0, None, 1):
                x = torch.ops.aten.slice.Tensor(x, axis, span.start, span.stop, step)
        return x


def _along_an_axis(firsts: Tensor, stride: int, count: int, length: int) -> tuple[slice, Tensor]:
    """The crop, and the place in the kernel of each element that the first pixel reads."""
    taps = firsts - firsts.min() if stride > 0 else firsts.max() - firsts
    ends = torch.cat([firsts, firsts + (count - 1) * stride])
    start, stop = int(ends.min()), int(ends.max()) + 1
    expect(taps.max() < abs(stride) and start >= 0 and stop <= length)
    # Less than one stride at the far end is never read, so it needs no crop.
    is_whole = stop == length or (stride > 0 and length - start <= count * stride)
    return slice(start, None if is_whole else stop, abs(stride)), taps
