"""Fold what a model does to a camera's frame into its first convolution.

    conv((frame.permute(0, 3, 1, 2).float()[..., ::2, ::2].flip(1) / 255 - mean) / std)
        ->  conv'(frame.float().permute(0, 3, 1, 2) - mean')

Crops move ahead of the cast. The arithmetic moves past any resize or pad, and into the weights.
Where no convolution takes the arithmetic, it becomes a 1x1 convolution of its own.
A `chain` is the steps on one frame, with such a resize or pad between each run and the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.camera.frames import Frame, as_image
from core_dimorder.camera.orientation import MACS_PER_MOVE
from core_dimorder.camera.planes import Mix
from core_dimorder.camera.steps import FOLDED, MAX_CHANNELS, is_arithmetic
from core_dimorder.graph import (
    arguments,
    dtype,
    is_cast,
    is_convolution,
    is_tensor,
    name_of,
    operand,
    operator_of,
    shape,
)
from core_dimorder.graph.fake_tensors import example
from core_dimorder.movement import Pad, cut
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite

# A smaller factor, such as 1/255, would take the weights below what int8's observers and fp16 hold.
_MIN_GAIN = 0.25


@dataclass(frozen=True)
class Abilities:
    """What a backend wants of a front end.

    - `precision`: what the convolutions will run in.
    - `widen(pixels, scale)`: `pixels.float() * scale` for uint8, if the backend has a better way.
    - `mix(x, weight, bias)`: its fastest way to compute `F.linear` of an NHWC image.
    - `takes(convolution)`: whether it runs one of that kernel, stride, padding and dilation well.
    - `spare_bytes`: up to so many bytes of a stride or an alpha, widening costs less than slicing.
    """

    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    widen: Callable[[Tensor, float], Tensor] | None = None
    mix: Mix = F.linear
    takes: Callable[[Convolution], bool] = lambda convolution: True
    spare_bytes: int = 0


def _arithmetic(chain: list[Frame]) -> Convolution:
    """The convolutions of `chain` as one. Only the last has more than one tap, or its stride."""
    total = chain[0].convolution
    for frame in chain[1:]:
        (matrix, offset), conv = _as_matrix(total), frame.convolution
        mix, added = _as_matrix(conv)
        weight = torch.einsum("ocyx,ck->okyx", conv.weight, matrix)
        total = replace(conv, weight=weight, bias=mix @ offset + added)
    return total


def _as_matrix(conv: Convolution) -> tuple[Tensor, Tensor]:
    assert conv.bias is not None
    return conv.weight.sum((2, 3)), conv.bias


def commutes(node: Node, chain: list[Frame]) -> bool:
    """Whether `node` can run before the arithmetic, and on no more channels than it has now."""
    matrix, offset = _as_matrix(conv := _arithmetic(chain))
    if len(node.all_input_nodes) > 1 or conv.weight.shape[2:] != (1, 1):
        return False
    if not matrix.any(0).sum() <= len(matrix) <= MAX_CHANNELS:
        return False
    if offset.any() and dtype(chain[0].steps.sources[0]) != torch.uint8:
        return False
    if pad := Pad.of(node):
        return len(pad.amounts) <= 4 and (pad.mode != "constant" or _fill(node, chain) is not None)
    if name_of(node) == "avg_pool2d":
        return not (any(arguments(node)["padding"]) or arguments(node)["divisor_override"])
    return "upsample_" in name_of(node) or name_of(node) == "adaptive_avg_pool2d"


def _fill(node: Node, chain: list[Frame]) -> float | None:
    """The number that `chain` turns into a constant pad's value in every channel, if any."""
    if not (pad := Pad.of(node)) or pad.mode != "constant":
        return None
    matrix, offset = _as_matrix(_arithmetic(chain))
    fills = (pad.value - offset) / matrix.sum(1)
    return float(fills[0]) if fills.isfinite().all() and fills.allclose(fills[0]) else None


def _is_scalar(conv: Convolution, factor: float) -> bool:
    """Whether `conv` does no more than multiply by `factor`, but for its stride."""
    expected = torch.eye(len(conv.weight))[..., None, None] * factor
    same = conv.weight.shape == expected.shape and conv.weight.float().allclose(expected)
    return same and conv.bias is None


