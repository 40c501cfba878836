"""Operators that make, move or pick elements without computing on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SCATTER_MODES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def pad(x: Tensor, pad: Tensor, mode: str, constant_val: Tensor | float = 0.0) -> Tensor:
    widths = [[0, 0]] * (x.dim() - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        padded = np.pad(x.numpy(), widths, constant_values=float(constant_val))
    else:
        padded = np.pad(x.numpy(), widths, "edge" if mode == "replicate" else "reflect")
    return torch.from_numpy(padded)


def reshape(x: Tensor, shape: Tensor) -> Tensor:
    """A size of 0 stands for the input's size on that axis, counted from the end."""
    sizes = shape.tolist()
    if x.numel():
        sizes = [size or x.shape[axis - len(sizes)] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def slice_by_index(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: Tensor | None = None,
    begin_mask: Tensor | None = None,
    end_mask: Tensor | None = None,
    squeeze_mask: Tensor | None = None,
    update: Tensor | None = None,
) -> Tensor:
    """A slice of `x`. With `update` it is `slice_update`: all of `x`, with that slice replaced."""

    def on(mask: Tensor | None, axis: int) -> bool:
        return mask is not None and bool(mask[axis])

    index: list[int | slice] = []
    for axis in range(len(begin)):
        start = None if on(begin_mask, axis) else int(begin[axis])
        stop = None if on(end_mask, axis) else int(end[axis])
        step = 1 if stride is None else int(stride[axis])
        index.append((start or 0) if on(squeeze_mask, axis) else slice(start, stop, step))
    if update is None:  # NumPy, since torch has no negative strides.
        return torch.from_numpy(np.array(x.numpy()[tuple(index)], order="C"))
    result = x.clone()
    result[tuple(index)] = update
    return result


def slice_by_size(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    for axis, (start, length) in enumerate(zip(begin.tolist(), size.tolist(), strict=True)):
        first = start + x.shape[axis] if start < 0 else start
        x = x.narrow(axis, first, x.shape[axis] - first if length == -1 else length)
    return x


def concat(values: list[Tensor], axis: Tensor, interleave: Tensor) -> Tensor:
    # MIL builds shapes by concatenating scalars.
    tensors = [torch.atleast_1d(value) for value in values]
    dim = int(axis) % tensors[0].dim()
    if interleave:
        return torch.stack(tensors, dim + 1).flatten(dim, dim + 1)
    return torch.cat(tensors, dim)


def split(
    x: Tensor, axis: Tensor, num_splits: Tensor | int = 1, split_sizes: Tensor | None = None
) -> tuple[Tensor, ...]:
    if split_sizes is None:
        return x.chunk(int(num_splits), int(axis))
    return x.split_with_sizes(split_sizes.tolist(), int(axis))


def gather(x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    return x[(slice(None),) * (int(axis) % x.dim()) + (indices,)]


def gather_along_axis(x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    return x.gather(int(axis), _from_start(indices, x.shape[int(axis)]))


def scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: Tensor, mode: str
) -> Tensor:
    dim = int(axis)
    indices = _from_start(indices, data.shape[dim])
    if mode == "update":
        return data.scatter(dim, indices, updates)
    if mode not in _SCATTER_MODES:
        raise NotImplementedError(f"The MIL operator scatter cannot be evaluated in mode {mode}.")
    return data.scatter_reduce(dim, indices, updates, _SCATTER_MODES[mode])


def scatter(data: Tensor, indices: Tensor, updates: Tensor, axis: Tensor, mode: str) -> Tensor:
    trailing = [1] * (data.dim() - int(axis) % data.dim() - 1)
    spread = indices.reshape(-1, *trailing).expand_as(updates)
    return scatter_along_axis(data, spread, updates, axis, mode)


def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str) -> Tensor:
    indexed = data.shape[: indices.shape[-1]]
    rows = torch.arange(indexed.numel()).reshape(indexed)[indices.unbind(-1)].flatten()
    table = data.reshape(indexed.numel(), -1)
    result = scatter(table, rows, updates.reshape(len(rows), table.shape[1]), torch.tensor(0), mode)
    return result.reshape(data.shape)


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices)


def band_part(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    x = x if lower < 0 else x.triu(-int(lower))
    return x if upper < 0 else x.tril(int(upper))


KERNELS: dict[str, Callable[..., Any]] = {
    "band_part": band_part,
    "concat": concat,
    "expand_dims": lambda x, axes: torch.from_numpy(np.expand_dims(x.numpy(), axes.tolist())),
    "fill": lambda shape, value: value.expand(shape.tolist()),
    "fill_like": lambda ref_tensor, value: value.expand_as(ref_tensor),
    "gather": gather,
    "gather_along_axis": gather_along_axis,
    "gather_nd": lambda x, indices: x[indices.unbind(-1)],
    "identity": lambda x: x,
    "non_zero": lambda x: x.nonzero(),
    "pad": pad,
    "pixel_shuffle": lambda x, upscale_factor: F.pixel_shuffle(x, int(upscale_factor)),
    "pixel_unshuffle": lambda x, downscale_factor: F.pixel_unshuffle(x, int(downscale_factor)),
    "range_1d": lambda start, end, step: torch.arange(start.item(), end.item(), step.item()),
    "reshape": reshape,
    "reverse": lambda x, axes=None: x.flip(list(range(x.dim())) if axes is None else axes.tolist()),
    "scatter": scatter,
    "scatter_along_axis": scatter_along_axis,
    "scatter_nd": scatter_nd,
    "shape": lambda x: torch.tensor(x.shape),
    "slice_by_index": slice_by_index,
    "slice_by_size": slice_by_size,
    "slice_update": slice_by_index,
    "split": split,
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "stack": lambda values, axis: torch.stack(values, int(axis)),
    "tile": lambda x, reps: x.repeat(reps.tolist()),
    "transpose": lambda x, perm: x.permute(perm.tolist()),
}
