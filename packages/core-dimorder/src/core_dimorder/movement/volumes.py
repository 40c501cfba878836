"""A 3-D convolution as 2-D ones, for backends that have no other.

Each frame of the result is a 2-D convolution of the frames under the kernel, stacked on the
channels. A kernel that lies along time alone needs no copies: time can be the height of an image.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from core_dimorder.movement.slices import cut


def lies_along_time(window: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> bool:
    """Whether each pixel is convolved by itself. Each argument is for time, rows and columns."""
    return {*window[1:], *stride[1:]} == {1} and not any(padding[1:])


def frames_under(time: int, taps: int, stride: int, padding: int, dilation: int) -> list[int]:
    """The frame that each tap reads for frame `time` of the result. Some may lie in the padding."""
    return [time * stride - padding + tap * dilation for tap in range(taps)]


def stacked_kernel(weight: Tensor) -> Tensor:
    """From the weight of `F.conv3d`, that of `F.conv2d` for frames stacked in order of time."""
    return weight.transpose(1, 2).flatten(1, 2).contiguous()


def conv3d_in_2d(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """`F.conv3d` as one `F.conv2d` of a batch of frames, given its `stacked_kernel`."""
    _, channels, depth, height, width = x.shape
    taps, size = kernel.shape[1] * groups // channels, channels * height * width
    count = (depth + 2 * padding[0] - dilation[0] * (taps - 1) - 1) // stride[0] + 1
    firsts, span = frames_under(0, taps, stride[0], 0, dilation[0]), count * stride[0]
    clips = x.permute(0, 2, 1, 3, 4).contiguous().reshape(-1, depth, size)
    after = max(firsts[-1] + span - depth - padding[0], 0)
    clips = F.pad(clips, (0, 0, padding[0], after)) if padding[0] or after else clips
    parts = []
    for first in firsts:
        part = cut(clips, 1, first, first + span) if span < clips.shape[1] else clips
        if stride[0] > 1:
            part = cut(part.contiguous().reshape(-1, stride[0], size), 1, 0, 1)
        parts.append(part.contiguous().reshape(-1, size // groups))
    stack = (torch.cat(parts, 1) if taps > 1 else parts[0]).reshape(
        -1, taps * channels, height, width
    )
    frames = F.conv2d(stack, kernel, bias, stride[1:], padding[1:], dilation[1:], groups)
    return frames.reshape(-1, count, *frames.shape[1:]).permute(0, 2, 1, 3, 4)
