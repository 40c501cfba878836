"""A convolution with the rescale and activations that an Ethos-U runs as one operator with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
from torch import Tensor

from arm_flip._upstream import QuantArgs
from arm_flip.tosa.graphs import SPECIAL_TYPE
from arm_flip.tosa.ir import CONSTANT, Network, Value, constant, resized

NARROW = (torch.int8, torch.int16)
WINDOWED = {"CONV2D", "DEPTHWISE_CONV2D"}
_LAYERS = {*WINDOWED, "CONV3D", "TRANSPOSE_CONV2D", "AVG_POOL2D", "MAX_POOL2D", "RESIZE", "MATMUL"}


@dataclass(frozen=True)
class Layer:
    """A convolution, pooling, resize or matmul (the `head`), then the `steps` fused with it."""

    steps: tuple[Value, ...]

    @classmethod
    def starting_at(cls, head: Value, network: Network) -> "Layer | None":
        if head.op not in _LAYERS:
            return None
        steps = [head]
        while (user := network.only_user(steps[-1])) and _is_fused(user, steps[-1]):
            steps.append(user)
        return cls(tuple(steps))

    @classmethod
    def holding(cls, value: Value, network: Network) -> "Layer | None":
        """The layer that has `value` among its steps, if there is one."""
        while value.operands and _is_fused(value, source := value.operands[0]):
            if network.only_user(source) is not value:
                break
            value = source
        return cls.starting_at(value, network)

    @property
    def head(self) -> Value:
        return self.steps[0]

    @property
    def result(self) -> Value:
        return self.steps[-1]

    @property
    def is_plain(self) -> bool:
        """Whether this is a 2-D convolution with constant weights, from integers to integers."""
        return (
            self.head.op in WINDOWED
            and all(operand.op == CONSTANT for operand in self.head.args[1:3])
            and self.result.dtype in NARROW
        )

    @property
    def is_dense(self) -> bool:
        return self.is_plain and self.head.op == "CONV2D"

    def reach(self, axis: int) -> tuple[int, int, int, int]:
        """The kernel's extent, the stride, and the padding before and after, on axis 1 or 2."""
        _, weight, _, strides, padding, dilations = self.head.args
        taps = weight.shape[axis if self.head.op == "CONV2D" else axis - 1]
        before, after = padding[2 * axis - 2 : 2 * axis]
        return (taps - 1) * dilations[axis - 1] + 1, strides[axis - 1], before, after

    def on(self, x: Value) -> "Layer":
        """The same layer on another input, which may differ in all but its channels."""
        _, weight, bias, strides, padding, dilations = self.head.args
        shape = [*x.shape[:3], self.head.shape[3]]
        for axis in (1, 2):
            extent, stride, _, _ = self.reach(axis)
            padded = shape[axis] + sum(padding[2 * axis - 2 : 2 * axis])
            shape[axis] = (padded - extent) // stride + 1
        args = (x, weight, bias, strides, padding, dilations)
        return self.after(self.head.but(args=args, shape=tuple(shape)))

    def with_inputs(self, channels: Tensor) -> "Layer":
        """The dense layer that expects, as its channel i, what this one has as `channels[i]`."""
        x, weight, *rest = self.head.args
        return self.after(self.head.but(args=(x, _select(weight, 3, channels), *rest)))

    def with_outputs(self, channels: Tensor) -> "Layer":
        """The dense layer that computes only `channels` of this one, in that order."""
        x, weight, bias, *rest = self.head.args
        bias = _select(bias, 0, channels) if bias.size > 1 else bias
        args = (x, _select(weight, 0, channels), bias, *rest)
        head = self.head.but(args=args, shape=resized(self.head.shape, 3, len(channels)))
        return self.after(head, channels.tolist())

    def after(self, head: Value, channels: list[int] | None = None) -> "Layer":
        """This layer's rescale and activations after another `head`, for only `channels`."""
        steps = [head]
        for step in self.steps[1:]:
            args: list[Any] = [steps[-1], *step.args[1:]]
            if channels and is_per_channel(step):
                args[2] = [args[2][channel] for channel in channels]
            steps.append(step.but(args=tuple(args), shape=head.shape))
        return Layer(tuple(steps))


def is_per_channel(value: Value) -> bool:
    """Whether `value` is a rescale whose scales run along the last axis."""
    return value.op == "RESCALE" and len(value.args[2]) > 1


def is_widening(value: Value) -> bool:
    """Whether `value` is a rescale of signed integers to 32 bits, with one scale."""
    is_plain = (
        value.op == "RESCALE" and not is_per_channel(value) and not any(value.kwargs.values())
    )
    return is_plain and value.dtype == torch.int32 and value.operands[0].dtype in NARROW


def is_activation(value: Value) -> bool:
    return value.op in ("CLAMP", "TABLE") and value.dtype == value.operands[0].dtype


def _is_fused(step: Value, source: Value) -> bool:
    if step.op == "RESCALE":
        return source.op in _LAYERS
    return is_activation(step) and step.operands[0] is source


def _select(weight: Value, axis: int, channels: Tensor) -> Value:
    return weight.holding(cast(Tensor, weight.data).index_select(axis, channels))


def convolve(op: str, x: Value, weight: Tensor, shape: Sequence[int], zero_point: int = 0) -> Value:
    """The sums of a convolution of `x - zero_point`, with no bias, stride or padding."""
    wide = {SPECIAL_TYPE: TosaSpecialDtype.INT48} if x.dtype == torch.int16 else {}
    bias = constant(torch.zeros(shape[3], dtype=torch.int32)).but(meta=wide)
    qparams = [QuantArgs(1.0, each, -127, 127, torch.int8) for each in (zero_point, 0)]
    sums = x.then(op, shape, constant(weight), bias, [1, 1], [0, 0, 0, 0], [1, 1])
    return sums.but(dtype=torch.int32, meta={"input_qparams": dict(enumerate(qparams)), **wide})


def add_up(x: Value, height: int, width: int, zero_point: int = 0) -> Value:
    """The sum of `x - zero_point` over each window of that size."""
    ones = torch.ones(height, width, x.shape[3], 1, dtype=torch.int8)
    shape = (x.shape[0], x.shape[1] - height + 1, x.shape[2] - width + 1, x.shape[3])
    return convolve("DEPTHWISE_CONV2D", x, ones, shape, zero_point)


def rescale(x: Value, dtype: torch.dtype, zero_point: int = 0) -> Value:
    """`x - zero_point` in another type."""
    return x.then("RESCALE", x.shape, dtype, [1.0], zero_point, 0).but(dtype=dtype)


def pick_channels(x: Value, channels: Tensor) -> Value:
    """`x[..., channels]` as a 1x1 convolution whose weights are 0 and 1, which is exact."""
    weight = torch.eye(x.shape[3], dtype=torch.int8)[channels, None, None]
    return rescale(convolve("CONV2D", x, weight, resized(x.shape, 3, len(channels))), x.dtype)


def as_image(pixels: int) -> tuple[int, int]:
    """A height and a width for `pixels` pixels, as nearly square as they can be."""
    height = next(n for n in range(math.isqrt(pixels), 0, -1) if pixels % n == 0)
    return height, pixels // height
