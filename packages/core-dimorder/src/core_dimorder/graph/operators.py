"""Kinds of operator that several rules ask about, in the ATen and the Edge dialect alike."""

from typing import Any

import torch
from torch.fx import Node

from core_dimorder._upstream import quantized
from core_dimorder.graph.calls import arguments, operator_of
from core_dimorder.graph.fake_tensors import is_static, shape

aten = torch.ops.aten

QUANTIZE = quantized.quantize_per_tensor.default
DEQUANTIZE = quantized.dequantize_per_tensor.default
QUANTIZE_PER_CHANNEL = quantized.quantize_per_channel.default
DEQUANTIZE_PER_CHANNEL = quantized.dequantize_per_channel.default

#: Packets, each of which stands for all its overloads.
CONVOLUTIONS = frozenset(
    {
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
        *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
    }
)


def packet_of(node: Node) -> Any:
    """The operator that `node` calls, whichever the overload: `aten.add`. None if it calls none."""
    return getattr(operator_of(node), "overloadpacket", None)


def name_of(node: Node) -> str:
    """The name of the operator that `node` calls. It is "add" for `aten.add_.Tensor` too."""
    packet = packet_of(node)
    return packet.__name__.removesuffix("_") if packet else ""


def is_convolution(node: Node) -> bool:
    return packet_of(node) in CONVOLUTIONS


def is_quantize(node: Node) -> bool:
    """Whether `node` turns floats into quantized integers, by any scheme."""
    return name_of(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    """Whether `node` turns quantized integers into floats, by any scheme."""
    return name_of(node).startswith("dequantize")


def has_fractional_scale(node: Node) -> bool:
    """Whether a bilinear resize steps by a `scale_factor` that is not the ratio of its sizes."""
    if operator_of(node) is not aten.upsample_bilinear2d.vec or not is_static(node):
        return False
    x, _, align_corners, factors = arguments(node).values()
    axes = zip(shape(x)[2:], shape(node)[2:], factors or (), strict=False)
    return not align_corners and any(abs(old * factor - new) > 1e-6 for old, new, factor in axes)
