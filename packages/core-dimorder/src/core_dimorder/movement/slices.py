"""Rolls, flips and nearest upsampling as slices, reshapes and concats, for static sizes.

roll     [a b c d], 1  ->  [d | a b c]
flip     [a b c d e f] ->  [e f | c d | a b]  ->  [f | e  d | c  b | a]
stretch  [a b], 2      ->  [a | a  b | b]
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    """`torch.roll`. With no axes it rolls the flattened tensor."""
    if not axes:
        return roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size, axis = x.shape[axis], axis % x.dim()
        if moved := shift % size:
            x = torch.cat([cut(x, axis, size - moved, size), cut(x, axis, 0, size - moved)], axis)
    return x


def cut(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """One slice. Not every backend reads an axis that counts from the end."""
    result: Tensor = torch.ops.aten.slice.Tensor(x, axis % x.dim(), start, stop)
    return result


def flip(x: Tensor, axis: int, most: int) -> Tensor:
    """`x.flip(axis)`, in concats of at most `most` inputs.

    A long axis is reversed one factor of its size at a time, so the number of operators grows
    with the logarithm of that size.
    """
    size, axis = x.shape[axis], axis % x.dim()
    if size <= most:
        rows = [cut(x, axis, row, row + 1) for row in reversed(range(size))]
        return torch.cat(rows, axis) if size > 1 else x
    factor = next((n for n in range(most, 1, -1) if size % n == 0), None)
    if factor is None:
        rest = flip(cut(x, axis, 0, size - 1), axis, most)
        return torch.cat([cut(x, axis, size - 1, size), rest], axis)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    blocks = flip(x.reshape(outer, factor, size // factor * inner), 1, most)
    return flip(blocks.reshape(outer * factor, size // factor, inner), 1, most).reshape(x.shape)


def stretch(x: Tensor, axis: int, factor: int) -> Tensor:
    """`x.repeat_interleave(factor, axis)`."""
    if factor == 1:
        return x
    sizes = list(x.shape)
    sizes[axis] *= factor
    runs = math.prod(x.shape[: axis % x.dim() + 1])
    # Each copy is a value of its own, since XNNPACK refuses a concat of only one.
    return torch.cat([x.reshape(runs, x.numel() // runs) for _ in range(factor)], 1).reshape(sizes)
