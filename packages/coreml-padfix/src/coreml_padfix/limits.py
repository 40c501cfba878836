"""What Core ML accepts. The rules, the gate and `check` all read these facts."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder.movement import Size

MAX_RANK = 5
# Core ML reflects and replicates only this many axes, the last ones.
NATIVE_AXES = 2
# coremltools cannot declare an input of these types.
BYTES = (torch.int8, torch.uint8)
# What ExecuTorch's runtime can hand to Core ML or take from it. int8 is not among them.
ARGUMENT_TYPES = (
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
)


def is_empty(value: object) -> bool:
    """Whether `value` is a tensor without elements, which Core ML cannot hold."""
    return isinstance(value, Tensor) and any(statically_known_true(n == 0) for n in value.shape)


def widest(mode: str, size: Any) -> Any:
    """The most that Core ML adds to one side of an axis, in reflect or replicate mode."""
    return size - 1 if mode == "reflect" else size


def fits(mode: str, amount: Size, size: Size) -> bool:
    """Whether `amount` is within `widest` for every size that the axis can have."""
    # Export reasons as if a dynamic size were at least 2, even where its range allows 1.
    if not isinstance(size, int) and not statically_known_true(size > 2):
        size = 1
    return statically_known_true(amount <= widest(mode, size))


def pads_axis(x: Tensor, mode: str, axis: int, amount: Size) -> bool:
    """Whether Core ML's own pad can add `amount` to a side of `axis`, counted from the end."""
    if mode == "constant" or amount <= 0:
        return True
    if mode == "circular" or axis < -NATIVE_AXES:
        return False
    # PyTorch puts the same bound on a reflection.
    return mode == "reflect" or fits(mode, amount, x.shape[axis])
