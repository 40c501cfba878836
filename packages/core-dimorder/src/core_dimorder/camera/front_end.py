"""Fold what a model does to a camera's frame into its first convolution.

    conv((frame.permute(0, 3, 1, 2).float()[..., ::2, ::2].flip(1) / 255 - mean) / std)
        ->  conv'(frame.float().permute(0, 3, 1, 2) - mean')

Crops move ahead of the cast. The arithmetic moves past any resize or pad, and into the weights.
A mean cannot go into the bias of a convolution that pads with zeros, so it is still subtracted.
Where no convolution takes the arithmetic, it becomes a 1x1 convolution of its own.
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

from core_dimorder.camera.steps import CASTS, MAX_CHANNELS, Steps, as_image, is_arithmetic, readers
from core_dimorder.camera.turns import carry_turn, is_turn
from core_dimorder.graph import (
    aliasing,
    arguments,
    dtype,
    is_convolution,
    is_tensor,
    name_of,
    operand,
    operator_of,
    rank,
    shape,
)
from core_dimorder.graph.fake_tensors import example
from core_dimorder.movement import Pad, cut
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Replacement, Rewrite, Rule

# A smaller float input is not taken for a frame.
_MIN_SIDE = 16
# A smaller factor, such as 1/255, would take the weights below what int8's observers and fp16 hold.
_MIN_GAIN = 0.25


@dataclass(frozen=True)
class Abilities:
    """What a backend wants of a front end.

    - `precision`: what the convolutions will run in. In int8 a mean gets a 1x1 convolution, since
      the first layer's weights would round worse on values that are not centred.
    - `changes_weights`: False if the model's own tensors must stay, as they must for training.
    - `widen(pixels, scale)`: `pixels.float() * scale` for uint8, if the backend has a better way.
    - `takes(convolution)`: whether it runs one of that kernel, stride, padding and dilation well.
    - `slices_bytes`: whether slicing off a stride or an alpha costs less than widening it.
    - `macs_per_move`: how many multiplications cost as much as moving one element.
    """

    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    changes_weights: bool = True
    widen: Callable[[Tensor, float], Tensor] | None = None
    takes: Callable[[Convolution], bool] = lambda convolution: True
    slices_bytes: bool = False
    macs_per_move: float = 64


def front_end_rules(abilities: Abilities) -> tuple[Rule, ...]:
    """The rules for a backend that has `abilities`. They go before its other rules."""

    def fold(node: Node, context: Context) -> Rewrite | None:
        for frame in node.all_input_nodes:
            if frame.op == "placeholder" and node is min(readers(frame), default=None):
                chain = _follow(frame, context)
                if chain and (rewrite := _FrontEnd(chain, abilities, context).rewrite()):
                    return rewrite
        return None

    def turn(node: Node, context: Context) -> Rewrite | None:
        if not is_turn(node) or not _is_image(node) or any(map(is_turn, node.users)):
            return None
        return carry_turn(node, context, abilities.takes, abilities.macs_per_move)

    rules = [Rule("fold-front-end", None, fold), Rule("carry-turn", None, turn)]
    return tuple(rules if abilities.changes_weights else rules[:1])


def _is_image(node: Node) -> bool:
    _, channels, *sides = shape(node)
    return dtype(node) == torch.float32 and channels <= MAX_CHANNELS and min(sides) >= _MIN_SIDE


def _follow(frame: Node, context: Context) -> list[Steps]:
    """The runs of steps after `frame`, with a resize or a pad between each and the next."""
    if not is_tensor(frame) or not 2 <= rank(frame) <= 4 or context.is_constant(frame):
        return []
    # A cast counts as a view, so a write to the floats would count as one to the bytes.
    writes = (each for node in frame.graph.nodes for each in aliasing.written_by(node))
    is_written = context.is_written(frame) and any(dtype(each) == dtype(frame) for each in writes)
    if is_written or context.in_control_flow(frame):
        return []
    first, middle, last = (1, *shape(frame))[-3:]
    channels_last = isinstance(last, int) and last <= MAX_CHANNELS and rank(frame) > 2
    channels, *sides = (last, first, middle) if channels_last else (first, middle, last)
    least = {torch.uint8: MAX_CHANNELS + 1, torch.float32: _MIN_SIDE}.get(dtype(frame), math.inf)
    if not isinstance(channels, int) or channels > MAX_CHANNELS or min(map(example, sides)) < least:
        return []
    if all(map(is_convolution, readers(frame))):  # Most models have no steps to probe.
        return []
    chain: list[Steps] = []
    source: Node | None = frame
    while source and (steps := Steps.after(source, channels_last and not chain, context)):
        chain.append(steps)
        source, *others = steps.readers
        if others or not _commutes(source, _arithmetic(chain)):
            break
    return chain


def _arithmetic(chain: list[Steps]) -> Convolution:
    """The convolutions of `chain` as one. Only the last has more than one tap, or its stride."""
    total = chain[0].convolution
    for steps in chain[1:]:
        (matrix, offset), conv = _as_matrix(total), steps.convolution
        mix, added = _as_matrix(conv)
        weight = torch.einsum("ocyx,ck->okyx", conv.weight, matrix)
        total = replace(conv, weight=weight, bias=mix @ offset + added)
    return total


def _as_matrix(conv: Convolution) -> tuple[Tensor, Tensor]:
    assert conv.bias is not None
    return conv.weight.sum((2, 3)), conv.bias


def _commutes(node: Node, conv: Convolution) -> bool:
    """Whether `node` can run before `conv`, and on no more channels than it has now."""
    matrix, _ = _as_matrix(conv)
    if len(node.all_input_nodes) > 1 or conv.weight.shape[2:] != (1, 1):
        return False
    if not matrix.any(0).sum() <= len(matrix) <= MAX_CHANNELS:
        return False
    if pad := Pad.of(node):
        return len(pad.amounts) <= 4 and (pad.mode != "constant" or _fill(node, conv) is not None)
    if name_of(node) == "avg_pool2d":
        return not (any(arguments(node)["padding"]) or arguments(node)["divisor_override"])
    return "upsample_" in name_of(node) or name_of(node) == "adaptive_avg_pool2d"


def _fill(node: Node, conv: Convolution) -> float | None:
    """The number that `conv` turns into a constant pad's value in every channel, if any."""
    if not (pad := Pad.of(node)) or pad.mode != "constant":
        return None
    matrix, offset = _as_matrix(conv)
    fills = (pad.value - offset) / matrix.sum(1)
    return float(fills[0]) if fills.isfinite().all() and fills.allclose(fills[0]) else None


