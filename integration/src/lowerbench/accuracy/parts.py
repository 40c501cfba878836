"""The parts of an output, such as scores beside boxes: by their scale, or by what was joined."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A part is at least this much smaller than the whole, and a clear step below everything else.
_SMALLER = 16
_STEP = 4
# With fewer values than this, their variation says nothing about their scale.
FEW = 8
_BINS = 20
_LONGEST_LIST = 4
# More tensors than this are the steps of a sequence, or the tiles of an image.
_MOST_JOINED = 16


class Part(NamedTuple):
    """Some values of an output, with a name for a sentence, such as "at 4..11 of axis 1"."""

    name: str
    mask: Tensor


def own_scale_parts(samples: Tensor) -> Iterator[Part]:
    """Axis 0 of `samples` counts the samples, so an output's axis n is axis n + 1 here."""
    yield from _beside_a_fill(samples)
    for axis in range(1, samples.dim()):
        if samples.shape[axis] > 1:
            yield from _small_slices(samples, axis)


def joined_parts(origins: Tensor, samples: Tensor) -> Iterator[Part]:
    """`origins` has the shape of one sample, and numbers the tensor that each value came from."""
    if (
        origins.shape != samples.shape[1:]
        or not 1 < len(numbers := origins.unique()) <= _MOST_JOINED
    ):
        return
    for position, number in enumerate(numbers):
        mask = (origins == number).expand_as(samples)
        rows = (slices(mask, axis) for axis in range(1, mask.dim()))
        names = (
            name_of(row[:, 0].nonzero().flatten().tolist(), axis)
            for axis, row in enumerate(rows, 1)
            if (row == row[:, :1]).all()
        )
        yield Part(next(names, f"in part {position}"), mask)


def slices(values: Tensor, axis: int) -> Tensor:
    """A row for each position along `axis`."""
    return values.movedim(axis, 0).reshape(values.shape[axis], -1)


def name_of(positions: list[int], axis: int) -> str:
    runs: list[list[int]] = []
    for position in sorted(positions):
        if runs and runs[-1][-1] == position - 1:
            runs[-1].append(position)
        else:
            runs.append([position])
    words = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = " and more" if len(words) > _LONGEST_LIST else ""
    return f"at {', '.join(words[:_LONGEST_LIST])}{more} of axis {axis - 1}"


def _small_slices(samples: Tensor, axis: int) -> Iterator[Part]:
    """Sort the slices by their range, and cut wherever the next one is several times larger."""
    rows = slices(samples, axis)
    is_sparse = rows.shape[1] < FEW
    ranges, order = (rows.abs().amax(1) if is_sparse else rows.amax(1) - rows.amin(1)).sort()
    step = _SMALLER if is_sparse else _STEP
    is_cut = (ranges[1:] > step * ranges[:-1]) & (_SMALLER * ranges[:-1] <= ranges[-1])
    start = 0
    for end in (is_cut.nonzero().flatten() + 1).tolist():
        chosen = torch.zeros(len(rows), dtype=torch.bool).index_fill(0, order[start:end], True)
        along = [-1 if other == axis else 1 for other in range(samples.dim())]
        yield Part(name_of(order[start:end].tolist(), axis), chosen.view(along).expand_as(samples))
        start = end


def _beside_a_fill(samples: Tensor) -> Iterator[Part]:
    """What a mask of any shape leaves, when it fills the rest with a value far away."""
    low, high = samples.min(), samples.max()
    near = (high - low) / _BINS
    for fill, far in ((low, samples > high - near), (high, samples < low + near)):
        # Adding the fill to a score, as attention does, leaves it nearly constant.
        is_filled = (samples - fill).abs() < near
        if fill.abs() > (high - low) / 2 and far.sum() >= FEW and (far | is_filled).all():
            yield Part(f"where it is not about {fill:.3g}", far)