class Folding:
    """Where the arithmetic of a `chain` goes: a `scale`, a `mean`, and the rest into a kernel."""

    def __init__(self, chain: list[Frame], abilities: Abilities, context: Context) -> None:
        self._chain, self._abilities, self._context = chain, abilities, context
        (self._source,), self._last = chain[0].steps.sources, chain[-1].steps
        self._nodes = [node for frame in chain for node in frame.steps.nodes]
        self._is_bytes = dtype(self._source) == torch.uint8
        self._is_int8 = abilities.precision == "int8"
        # Floats may hold a NaN, which a weight of zero would spread, or a mean that swamps them.
        self._is_bounded = self._is_bytes or self._is_int8
        self._fills = [_fill(f.steps.sources[0], chain[:i]) for i, f in enumerate(chain) if i]
        casts = [n for n in self._nodes if is_cast(n) and dtype(operand(n)) == torch.uint8]
        self._widened = sum(example(math.prod(shape(node))) for node in casts)
        spare = self._size_of_crop(strided=False) - self._widened
        self._slices_bytes = not abilities.spare_bytes or (casts and spare > abilities.spare_bytes)
        conv = _arithmetic(chain)
        used = conv.weight.any((0, 2, 3)).nonzero().flatten().tolist()
        keeps_all = self._is_bytes and not self._slices_bytes
        self._channels = slice(None) if keeps_all else slice(used[0], used[-1] + 1)
        bias = conv.bias if _as_matrix(conv)[1].abs().max() > 1e-9 else None
        self._conv = replace(conv, weight=conv.weight[:, self._channels], bias=bias)

    def rewrite(self) -> Rewrite | None:
        reads = self._conv.weight != 0
        mixes_means = self._conv.bias is not None and reads.sum() > len(reads)
        if not self._is_bounded and (mixes_means or (reads.sum(0) != 1).any()):
            return None
        (reader, *others), result = self._last.readers, self._last.result
        first, mean = (None, None) if others else self._first_convolution(reader)
        scale, sliced = self._scale(is_taken=first is not None), False
        conv = replace(self._conv, weight=self._conv.weight / scale)
        conv = conv if mean is None else replace(conv, bias=None)
        merged = first and self._merged(first, conv)
        if conv.stride != (1, 1) and (sliced := self._slices(conv, merged)):
            conv = replace(conv, stride=(1, 1))
            merged = first and self._merged(first, conv)
        own: Any = ()
        if _is_scalar(conv, 1) and conv.stride == (1, 1):
            merged = None
        elif not merged:
            # Only in int8 are a few elementwise operators on floats dearer than a convolution.
            is_wanted = self._is_bytes or (self._is_int8 and is_convolution(reader))
            if not (is_wanted and self._abilities.takes(conv)):
                return None
            bias, mean = None if self._conv.bias is None else self._conv.bias.float(), None
            own = conv.weight.float().contiguous(), bias, conv.stride
        if not (merged or conv.stride != (1, 1) or self._saves(scale, mean, sliced)):
            return None
        # Bytes are scaled as they are cast. Floats lose their mean first, which is exact.
        early = scale if self._is_bytes else 1.0
        mean = mean if mean is None else (mean * early).float().view(1, -1, 1, 1)
        front = partial(self._compute, self._source, sliced, early, mean, scale / early, *own)
        calls: dict[Node, Replacement] = {result: front}
        where = "a convolution of their own" if own else "a crop, a cast and a scale"
        if merged:
            calls[reader], where = merged.call(), "the first convolution"
        reason, reshaped = f"the steps on this frame are folded into {where}", [*calls][:-1]
        return Rewrite(reason, calls, reshaped=reshaped, removed=self._nodes, custom=FOLDED)

    def _first_convolution(self, node: Node) -> tuple[Convolution | None, Tensor | None]:
        """`node`, if it can take the arithmetic, and what is then to be subtracted before it."""
        first = Convolution.of(node, self._context)
        if first is None or first.groups != 1 or first.is_quantized or first.weight.is_meta:
            return None, None
        if self._conv.bias is None:
            return first, None
        if self._is_int8:  # The weights would meet values off centre, where rounding counts more.
            return None, None
        if self._is_bounded and first.padding == (0, 0):  # Zero padding would lose a bias.
            return first, None
        matrix, offset = _as_matrix(self._conv)
        mean = torch.linalg.pinv(matrix) @ -offset
        return (first, mean) if (matrix @ mean).allclose(-offset) else (None, None)

    def _scale(self, *, is_taken: bool) -> float:
        """The factor that is applied apart, and so stays out of the weights."""
        weight = self._conv.weight
        factor, gain = float(weight.flatten()[0]), float(weight.abs().sum((1, 2, 3)).max())
        if not is_taken and _is_scalar(self._conv, factor) and not _is_scalar(self._conv, 1):
            return factor
        return gain if gain < _MIN_GAIN and self._abilities.precision != "fp32" else 1.0

    def _merged(self, first: Convolution, conv: Convolution) -> Convolution | None:
        """`conv` and `first` as one, unless the larger kernel costs more than moving the frame."""
        for both in first.after(conv):
            extra = (both.weight.numel() - first.weight.numel()) / math.prod(both.stride)
            is_cheap = extra <= MACS_PER_MOVE * both.weight.shape[1]
            is_safe = self._is_bounded or (both.weight == 0).sum() <= (first.weight == 0).sum()
            if is_cheap and is_safe and (conv.stride == (1, 1) or self._abilities.takes(both)):
                return both
        return None

    def _slices(self, conv: Convolution, merged: Convolution | None) -> bool:
        """Whether slices should take the stride of `conv`. They cannot take a space-to-depth."""
        is_taken = merged or (self._is_int8 and self._abilities.takes(conv))
        is_first = self._is_bytes and self._slices_bytes and len(self._chain) == 1
        return conv.weight.shape[2:] == (1, 1) and (is_first or not is_taken)

    def _saves(self, scale: float, mean: Tensor | None, sliced: bool) -> bool:
        """Whether less is left to compute, to cast, or to rearrange as bytes."""
        widens = self._is_bytes and self._abilities.widen is not None
        left = (scale != 1 and not widens) + (mean is not None)
        moved = (n for n in self._nodes if is_tensor(n) and dtype(n) == torch.uint8)
        needed = 0 if widens else self._size_of_crop(strided=sliced or len(self._chain) > 1)
        is_cheaper = self._widened > needed or any(name_of(node) != "slice" for node in moved)
        return is_cheaper or sum(map(is_arithmetic, self._nodes)) > left

    def _size_of_crop(self, *, strided: bool) -> int:
        pixels = torch.empty(list(map(example, shape(self._source))), device="meta")
        return self._chain[0].cut(pixels, strided=strided).numel()

    def _compute(
        self, x: Any, sliced: bool, early: float, mean: Tensor | None, late: float, *own: Any
    ) -> Tensor:
        for index, frame in enumerate(self._chain):
            node = frame.steps.sources[0]
            if index and (fill := self._fills[index - 1]) is not None:
                x = F.pad(x, arguments(node)["pad"], value=fill * early)
            elif index:
                x = operator_of(node)(x, *node.args[1:], **node.kwargs)
            x = frame.cut(x, strided=sliced or frame is not self._chain[-1])
            x = frame.orientation(x if index else self._as_floats(x, early))
        x = _times(x if mean is None else x - mean, late)
        return F.conv2d(x, *own) if own else x

    def _as_floats(self, x: Tensor, scale: float) -> Tensor:
        axis = x.dim() - (1 if self._chain[0].channels_last else 3)
        if axis >= 0 and self._conv.weight.shape[1] < x.shape[axis]:
            x = cut(x, axis, self._channels.start, self._channels.stop)
        if self._is_bytes:
            widen = self._abilities.widen
            x = widen(x, scale) if widen else _times(x.float(), scale)
        return as_image(x, self._chain[0].channels_last)


def _times(x: Tensor, scale: float) -> Tensor:
    """A quantizer may round both sides of a product, and leaves a quotient in floats."""
    return x if scale == 1 else x / (1 / scale)
