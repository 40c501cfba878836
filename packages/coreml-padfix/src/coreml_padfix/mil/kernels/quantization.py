"""Quantized activations, and compressed weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coreml_padfix._upstream import ios16_ops, ios18_ops


def _along(values: Tensor | int, axis: Tensor | None, x: Tensor) -> Tensor | int:
    if axis is None or isinstance(values, int):
        return values
    return values.reshape(-1, *[1] * (x.dim() - int(axis) % x.dim() - 1))


def quantize(
    input: Tensor,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | int = 0,
    axis: Tensor | None = None,
) -> Tensor:
    limits = torch.iinfo(getattr(torch, output_dtype))
    steps = torch.round(input / _along(scale, axis, input)) + _along(zero_point, axis, input)
    return steps.clamp(limits.min, limits.max)


def dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor | int = 0, axis: Tensor | None = None
) -> Tensor:
    return (input.float() - _along(zero_point, axis, input)) * _along(scale, axis, input)


def _decompress(operator: Any, *arguments: Tensor | None) -> Tensor:
    """Weights are expanded by coremltools' own code, which takes them in their stored types."""
    arrays = [None if tensor is None else tensor.numpy()[()] for tensor in arguments]
    return torch.from_numpy(np.array(operator.decompress(*arrays)))


def lut_to_dense(
    indices: Tensor, lut: Tensor, shape: Tensor | None = None, vector_axis: Tensor | None = None
) -> Tensor:
    if shape is None:
        return _decompress(ios18_ops.constexpr_lut_to_dense, indices, lut, vector_axis)
    return _decompress(ios16_ops.constexpr_lut_to_dense, lut, indices, shape)


def sparse_to_dense(nonzero_data: Tensor, mask: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is None:
        return _decompress(ios18_ops.constexpr_sparse_to_dense, nonzero_data, mask)
    return _decompress(ios16_ops.constexpr_sparse_to_dense, nonzero_data, mask, shape)


KERNELS: dict[str, Callable[..., Any]] = {
    "quantize": quantize,
    "dequantize": dequantize,
    "constexpr_affine_dequantize": lambda quantized_data, zero_point, scale, axis: dequantize(
        quantized_data, scale, zero_point, axis
    ),
    "constexpr_blockwise_shift_scale": lambda data, scale, offset=None: _decompress(
        ios18_ops.constexpr_blockwise_shift_scale, data, scale, offset
    ),
    "constexpr_lut_to_dense": lut_to_dense,
    "constexpr_sparse_to_dense": sparse_to_dense,
}
