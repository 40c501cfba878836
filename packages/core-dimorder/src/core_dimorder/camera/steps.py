"""Find out what a model does to a camera's frame, by running those steps on test patterns.

Moves and arithmetic with constants, in any order and spelling, often come to this:

    crop  ->  transpose or mirror  ->  a convolution whose windows do not overlap

The convolution holds the scale, mean, channel order and grey, and any stride or space-to-depth.
Flat patterns show its weights, and ramps show which pixels it reads. Noise then checks the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder._upstream import ASSERT_METADATA
from core_dimorder.camera.turns import Turn
from core_dimorder.graph import (
    DEQUANTIZE,
    QUANTIZE,
    arguments,
    dtype,
    is_same,
    is_static,
    is_tensor,
    name_of,
    operand,
    rank,
    reachable,
    shape,
)
from core_dimorder.graph.fake_tensors import example
from core_dimorder.reorder.channel_tracing import may_select
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rules.context import Context

MAX_CHANNELS = 4
CASTS = ("to", "_to_copy", "type_as")
_MOVES = "rot90 fliplr flipud swapdims expand repeat pixel_unshuffle"
_ARITHMETIC = "add sub rsub neg mul div true_divide sum mean matmul linear einsum batch_norm"
# Space-to-depth by 4 makes this many channels.
_MAX_RESULT_CHANNELS = 16 * MAX_CHANNELS
# If the steps as a whole have no such form, so many shorter runs of them are tried.
_TRIES = 4


def is_arithmetic(node: Node) -> bool:
    return name_of(node) in _ARITHMETIC.split() and not arguments(node).get("training")


def as_image(x: Tensor, channels_last: bool) -> Tensor:
    """A frame of rank 2 to 4 as NCHW."""
    x = x if x.dim() == 4 else x.reshape(*[1] * (4 - x.dim()), *x.shape)
    return x.permute(0, 3, 1, 2) if channels_last else x


@dataclass(frozen=True)
class Steps:
    """The `nodes` make `result` of `source`: its `crop`, then `turn`, and then `convolution`."""

    source: Node
    result: Node
    nodes: list[Node]
    channels_last: bool
    #: For the rows and the columns of `source`. Each step is the stride of `convolution` there.
    crop: tuple[slice, slice]
    turn: Turn
    convolution: Convolution

    @classmethod
    def after(cls, source: Node, channels_last: bool, context: Context) -> "Steps | None":
        """The longest run of steps from `source` to one NCHW float image that has this form."""
        for result, nodes in list(_runs(source, context))[: -_TRIES - 1 : -1]:
            try:
                return _Probe(source, result, nodes, channels_last, context).steps()
            except (ValueError, RuntimeError):  # It has another form, or cannot run in float64.
                continue
        return None

    @property
    def readers(self) -> list[Node]:
        return [user for user in readers(self.result) if user not in self.nodes]

    def cut(self, x: Tensor, *, strided: bool) -> Tensor:
        """The crop of `x`, which is laid out as `source` is."""
        for axis, span in enumerate(self.crop, x.dim() - 2 - self.channels_last):
            step = span.step if strided else 1
            if (span.start, span.stop, step) != (0, None, 1):
                x = torch.ops.aten.slice.Tensor(x, axis, span.start, span.stop, step)
        return x


def readers(node: Node) -> list[Node]:
    """The users of `node`, less the checks that export adds."""
    return [user for user in node.users if user.target not in (ASSERT_METADATA, "_guards_fn")]


def _is_step(node: Node) -> bool:
    name = name_of(node)
    if name == "upsample_nearest2d":  # Down by whole factors, it is a stride.
        sizes = zip(shape(operand(node)), shape(node), strict=True)
        return is_static(node) and all(is_same(old % new, 0) for old, new in sizes)
    if is_arithmetic(node) or name in CASTS or node.target is DEQUANTIZE:
        return dtype(node) == torch.float32
    if name == "copy":  # A write of floats into bytes truncates them, which the probe would miss.
        return dtype(node) in (torch.float32, dtype(arguments(node)["src"]))
    moves = may_select(node) and node.target is not QUANTIZE and name != "roll"
    return moves or name in _MOVES.split() or node.target is ASSERT_METADATA


def _runs(source: Node, context: Context) -> Iterator[tuple[Node, list[Node]]]:
    """Each run of steps after `source` of which the rest of the model reads only one image."""
    nodes: list[Node] = []
    inside = {source}
    is_input = source.op == "placeholder"
    for node in sorted(reachable([source], lambda each: filter(_is_step, each.users))):
        if all(each in inside or context.is_constant(each) for each in node.all_input_nodes):
            nodes += [node] * (node is not source)
        elif node is not source:
            continue
        inside.add(node)
        # Other parts of the model may go on reading its input.
        values = nodes if is_input and nodes else [source, *nodes]
        read = [value for value in values if not inside.issuperset(readers(value))]
        if len(read) == 1 and is_tensor(read[0]) and rank(read[0]) == 4:
            reads_later = all(user > node for user in readers(read[0]) if user not in inside)
            if dtype(read[0]) == torch.float32 and reads_later:
                yield read[0], nodes.copy()


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError("these steps are no crop, turn and convolution")


@dataclass(frozen=True)
class _Probe:
    source: Node
    result: Node
    nodes: list[Node]
    channels_last: bool
    context: Context

    def steps(self) -> Steps:
        _, channels, height, width = self._image(self._blank()).shape
        outputs, *sizes = map(example, shape(self.result)[1:])
        _expect(outputs <= _MAX_RESULT_CHANNELS and min(sizes) > 1)
        offset = self._corner(0)[:, 0, 0]

        def response(pattern: Tensor) -> Tensor:
            return self._corner(pattern) - offset.view(-1, 1, 1)

        units = torch.eye(channels).view(channels, channels, 1, 1)
        matrix = torch.stack([response(unit)[:, 0, 0] for unit in units], 1)
        # Unlike weights for the channels, so that a difference of two does not come out as zero.
        mix = torch.arange(channels).double().exp()
        rows, columns = (
            (response(mix.view(-1, 1, 1) * ramp) / (matrix @ mix).view(-1, 1, 1)).round()
            for ramp in (torch.arange(height).view(-1, 1), torch.arange(width))
        )
        _expect(rows.isfinite().all() and columns.isfinite().all())
        transposed = bool(rows[0, 0, 0] == rows[0, 1, 0])
        down, across = (columns, rows) if transposed else (rows, columns)
        lengths = (width, height) if transposed else (height, width)
        axes = down[:, :, 0].long(), across[:, 0, :].long()
        spans, strides, taps = zip(*map(_along_an_axis, axes, sizes, lengths), strict=True)
        kernel = matrix.new_zeros(outputs, channels, *(int(each.max()) + 1 for each in taps))
        kernel[torch.arange(outputs), :, taps[0], taps[1]] = matrix
        turn = Turn(transposed, tuple(axis for axis in (2, 3) if strides[axis - 2] < 0))
        convolution = Convolution(None, kernel, offset, (abs(strides[0]), abs(strides[1])))
        crop: Any = spans[::-1] if transposed else spans
        found = Steps(
            self.source, self.result, self.nodes, self.channels_last, crop, turn, convolution
        )
        self._check(found)
        return found

    def _check(self, found: Steps) -> None:
        noise = self._blank().uniform_(0, 255, generator=torch.Generator().manual_seed(0))
        image, conv = found.turn(self._image(found.cut(noise, strided=False))), found.convolution
        expected = F.conv2d(image, conv.weight, conv.bias, conv.stride)
        actual = self._run(noise)
        _expect(actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-6))
        # What holds at the example's size holds at every size, if that size stays as it is.
        before = [*[1] * (4 - rank(self.source)), *shape(self.source)]
        before = [before[0], *(before[1:3] if self.channels_last else before[2:])]
        after = [
            shape(self.result)[axis] for axis in ((0, 3, 2) if found.turn.transposed else (0, 2, 3))
        ]
        _expect(
            all(isinstance(a, int) or is_same(a, b) for a, b in zip(before, after, strict=True))
        )

    def _blank(self) -> Tensor:
        value = self.source.meta["val"]
        sizes, strides = (list(map(example, each)) for each in (value.shape, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=torch.float64)

    def _image(self, x: Tensor) -> Tensor:
        return as_image(x, self.channels_last)

    def _corner(self, pattern: Tensor | float) -> Tensor:
        """The first 2 x 2 pixels of the result, for a frame that is filled with `pattern`."""
        self._image(frame := self._blank())[:] = pattern
        return self._run(frame)[0, :, :2, :2].clone()

    def _run(self, frame: Tensor) -> Tensor:
        """The steps in float64, whatever types they name."""
        values: dict[Node, Any] = {self.source: frame}

        def value_of(node: Node) -> Any:
            value: Any = values[node] if node in values else self.context.constant(node)
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.detach().double() if is_float else value

        for node in self.nodes:
            call: Any = map_arg((node.args, node.kwargs), value_of)
            (x, *others), kwargs = call
            if node.target is DEQUANTIZE:
                values[node] = (x - others[1]) * others[0]
            elif name_of(node) in CASTS or node.target is ASSERT_METADATA:
                is_copy = is_tensor(node) and dtype(node) != dtype(operand(node))
                values[node] = x.clone() if is_copy else x
            elif callable(node.target):
                values[node] = node.target(x, *others, **kwargs)
        result: Tensor = values[self.result]
        return result


def _along_an_axis(places: Tensor, count: int, length: int) -> tuple[slice, int, Tensor]:
    """The crop, the signed stride and each channel's tap, from where its first two pixels lie."""
    firsts, stride = places[:, 0], int(places[0, 1] - places[0, 0])
    taps = firsts - firsts.min() if stride > 0 else firsts.max() - firsts
    _expect(taps.max() < abs(stride))
    ends = torch.cat([firsts, firsts + (count - 1) * stride])
    start, stop = int(ends.min()), int(ends.max()) + 1
    # Less than one stride at the far end is never read, so it needs no crop.
    is_whole = stop == length or (stride > 0 and length - start <= count * stride)
    return slice(start, None if is_whole else stop, abs(stride)), stride, taps
