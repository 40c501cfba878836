"""Operators that read a neighbourhood of each element: convolution, pooling and resampling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Widths = list[list[int]]


def _widths(x: Tensor, pad_type: str, pad: Tensor, spans: Tensor, strides: Tensor) -> Widths:
    """What to add before and after each spatial axis, for windows that cover `spans`."""
    if pad_type == "custom":
        return pad.reshape(-1, 2).tolist()
    if pad_type == "valid":
        return [[0, 0] for _ in spans]
    sizes = torch.tensor(x.shape[2:])
    totals = ((sizes - 1) // strides * strides + spans - sizes).clamp(min=0).tolist()
    order = -1 if pad_type == "same_lower" else 1
    return [[total // 2, total - total // 2][::order] for total in totals]


def _pad(x: Tensor, widths: Widths, value: float = 0.0) -> Tensor:
    amounts = [amount for pair in reversed(widths) for amount in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def conv(
    x: Tensor,
    weight: Tensor,
    strides: Tensor,
    pad_type: str,
    pad: Tensor,
    dilations: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    spans = (torch.tensor(weight.shape[2:]) - 1) * dilations + 1
    padded = _pad(x, _widths(x, pad_type, pad, spans, strides))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    return convolve(padded, weight, bias, strides.tolist(), 0, dilations.tolist(), int(groups))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Tensor,
    pad_type: str,
    pad: Tensor,
    dilations: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
    output_shape: Tensor | None = None,
) -> Tensor:
    if pad_type not in ("valid", "custom"):
        raise NotImplementedError(f"The MIL operator conv_transpose cannot pad as {pad_type!r}.")
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
    full = convolve(x, weight, None, strides.tolist(), 0, 0, int(groups), dilations.tolist())
    crops = pad.reshape(-1, 2) * (pad_type == "custom")
    if output_shape is not None:
        crops[:, 1] = torch.tensor(full.shape[2:]) - crops[:, 0] - output_shape[2:]
    result = _pad(full, (-crops).tolist())
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.dim() - 2))


def _pool(
    pools: Sequence[Callable[..., Tensor]],
    fill: float,
    x: Tensor,
    kernel_sizes: Tensor,
    strides: Tensor,
    pad_type: str,
    pad: Tensor,
    ceil_mode: Tensor,
    exclude_padding_from_average: Tensor | bool = False,
) -> Tensor:
    """Unlike PyTorch, Core ML takes `ceil_mode`'s overhang for padding: coremltools PR 2844."""
    widths = _widths(x, pad_type, pad, kernel_sizes, strides)
    window = kernel_sizes.tolist(), strides.tolist()
    for size, pair, span, stride in zip(x.shape[2:], widths, *window, strict=True):
        last = math.ceil((size + sum(pair) - span) / stride) * stride
        starts_in_padding = last >= pair[0] + size and any(pair)
        if ceil_mode and not starts_in_padding:
            pair[1] = last + span - pair[0] - size
    pool = pools[x.dim() - 3]
    result = pool(_pad(x, widths, fill), *window)
    inside = _pad(torch.ones_like(x[:1, :1]), widths)
    return result / pool(inside, *window) if exclude_padding_from_average else result


def _upsample(x: Tensor, height: Tensor, width: Tensor, **options: Any) -> Tensor:
    size = int(x.shape[-2] * height), int(x.shape[-1] * width)
    resized: Tensor = F.interpolate(x.reshape(1, -1, *x.shape[-2:]), size, **options)
    return resized.reshape(*x.shape[:-2], *size)


def upsample_bilinear(
    x: Tensor,
    scale_factor_height: Tensor,
    scale_factor_width: Tensor,
    align_corners: Tensor,
    half_pixel_centers: Tensor | None = None,
) -> Tensor:
    if half_pixel_centers is not None and half_pixel_centers == align_corners:
        raise NotImplementedError("The MIL operator upsample_bilinear has a grid that torch lacks.")
    factors = scale_factor_height, scale_factor_width
    return _upsample(x, *factors, mode="bilinear", align_corners=bool(align_corners))


def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: Tensor,
    coordinates_mode: str,
    align_corners: Tensor,
) -> Tensor:
    if coordinates_mode != "normalized_minus_one_to_one" or padding_mode == "symmetric":
        raise NotImplementedError("The MIL operator resample has a grid that torch lacks.")
    padding = "zeros" if padding_mode == "constant" else padding_mode
    shifted = x - padding_value
    sampled = F.grid_sample(shifted, coordinates, sampling_mode, padding, bool(align_corners))
    return sampled + padding_value


KERNELS: dict[str, Callable[..., Any]] = {
    "avg_pool": partial(_pool, (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d), 0.0),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "crop": lambda x, crop_height, crop_width: _pad(
        x, [(-crop_height).tolist(), (-crop_width).tolist()]
    ),
    "max_pool": partial(_pool, (F.max_pool1d, F.max_pool2d, F.max_pool3d), -math.inf),
    "resample": resample,
    "upsample_bilinear": upsample_bilinear,
    "upsample_nearest_neighbor": lambda x, scale_factor_height, scale_factor_width: _upsample(
        x, scale_factor_height, scale_factor_width, mode="nearest"
    ),
}