def _is_scalar(conv: Convolution, factor: float) -> bool:
    """Whether `conv` does no more than multiply by `factor`."""
    expected = torch.eye(len(conv.weight))[..., None, None] * factor
    same = conv.weight.shape == expected.shape and conv.weight.float().allclose(expected)
    return same and conv.stride == (1, 1) and conv.bias is None


@dataclass(frozen=True)
class _Form:
    """Where the arithmetic goes: a `scale` with the cast, and the rest after any resize or pad."""

    scale: float
    #: Whether the last stride is a slice, and not a convolution's.
    sliced: bool
    #: To be subtracted before the model's first convolution.
    mean: Tensor | None = None
    #: What that convolution becomes, if it changes.
    merged: Convolution | None = None
    #: A convolution to add, where none takes the arithmetic.
    own: Convolution | None = None


class _FrontEnd:
    """Chooses the form of a `chain` of steps, and builds it."""

    def __init__(self, chain: list[Steps], abilities: Abilities, context: Context) -> None:
        self._chain, self._abilities, self._context = chain, abilities, context
        self._frame, self._result = chain[0].source, chain[-1].result
        self._nodes = [node for steps in chain for node in steps.nodes]
        self._is_bytes = dtype(self._frame) == torch.uint8
        self._fills = [_fill(chain[i].source, _arithmetic(chain[:i])) for i in range(1, len(chain))]
        conv = _arithmetic(chain)
        # An unread channel of floats may hold NaNs, which a weight of zero would not hide.
        used = _as_matrix(conv)[0].any(0).nonzero().flatten().tolist()
        keeps_all = self._is_bytes and not abilities.slices_bytes
        self._channels = slice(None) if keeps_all else slice(used[0], used[-1] + 1)
        bias = conv.bias if _as_matrix(conv)[1].abs().max() > 1e-9 else None
        self._conv = replace(conv, weight=conv.weight[:, self._channels], bias=bias)

    def rewrite(self) -> Rewrite | None:
        reader, *others = self._chain[-1].readers
        form = self._form(*((None, None) if others else self._first_convolution(reader)))
        if form is None or not self._pays(form, reader):
            return None
        own = form.own
        layer = (own.weight, own.bias, own.stride) if own else ()
        front = partial(self._compute, self._frame, form.scale, form.sliced, form.mean, *layer)
        replacements: dict[Node, Replacement] = {self._result: front}
        where = "a convolution of their own" if own else "a crop, a cast and a scale"
        if form.merged:
            replacements[reader], where = form.merged.call(), "the first convolution"
        reason = f"the steps on this frame are folded into {where}"
        reshaped = [self._result] if form.merged else []
        return Rewrite(reason, replacements, reshaped=reshaped, removed=self._nodes)

    def _form(self, first: Convolution | None, mean: Tensor | None) -> _Form | None:
        scale = self._scale(is_taken=first is not None)
        conv = replace(self._conv, weight=self._conv.weight / scale)
        centred = conv if mean is None else replace(conv, bias=None)
        merged = self._merged(first, centred)
        if sliced := conv.stride != (1, 1) and self._slices(conv, merged):
            conv, centred = replace(conv, stride=(1, 1)), replace(centred, stride=(1, 1))
            merged = self._merged(first, centred)
        if merged:
            mean = None if mean is None else (mean * scale).float().view(1, -1, 1, 1)
            return _Form(scale, sliced, mean, merged=None if _is_scalar(centred, 1) else merged)
        if _is_scalar(conv, 1):
            return _Form(scale, sliced)
        bias = None if conv.bias is None else conv.bias.float()
        own = replace(conv, weight=conv.weight.float().contiguous(), bias=bias)
        return _Form(scale, sliced, own=own) if self._abilities.takes(own) else None

    def _pays(self, form: _Form, reader: Node) -> bool:
        """Whether `form` does less than the steps do now. It does not if they are in that form."""
        if form.own and not self._is_bytes:
            # Only in int8 are a few elementwise operators dearer than a convolution.
            is_wanted = is_convolution(reader) or _varies(form.own)
            if not (is_wanted and self._abilities.precision == "int8"):
                return False
        if form.merged or (form.own and form.own.stride != (1, 1)):
            return True
        scales = form.scale != 1 and not (self._is_bytes and self._abilities.widen)
        left = scales + (form.mean is not None)
        return sum(map(is_arithmetic, self._nodes)) > left or self._widens_badly(form.sliced)

    def _first_convolution(self, node: Node) -> tuple[Convolution | None, Tensor | None]:
        """`node`, if it can take the arithmetic, and what is then to be subtracted before it."""
        first = Convolution.of(node, self._context) if self._abilities.changes_weights else None
        if first is None or first.groups != 1 or first.is_quantized or first.weight.is_meta:
            return None, None
        if self._conv.bias is None:
            return first, None
        if self._abilities.precision == "int8":
            return None, None
        if first.padding == (0, 0):
            return first, None
        matrix, offset = _as_matrix(self._conv)
        mean = torch.linalg.pinv(matrix) @ -offset
        return (first, mean) if (matrix @ mean).allclose(-offset) else (None, None)

    def _scale(self, *, is_taken: bool) -> float:
        """The factor that is applied with the cast, and so stays out of the weights."""
        weight = self._conv.weight
        factor, gain = float(weight.flatten()[0]), float(weight.abs().sum((1, 2, 3)).max())
        if not is_taken and _is_scalar(replace(self._conv, stride=(1, 1)), factor):
            return factor
        return gain if gain < _MIN_GAIN and self._abilities.precision != "fp32" else 1.0

    def _merged(self, first: Convolution | None, conv: Convolution) -> Convolution | None:
        """`conv` and `first` as one, unless the larger kernel costs more than moving the frame."""
        if first is None:
            return None
        for form in first.after(conv):
            extra = (form.weight.numel() - first.weight.numel()) / math.prod(form.stride)
            is_cheap = extra <= self._abilities.macs_per_move * form.weight.shape[1]
            if is_cheap and (conv.stride == (1, 1) or self._abilities.takes(form)):
                return form
        return None

    def _slices(self, conv: Convolution, merged: Convolution | None) -> bool:
        """Whether slices should take the stride of `conv`. They cannot take a space-to-depth."""
        if conv.weight.shape[2:] != (1, 1):
            return False
        if self._is_bytes and self._abilities.slices_bytes and len(self._chain) == 1:
            return True
        return not (merged or (self._abilities.precision == "int8" and self._abilities.takes(conv)))

    def _widens_badly(self, sliced: bool) -> bool:
        """Whether the bytes are rearranged as bytes, widened before a crop, or cast on the CPU."""
        steps = self._chain[0]
        values = list(filter(is_tensor, steps.nodes))
        casts = [
            n for n in values if dtype(n) == torch.float32 and dtype(operand(n)) == torch.uint8
        ]
        if not casts or (self._abilities.widen and any(name_of(n) in CASTS for n in casts)):
            return bool(casts)
        pixels = torch.empty(list(map(example, shape(self._frame))), device="meta")
        needed = steps.cut(pixels, strided=sliced or len(self._chain) > 1).numel()
        moved = any(dtype(n) == torch.uint8 and name_of(n) != "slice" for n in values)
        return moved or sum(example(math.prod(shape(n))) for n in casts) > needed

    def _compute(
        self, x: Any, scale: float, sliced: bool, mean: Tensor | None, *own: Any
    ) -> Tensor:
        for index, steps in enumerate(self._chain):
            if index:
                x = _between(steps.source, x, self._fills[index - 1], scale)
            x = steps.cut(x, strided=sliced or steps is not self._chain[-1])
            if index == 0:
                x = self._widened(x, scale)
            x = steps.turn(x)
        x = x if mean is None else x - mean
        return F.conv2d(x, *own) if own else x

    def _widened(self, x: Tensor, scale: float) -> Tensor:
        axis = x.dim() - (1 if self._chain[0].channels_last else 3)
        if axis >= 0 and self._conv.weight.shape[1] < x.shape[axis]:
            x = cut(x, axis, self._channels.start, self._channels.stop)
        if self._is_bytes and self._abilities.widen:
            x, scale = self._abilities.widen(x, scale), 1
        elif self._is_bytes:
            x = x.float()
        # A quantizer may round both sides of a product, and leaves a quotient in floats.
        return as_image(x if scale == 1 else x / (1 / scale), self._chain[0].channels_last)


def _between(node: Node, x: Tensor, fill: float | None, scale: float) -> Any:
    """The resize or pad at `node`, on a frame that has only been multiplied by `scale`."""
    if fill is not None:
        return F.pad(x, arguments(node)["pad"], value=fill * scale)
    return operator_of(node)(x, *node.args[1:], **node.kwargs)


def _varies(conv: Convolution) -> bool:
    """Whether `conv` treats its channels differently."""
    plain = replace(conv, bias=None, stride=(1, 1))
    has_one_bias = conv.bias is None or conv.bias.allclose(conv.bias[0])
    return not (has_one_bias and _is_scalar(plain, float(conv.weight.flatten()[0])))
